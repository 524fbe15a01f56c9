"""The API and version switching without Ray, using a fake handle of the workflow deployment."""

import asyncio
import contextlib
import datetime
import json
import socket
from dataclasses import replace
from types import SimpleNamespace

import httpx
import openai
import pytest
from ray.exceptions import ActorDiedError

from marl.api.serving import serve
from marl.config import load_config
from marl.errors import UserError
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import Episode, Task, ToolCall
from marl.reporting.console import Console
from serve.api.dispatcher import RequestDispatcher
from serve.api.routes import create_app
from serve.api.schemas import ChatRequest
from serve.deployment import applications
from serve.deployment.applications import DeployedVersion
from serve.deployment.messages import WorkflowRequest, build_workflow_result
from serve.http_server import bind_socket, run_uvicorn
from serve.server import Server, VersionCandidate
from tests.marl.workflows.simulated_agents import run_refined_episode
from tests.scripted import END, ScriptedEngine
from tests.serve.viewer.sample_runs import make_turn


def create_echo_version(version="v1", before_answer=None, overrides=(), **episode_fields):
    """Return a fake version that awaits `before_answer()`, and then answers with the question itself."""

    async def run_episode(request):
        await (before_answer() if before_answer else asyncio.sleep(0))
        task = request.rollout.task
        return build_workflow_result(Episode(task, answer=task.question, **episode_fields), request, {})

    method = SimpleNamespace(remote=lambda request: asyncio.create_task(run_episode(request)))
    handle = SimpleNamespace(run_episode=method, is_initialized=True, shutdown_async=lambda: asyncio.sleep(0))
    return DeployedVersion(version, load_config({"model": "unused"}, overrides), version, handle)


def create_dispatcher(**options):
    return RequestDispatcher(create_echo_version(**options))


async def post_json(dispatcher, path="/v1/research", host="127.0.0.1:8000", **body):
    """Send a POST request to an in-process API that has no API key."""
    headers = {"Host": host, "Content-Type": "application/json"}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(dispatcher, None))) as client:
        content = json.dumps(body or {"question": "?"})
        return await client.post(f"http://localhost{path}", content=content, headers=headers)


def post_chat(**options):
    body = {"messages": [{"role": "user", "content": "Who?"}]} | options
    return asyncio.run(post_json(create_dispatcher(), "/v1/chat/completions", **body))


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost", 200), ("[::1]:80", 200), ("example.com", 403), ("127.0.0.1.example.com", 403), ("[", 403)],
)
def test_without_api_key_only_loopback_host_headers_are_accepted(host, status):
    assert asyncio.run(post_json(create_dispatcher(), host=host)).status_code == status


def test_episode_timeout_gives_504_and_disables_client_retries():
    dispatcher = create_dispatcher(before_answer=asyncio.Event().wait, overrides=("serve.seconds=0.05",))
    response = asyncio.run(post_json(dispatcher))
    assert (response.status_code, response.json()["error"]["code"]) == (504, "timeout")
    assert not dispatcher.deployed.pending_requests
    assert response.headers["x-should-retry"] == "false"


def test_request_is_retried_if_its_replica_dies():
    pending_errors = [ActorDiedError()]

    async def fail_once():
        if pending_errors:
            raise pending_errors.pop()

    assert asyncio.run(post_json(create_dispatcher(before_answer=fail_once))).status_code == 200
    assert not pending_errors


def test_system_message_and_history_reach_the_task():
    conversation = [
        ("system", "Be brief."),
        ("user", "Who?"),
        ("assistant", None),
        ("tool", "Ann is \ud83d"),
        ("assistant", [{"type": "refusal", "refusal": "No."}]),
        ("assistant", "Ann."),
        ("user", [{"type": "text", "text": "Why?"}]),
    ]
    messages = [{"role": role, "content": content} for role, content in conversation]
    assert [tuple(message.values()) for message in ChatRequest(messages=messages).task.messages] == [
        ("system", "Be brief."),
        ("user", "Who?\n\nTool: Ann is ?"),
        ("assistant", "Ann."),
        ("user", "Why?"),
    ]
    assert ChatRequest(messages=messages[-1:]).task == Task("0", "Why?")
    response = post_chat(messages=messages)
    echoed_question = response.json()["choices"][0]["message"]["content"]
    assert echoed_question == "User: Who?\nTool: Ann is \ud83d\nAssistant: Ann.\nUser: Why?"


