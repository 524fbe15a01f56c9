"""API keys, limits, cancellation and errors of the gateway."""

import asyncio
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import aiohttp
import pytest

from marl import Budget, Outage, UserError
from marl.gateway import server
from marl.rollout.workflow_call import make_async
from tests.marl.gateway.clients import CALL_REPLY, CHAT_TOOLS, QUESTION, connect, post, run_episode
from tests.scripted import END, ScriptedEngine, run_workflow

BODY = {"messages": [QUESTION]}


class StalledEngine:
    """Never replies, and records whether its request was canceled."""

    def __init__(self, chat):
        self.chat = chat
        self.started = asyncio.Event()
        self.canceled = asyncio.Event()

    async def __call__(self, request):
        self.started.set()
        try:
            await asyncio.Future()
        finally:
            self.canceled.set()


async def ask_in_thread(team, **request):
    create = connect(team.get_endpoint("a")).chat.completions.create
    return (await asyncio.to_thread(create, model="a", **BODY | request)).choices[0].message


def test_a_key_belongs_to_one_role_and_ends_with_its_episode(chat):
    endpoints = []

    async def workflow(task, team):
        endpoints.extend(map(team.get_endpoint, "aab"))
        assert (await post(endpoints[0], api_key="wrong", json=BODY))[0] == 401
        assert (await post(endpoints[2], json=BODY | {"model": "a"}))[0] == 200
        with pytest.raises(UserError, match="not under `roles`"):
            team.get_endpoint("c")
        return ""

    (episode,) = run_workflow(workflow, dict.fromkeys("ab", ScriptedEngine(chat, END))).episodes
    assert [turn.role for turn in episode.turns] == ["b"]
    assert endpoints[0] == endpoints[1] != endpoints[2]
    assert urlsplit(endpoints[0].base_url).hostname == "127.0.0.1"
    assert endpoints[0].api_key not in repr(endpoints[0])
    assert asyncio.run(post(endpoints[2], json=BODY))[0] == 401


@pytest.mark.parametrize("cause", ["episode_end", "disconnect"])
def test_a_request_in_flight_is_canceled(chat, cause):
    engine = StalledEngine(chat)
    requests = []

    async def workflow(task, team):
        requests.append(asyncio.create_task(post(team.get_endpoint("a"), json=BODY)))
        await engine.started.wait()
        if cause == "disconnect":
            requests[0].cancel()
            await asyncio.wait_for(engine.canceled.wait(), 30)
        return ""

    async def wait_for_cancellation(answer, task):
        await asyncio.wait_for(engine.canceled.wait(), 30)
        if cause == "episode_end":
            assert (await requests[0])[0] == 401
        return 1.0

    (episode,) = run_workflow(workflow, {"a": engine}, reward=wait_for_cancellation).episodes
    assert (episode.reward, episode.turns) == (1, ())


def test_bad_requests_get_one_line_errors_in_their_own_api(chat):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    cases = [
        ("/chat/completions", {"json": {"messages": [image]}}, 400, "messages.0.content.0.type"),
        ("/chat/completions", {"json": BODY | {"logprobs": True}}, 400, "logprobs is not supported"),
        ("/chat/completions", {"json": BODY | {"n": 1000}}, 400, "Bad value for n"),
        ("/chat/completions", {"json": []}, 400, "the request body"),
        ("/chat/completions", {"data": "[" * 500_000}, 400, "not valid JSON"),
        ("/chat/completions", {"data": io.BytesIO(bytes(server.MAX_REQUEST_BYTES + 1))}, 413, "16 MiB"),
        ("/responses", {"json": {"input": "?", "tools": [{"type": "web_search"}]}}, 400, "tools.0.type"),
        ("/responses", {"json": {"input": "?", "previous_response_id": "x"}}, 400, "previous_response_id"),
        ("/messages", {"json": {"messages": []}}, 400, "Bad value for messages"),
        ("/embeddings", {"json": BODY}, 404, "/chat/completions"),
    ]

    async def workflow(task, team):
        for path, request, expected_status, expected_text in cases:
            status, body = await post(team.get_endpoint("a"), path, **request)
            assert status == expected_status and expected_text in body["error"]["message"], body
            assert (body.get("type") == "error") == (path == "/messages")
        surrogate = {"messages": [{"role": "user", "content": "\ud800"}]}
        assert (await post(team.get_endpoint("a"), json=surrogate))[0] == 200
        return ""

    episode, _ = run_episode(workflow, chat, END)
    assert len(episode.turns) == 1


@pytest.mark.parametrize("limit", ["context", "budget"])
def test_an_uncaught_limit_caps_the_episode_as_it_does_natively(chat, limit):
    async def workflow(task, team):
        return (await ask_in_thread(team.sub(budget=Budget(calls=0)) if limit == "budget" else team)).content

    episode, _ = run_episode(workflow, chat, END, max_context=4 if limit == "context" else 99, max_tokens=2)
    assert (episode.answer, episode.counts["capped"], bool(episode.error)) == ("", 1, limit == "context")


