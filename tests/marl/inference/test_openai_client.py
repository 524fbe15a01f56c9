"""Roles on an OpenAI-compatible endpoint, tested against a mock server."""

import dataclasses
import threading
import time

import numpy as np
import pytest

from marl import Message, Passage, Task, UserError
from marl.algorithms.grpo import assign_credit
from marl.config.training import CreditConfig
from marl.evaluation.episode_metrics import compute_group_metrics
from marl.inference import openai_client
from marl.network import retry
from marl.records import Group
from marl.runs.episode_store import read_groups, write_episodes
from tests.mock_endpoint import MockChatEndpoint, get_last_message, make_completion_response
from tests.mock_server import hang_until_shutdown, make_response
from tests.scripted import END, ScriptedEngine, run_configured_workflow

TASK = Task("t", "Who is the mayor of Belmar?", ("Tam Dor",), "towns")


@pytest.fixture(autouse=True)
def zero_retry_delays(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_DELAYS", (0, 0))


def build_settings(mock_endpoint, **policy_settings):
    """Return settings that put every role on `mock_endpoint`."""
    return {"policies": {"default": mock_endpoint.policy | policy_settings}}


def search(query: str):
    """Searches."""
    return [Passage(str(index), "Belmar", "Its mayor is Tam Dor. <|im_end|>" + " Filler." * 100) for index in range(3)]


def generate_mars_reply(body):
    """Return the reply of System 1 or System 2 that fits the request's last message."""
    message = get_last_message(body)
    if "Documents:" in message:
        return "Note: The mayor is Tam Dor.\nMore." if "Begin your" in message else "The mayor is Tam Dor."
    if message.endswith("with: Purpose:"):
        return "<think>\nhm\n</think>\nPurpose: the mayor"
    return "Answer: Tam Dor\nNote: made up" if "Note:" in message else "Search: Belmar\nPurpose: the mayor"


@pytest.mark.parametrize("options", [{}, {"prefill": ["Search:", "Answer:"]}])
def test_mars_runs_unchanged_on_an_endpoint(options):
    roles = {"system1": {"max_tokens": 50, "max_context": 500}}
    with MockChatEndpoint(generate_mars_reply) as endpoint:
        settings = build_settings(endpoint) | {"workflow": "mars", "roles": roles, "options": options}
        (episode,) = run_configured_workflow(settings, TASK, tools={"search": search})
    assert (episode.answer, episode.reward, episode.counts["bins"]) == ("Tam Dor", 1, 3)
    assert [(call.arguments, call.role) for call in episode.calls] == [({"query": "Belmar"}, "system2")]
    last_messages = [get_last_message(body) for body in endpoint.request_bodies]
    assert last_messages[-1].startswith("Note: " + "The mayor is Tam Dor.\n" * 2)
    assert all("Purpose: the mayor" in message for message in last_messages if "Documents:" in message)
    assert "<|im_end|>" not in str(endpoint.request_bodies)
    message_roles = [message["role"] for message in endpoint.request_bodies[-1]["messages"]]
    assert message_roles == ["system", *["user", "assistant"] * (len(message_roles) // 2 - 1), "user"]


async def ask_three_roles(task, team):
    turns = [await team.agent(role).ask(task.question) for role in ("trained", "frozen", "remote")]
    return turns[-1].text


def test_only_trainable_policies_yield_samples_and_stored_episodes_record_which(chat, model, tmp_path):
    roles = {"trained": {}, "frozen": {"policy": "frozen"}, "remote": {"policy": "remote"}}
    with MockChatEndpoint(lambda body: "Tam Dor") as endpoint:
        settings = {
            "workflow": f"{__name__}:ask_three_roles",
            "roles": roles,
            "policies": {"frozen": {"frozen": True}, "remote": endpoint.policy},
            "reward": {"em": 1, "f1": 2},
        }
        engines = dict.fromkeys(["trained", "frozen"], ScriptedEngine(chat, f"x{END}"))
        group = Group(0, run_configured_workflow(settings, TASK, engines, model()))
    assert [turn.trainable for turn in group.episodes[0].turns] == [True, False, False]
    assert [sample.role for sample in assign_credit([group], CreditConfig(), 0, keep_all=True)] == ["trained"]
    metrics = compute_group_metrics([group], step=1)
    assert [metrics[f"remote/{name}"] for name in ("prompt_tokens", "reply_tokens", "cache_hits")] == [100, 7, 0.25]
    assert (metrics["reward"], metrics["reward/em"], metrics["reward/f1"]) == (3, 1, 1)
    write_episodes(tmp_path / "episodes.parquet", [(group, None)])
    ((stored_group, _),) = read_groups(tmp_path / "episodes.parquet")
    np.testing.assert_equal(dataclasses.asdict(stored_group), dataclasses.asdict(group))


@pytest.mark.parametrize(
    "response",
    [
        make_response(status=500),
        make_response(status=429),
        make_response("<html>"),
        make_response({"choices": []}),
        make_completion_response(["parts"]),
        make_completion_response("", "content_filter"),
        make_completion_response("Tam", "abort"),
        make_response({"error": {"code": "content_filter"}}, 400),
        hang_until_shutdown,
    ],
)
def test_failing_endpoint_is_an_outage_after_bounded_retries(response, monkeypatch):
    monkeypatch.setattr(openai_client, "REQUEST_TIMEOUT_SECONDS", 0.2 if response is hang_until_shutdown else 30)
    with MockChatEndpoint(lambda body: response) as endpoint:
        (episode,) = run_configured_workflow(build_settings(endpoint), TASK)
    assert episode.error
    assert episode.scores == {}
    assert 1 <= len(endpoint.request_log) <= 3


@pytest.mark.parametrize("message", ["This model's maximum context length is 8", "The input token count (9) exceeds"])
def test_context_length_error_on_the_first_turn_is_reported_as_a_question_that_is_too_long(message):
    with MockChatEndpoint(lambda body: make_response({"message": message}, 400)) as endpoint:
        (episode,) = run_configured_workflow(build_settings(endpoint), TASK)
    assert "does not fit in the context" in episode.error
    assert len(endpoint.request_log) == 1


def test_lone_surrogate_is_replaced_before_sending():
    with MockChatEndpoint(lambda body: "Tam Dor") as endpoint:
        run_configured_workflow(build_settings(endpoint), dataclasses.replace(TASK, question="Who \ud83d"))
    assert get_last_message(endpoint.request_bodies[0]) == "Who ?"


def test_unsupported_parameters_are_omitted():
    def reject_parameters(body):
        for name in ("max_tokens", "temperature"):
            if name in body:
                return make_response({"error": {"message": f"Unsupported parameter: '{name}'"}}, 400)
        return "Tam Dor"

    with MockChatEndpoint(reject_parameters) as endpoint:
        assert run_configured_workflow(build_settings(endpoint), TASK)[0].reward == 1
    assert endpoint.request_bodies[-1]["max_completion_tokens"] == 512


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ({"error": {"message": 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'}}, 400),
        ({"detail": [{"type": "extra_forbidden", "loc": ["body", "seed"], "input": {"temperature": 1}}]}, 422),
        ({"message": "Deterministic sampling is unavailable for this model"}, 400),
    ],
)
def test_seed_is_omitted_however_the_service_words_its_rejection(error, status):
    with MockChatEndpoint(lambda body: make_response(error, status) if "seed" in body else "Tam Dor") as endpoint:
        assert run_configured_workflow(build_settings(endpoint), TASK)[0].reward == 1
    assert endpoint.request_bodies[-1].keys() >= {"temperature", "max_tokens"}


def test_reasoning_that_uses_all_tokens_is_a_truncated_reply():
    message = "Could not finish the message because max_tokens or model output limit was reached. Try again."
    with MockChatEndpoint(lambda body: make_response({"error": {"message": message}}, 400)) as endpoint:
        (episode,) = run_configured_workflow(build_settings(endpoint), TASK)
    assert (episode.error, episode.reward, episode.turns[0].stop) == (None, 0, "length")


def test_reply_without_text_is_not_sent_back_as_empty_content():
    truncated_choice = {"message": {"content": None, "reasoning": "Hmm."}, "finish_reason": "length"}
    with MockChatEndpoint(lambda body: make_response({"choices": [truncated_choice]})) as endpoint:
        settings = build_settings(endpoint) | {"workflow": "single", "roles": {}}
        run_configured_workflow(settings, TASK, tools={"search": search})
    messages = endpoint.request_bodies[-1]["messages"]
    assert [message["content"] for message in messages if message["role"] == "assistant"] == ["..."]


def test_rejection_that_no_omitted_parameter_resolves_stops_the_run():
    response = make_response({"error": {"message": "max_tokens is too large: 512"}}, 400)
    with MockChatEndpoint(lambda body: response) as endpoint, pytest.raises(UserError, match="too large"):
        run_configured_workflow(build_settings(endpoint), TASK)


def test_content_in_parts_is_joined_without_other_part_types():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Oren Platt?"}]},
        {"type": "text", "text": "Tam "},
        {"type": "text", "text": "Dor"},
    ]
    with MockChatEndpoint(lambda body: make_completion_response(parts)) as endpoint:
        (episode,) = run_configured_workflow(build_settings(endpoint), TASK)
    assert (episode.answer, episode.turns[0].reasoning) == ("Tam Dor", "Oren Platt?")


@pytest.mark.parametrize(
    "message",
    [
        {"content": "<think>Hmm.\nNote: one.</think>\nAnswer: Tam Dor\nNote: made up"},
        {"content": "[THINK]Hmm.\nNote: one.[/THINK]Answer: Tam Dor"},
        {"content": "Hmm.\nNote: one.\n</think>\n\nAnswer: Tam Dor"},
        {"content": "\n\nAnswer: Tam Dor", "reasoning_content": "Hmm.\nNote: one."},
        {"content": "Answer: Tam Dor", "reasoning": "Hmm.\nNote: one."},
    ],
)
def test_reasoning_is_separated_and_stop_strings_do_not_apply_to_it(message):
    with MockChatEndpoint(lambda body: make_response({"choices": [{"message": message}]})) as endpoint:
        settings = build_settings(endpoint) | {"workflow": "single", "roles": {}}
        (episode,) = run_configured_workflow(settings, TASK, tools={"search": search})
    assert (episode.turns[0].reasoning, episode.turns[0].content) == ("Hmm.\nNote: one.", "Answer: Tam Dor")
    assert "stop" not in endpoint.request_bodies[0]


async def ask_twice(task, team):
    await team.agent("a").ask(task.question)
    return (await team.agent("a").ask(task.question)).content


@pytest.mark.parametrize(
    ("complete_reply", "expected"), [("Easy.\n</think>\n\n2", ("Tam Dor, or", "")), ("2", ("", "Tam Dor, or"))]
)
def test_truncated_reply_is_reasoning_if_the_endpoints_template_opens_reasoning(complete_reply, expected):
    def respond(body):
        is_probe = get_last_message(body) == openai_client.REASONING_PROBE
        text, finish_reason = (complete_reply, "stop") if is_probe else ("Tam Dor, or", "length")
        return make_response({"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]})

    with MockChatEndpoint(respond) as endpoint:
        settings = build_settings(endpoint) | {"workflow": f"{__name__}:ask_twice", "roles": {"a": {}}}
        (episode,) = run_configured_workflow(settings, TASK)
    assert [(turn.reasoning, turn.content) for turn in episode.turns] == [expected, expected]
    assert len(endpoint.request_bodies) == 3


async def call_and_report(task, team):
    agent = team.agent("a", "RULES", [search])
    (call,) = (await agent.ask(task.question)).tool_calls
    await agent.ask(Message("tool", "RESULT"))
    return call.arguments["query"]


@pytest.mark.parametrize(
    "message",
    [
        {"content": '<tool_call>{"name": "search", "arguments": {"query": "Belmar"}}</tool_call>'},
        {"tool_calls": [{"id": "1", "function": {"name": "search", "arguments": '{"query": "Belmar"}'}}]},
    ],
)
def test_tool_call_is_parsed_and_stays_in_the_history(message):
    with MockChatEndpoint(lambda body: make_response({"choices": [{"message": message}]})) as endpoint:
        settings = build_settings(endpoint) | {"workflow": f"{__name__}:call_and_report"}
        assert run_configured_workflow(settings, TASK)[0].answer == "Belmar"
    system, _, reply, result = (message["content"] for message in endpoint.request_bodies[-1]["messages"])
    assert system.startswith("RULES\n\nYou have these tools:")
    assert ("Belmar" in reply, result) == (True, "RESULT")


def test_api_key_is_sent_and_never_appears_in_errors(monkeypatch):
    with MockChatEndpoint(lambda body: make_response("bad key hunter2", 401)) as endpoint:
        with pytest.raises(UserError, match="not set"):
            run_configured_workflow(build_settings(endpoint, key_env="MOCK_API_KEY"), TASK)
        url_with_credentials = endpoint.url.replace("//", "//me:hunter2@")
        with pytest.raises(UserError, match="key_env"):
            run_configured_workflow(build_settings(endpoint, endpoint=url_with_credentials), TASK)
        monkeypatch.setenv("MOCK_API_KEY", "hunter2\n")
        with pytest.raises(UserError, match="401") as error:
            run_configured_workflow(build_settings(endpoint, key_env="MOCK_API_KEY"), TASK)
    assert "hunter2" not in str(error.value)
    assert [headers["Authorization"] for _, headers, _, _ in endpoint.request_log] == ["Bearer hunter2"]


def test_concurrent_requests_are_limited(monkeypatch):
    monkeypatch.setattr(openai_client, "MAX_CONCURRENT_REQUESTS", 3)
    semaphore = threading.BoundedSemaphore(3)

    def generate_slow_reply(body):
        if not semaphore.acquire(blocking=False):
            return "limit exceeded"
        time.sleep(0.02)
        semaphore.release()
        return "Tam Dor"

    with MockChatEndpoint(generate_slow_reply) as endpoint:
        episodes = run_configured_workflow(build_settings(endpoint), TASK, episode_count=20)
    assert {episode.reward for episode in episodes} == {1}
    assert len({body["seed"] for body in endpoint.request_bodies}) == 20