def test_each_choice_counts_against_the_request_limit():
    async def send_requests():
        release = asyncio.Event()
        dispatcher = create_dispatcher(before_answer=release.wait, overrides=("serve.requests=3",))
        body = {"messages": [{"role": "user", "content": "Who?"}]}
        posts = [asyncio.create_task(post_json(dispatcher, "/v1/chat/completions", **body, n=n)) for n in (2, 2, 4)]
        completions = asyncio.as_completed(posts)
        rejected = [await next(completions), await next(completions)]
        release.set()
        return sorted(response.status_code for response in rejected), (await next(completions)).json()

    statuses, completion = asyncio.run(send_requests())
    assert statuses == [400, 429]
    assert [(choice["index"], choice["message"]["content"]) for choice in completion["choices"]] == [
        (0, "Who?"),
        (1, "Who?"),
    ]


def test_explicit_defaults_are_accepted_and_responses_match_openai_types():
    defaults = {"n": 1, "tools": [], "tool_choice": "none", "logprobs": False, "stop": "", "top_p": 1, "audio": None}
    defaults |= {"response_format": {"type": "text"}, "modalities": ["text"], "user": "ann", "max_tokens": None}
    completion = openai.types.chat.ChatCompletion.model_validate(post_chat(**defaults).json())
    assert completion.choices[0].message.content == "Who?"
    stream = post_chat(stop=[""], stream=True, stream_options={"include_usage": True})
    *events, terminator = stream.text.split("data: ")[1:]
    chunks = [openai.types.chat.ChatCompletionChunk.model_validate_json(event) for event in events]
    assert (chunks[0].choices[0].delta.content, terminator) == ("Who?", "[DONE]\n\n")
    assert [json.loads(event)["usage"] is None for event in events] == [True, True, False]


@pytest.mark.parametrize(
    ("options", "expected_param"),
    [
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        ({"messages": [{"role": "user", "content": "Who?"}, {"role": "user", "content": " "}]}, None),
    ],
)
def test_unsupported_request_gives_400_with_the_parameter_name(options, expected_param):
    response = post_chat(**options)
    assert (response.status_code, response.json()["error"]["param"]) == (400, expected_param)


def test_answer_is_truncated_only_if_a_limit_ended_it():
    def is_truncated(answer, *turns, stop_strings=(), **counts):
        episode = Episode(Task("0", "?"), turns, answer=answer, counts=counts)
        return build_workflow_result(episode, WorkflowRequest(None, stop_strings=stop_strings), {}).is_truncated

    complete_turn = make_turn(0, "a", "Answer: Ulm")
    truncated_turn = replace(make_turn(1, "a", "It was in"), stop="length")
    assert is_truncated("It was in", truncated_turn, complete_turn)
    assert is_truncated("", complete_turn, capped=1)
    assert is_truncated("", truncated_turn)
    assert not is_truncated("Ulm", complete_turn, truncated_turn, capped=1)
    assert not is_truncated("It was in", truncated_turn, stop_strings=("was",))


def test_too_small_refine_budget_is_not_reported_as_a_context_error():
    response = asyncio.run(post_json(create_dispatcher(counts={"capped": 1}), question="?", refine={"tokens": 1}))
    assert "Raise the budget" in response.json()["error"]["message"]


def test_question_that_exceeds_the_context_is_not_blamed_on_the_refine_budget(model):
    roles = {"solver": {"max_context": 9, "max_tokens": 1}}
    episode = run_refined_episode(ScriptedEngine(ChatTokenizer(model()), END), roles=roles)
    dispatcher = create_dispatcher(counts=episode.counts, error=episode.error)
    response = asyncio.run(post_json(dispatcher, question="?", refine={"method": "marine"}))
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(("overrides", "expected_message"), [([], ""), (["serve.show_prompts=true"], "Be brief.")])
def test_trace_has_the_prompts_only_if_a_setting_allows_it(overrides, expected_message):
    dispatcher = create_dispatcher(overrides=overrides, turns=(make_turn(0, "a", "Ulm", message="Be brief."),))
    assert asyncio.run(post_json(dispatcher)).json()["trace"]["turns"][0]["message"] == expected_message


def test_trace_is_valid_json_for_any_tool_arguments():
    call = ToolCall("add", {"a": float("nan"), "b": "\ud800", "c": datetime.date(2000, 1, 2)}, "", False)
    response = asyncio.run(post_json(create_dispatcher(calls=(call,))))
    trace = json.loads(response.text, parse_constant=pytest.fail)["trace"]
    assert trace["calls"][0]["arguments"] == {"a": "NaN", "b": "\ud800", "c": "datetime.date(2000, 1, 2)"}