def test_an_engine_failure_that_the_agent_ignores_is_not_scored_as_a_wrong_answer(chat):
    async def workflow(task, team):
        await post(team.get_endpoint("a"), json=BODY)
        return "I could not answer."

    def create_failing_reply(error):
        def fail(prompt):
            raise error

        return fail

    episode, _ = run_episode(workflow, chat, create_failing_reply(Outage("No engine is left.")))
    assert episode.error == "No engine is left."
    with pytest.raises(ZeroDivisionError):
        run_episode(workflow, chat, create_failing_reply(ZeroDivisionError()))


def test_an_agent_that_crashes_is_a_bug_unless_the_call_was_invalid(chat):
    async def workflow(task, team):
        (call,) = (await ask_in_thread(team, tools=CHAT_TOOLS)).tool_calls
        return json.loads(call.function.arguments)["city"] + 1

    episode, _ = run_episode(workflow, chat, CALL_REPLY.replace("city", "town"))
    assert (episode.answer, episode.counts["bad_calls"]) == ("", 1)
    with pytest.raises(TypeError):
        run_episode(workflow, chat, CALL_REPLY)


def test_a_librarys_error_for_a_truncated_reply_is_not_a_bug(chat):
    def workflow(task, team):
        with connect(team.get_endpoint("a")).chat.completions.stream(model="a", **BODY) as stream:
            return stream.get_final_completion().choices[0].message.content

    episode, _ = run_episode(make_async(workflow), chat, "a b c d", max_tokens=2)
    assert (episode.answer, episode.counts["bad_calls"]) == ("", 1)


def test_a_malformed_call_reaches_the_client_as_text(chat):
    async def workflow(task, team):
        return (await ask_in_thread(team, tools=CHAT_TOOLS)).content

    episode, _ = run_episode(workflow, chat, "<tool_call>{oops</tool_call>" + END)
    assert (episode.answer, episode.counts["bad_calls"]) == ("<tool_call>{oops</tool_call>", 1)


@pytest.mark.parametrize(("environment", "expected"), [({}, "1"), ({"OPENAI_AGENTS_DISABLE_TRACING": "0"}, "0")])
def test_agents_sdk_uploads_no_trace_unless_the_environment_enables_it(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(server, "_server", None)
    monkeypatch.setattr(server, "GatewayServer", object)
    server.get_server()
    assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == expected


def test_a_connection_beyond_the_limit_is_refused_and_logged(chat, monkeypatch, caplog):
    async def workflow(task, team):
        with monkeypatch.context() as patch, pytest.raises(aiohttp.ClientConnectionError):
            patch.setattr(server, "MAX_CONNECTIONS", 0)
            await post(team.get_endpoint("a"), json=BODY)
        assert (await post(team.get_endpoint("a"), json=BODY))[0] == 200
        return ""

    episode, _ = run_episode(workflow, chat, END)
    assert len(episode.turns) == 1
    assert "refuses connections beyond 0" in caplog.text


def test_clients_bypass_a_configured_proxy(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HTTP_PROXY": "http://127.0.0.1:9", "no_proxy": "internal"})
    server._exempt_host_from_proxy()
    assert os.environ["no_proxy"] == os.environ["NO_PROXY"] == "internal,127.0.0.1"


def test_a_full_context_caps_the_episode_although_another_request_then_succeeds(chat):
    def workflow(task, team):
        create = connect(team.get_endpoint("a")).chat.completions.create
        contents = ("Short?", "Long? " * 200, "Short?")
        with ThreadPoolExecutor(1) as executor:
            futures = [executor.submit(create, model="a", messages=[QUESTION | {"content": text}]) for text in contents]
        return str([future.result() for future in futures])

    episode, _ = run_episode(make_async(workflow), chat, END, max_context=99, max_tokens=2)
    assert (episode.answer, episode.counts["capped"], len(episode.turns)) == ("", 1, 2)


def test_an_outage_fails_the_episode_although_an_earlier_request_then_succeeds(chat):
    engine = ScriptedEngine(chat, END)
    has_started = asyncio.Event()
    has_failed = asyncio.Event()

    async def generate_reply(request):
        if has_started.is_set():
            has_failed.set()
            raise Outage("No engine is left.")
        has_started.set()
        await has_failed.wait()
        return await engine(request)

    async def workflow(task, team):
        await asyncio.gather(*(post(team.get_endpoint("a"), json=BODY) for _ in range(2)))
        return ""

    generate_reply.chat = chat
    (episode,) = run_workflow(workflow, {"a": generate_reply}).episodes
    assert episode.error == "No engine is left."