def test_paused_requests_wait_for_the_next_version():
    async def run_scenario():
        may_answer = asyncio.Event()
        dispatcher = create_dispatcher(before_answer=may_answer.wait)
        first_request = asyncio.create_task(post_json(dispatcher))
        while not dispatcher.deployed.pending_requests:
            await asyncio.sleep(0)
        drain_task = asyncio.create_task(dispatcher.switch_version(None))
        second_request = asyncio.create_task(post_json(dispatcher))
        await asyncio.sleep(0.05)
        assert not drain_task.done()
        may_answer.set()
        await drain_task
        assert not second_request.done()
        await dispatcher.switch_version(create_echo_version("v2"))
        return [(await request).json()["version"] for request in (first_request, second_request)]

    assert asyncio.run(run_scenario()) == ["v1", "v2"]


def test_short_api_key_and_busy_port_are_rejected_before_startup(monkeypatch):
    monkeypatch.setenv("MARL_API_KEY", "short")
    with pytest.raises(UserError, match="MARL_API_KEY to a key of 16"):
        serve({"model": "unused"}, host="0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(UserError, match="already in use"):
        serve({"model": "unused"}, port=listener.getsockname()[1])


def test_port_taken_between_bind_and_listen_is_reported():
    with bind_socket("127.0.0.1", [0]) as first, bind_socket("127.0.0.1", [first.getsockname()[1]]) as second:
        second.listen()
        with pytest.raises(UserError, match="already in use"), run_uvicorn(print, first, None):
            pass


@pytest.fixture
def fake_cluster(monkeypatch):
    """A `Server` that needs 1 of 4 GPUs, on a fake Ray Serve whose `delete` always times out.

    A source is its own version name, unless `source_version` overrides it. The version `exclusive` sets
    `serve.overlap=false`, and a version in `deploy_errors` fails to deploy.
    """
    cluster = SimpleNamespace(open_plans=set(), requested_gpu_counts=[], deploy_errors={}, source_version=None)

    def deploy_version(self, version, plan):
        if version in cluster.deploy_errors:
            raise cluster.deploy_errors[version]
        return create_echo_version(version)

    def delete_application(name):
        raise TimeoutError

    def connect_to_ray(_, gpu_count):
        cluster.requested_gpu_counts.append(gpu_count)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def open_plan(version):
        config = load_config({"model": "unused", "serve": {"overlap": version != "exclusive"}})
        cluster.open_plans.add(version)
        try:
            yield SimpleNamespace(config=config, placement=SimpleNamespace(gpu_count=1, max_gpu_count=4))
        finally:
            cluster.open_plans.remove(version)

    def resolve_source(source):
        version = cluster.source_version or source
        return VersionCandidate(version, 0, lambda: open_plan(version))

    monkeypatch.setattr(applications, "connect_to_ray", connect_to_ray)
    monkeypatch.setattr(applications, "ray", SimpleNamespace(is_initialized=lambda: False))
    monkeypatch.setattr(applications.ApplicationManager, "deploy_version", deploy_version)
    monkeypatch.setattr(applications.serve, "start", lambda **_: None)
    monkeypatch.setattr(applications.serve, "delete", delete_application)
    with Server("v1", resolve_source, "127.0.0.1", 0, Console()) as cluster.server:
        yield cluster


def test_roll_out_can_use_idle_gpus_and_survives_a_delete_timeout(fake_cluster):
    assert [fake_cluster.server.roll_out(version) for version in ("v2", "exclusive")] == ["v2", "exclusive"]
    assert fake_cluster.open_plans == {"exclusive"}
    assert fake_cluster.requested_gpu_counts == [4]


@pytest.mark.parametrize(("version", "error"), [("v2", BaseException()), ("exclusive", OSError("No such file."))])
def test_failed_reload_is_reported_and_the_old_version_keeps_serving(fake_cluster, version, error):
    fake_cluster.source_version = version
    fake_cluster.deploy_errors = {version: error}
    with httpx.Client(base_url=fake_cluster.server.url, trust_env=False) as client:
        response = client.post("/reload", json={})
        assert response.status_code == 409
        assert f"Still serving v1. {error}" in response.text
        assert client.post("/v1/research", json={"question": "?"}).json()["version"] == "v1"
        assert fake_cluster.open_plans == {"v1"}
