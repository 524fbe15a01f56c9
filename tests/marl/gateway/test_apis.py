"""The three APIs through their real clients, which validate each response against their own types."""

import json

import anthropic
import pytest

from marl.rollout.workflow_call import make_async
from tests.marl.gateway.clients import CALL_REPLY, CHAT_TOOLS, QUESTION, WEATHER_FUNCTION, connect, run_episode
from tests.scripted import END

RESPONSES_TOOLS = [{"type": "function"} | WEATHER_FUNCTION]
MESSAGES_TOOLS = [{"name": "get_weather", "input_schema": WEATHER_FUNCTION["parameters"]}]


def use_chat_completions(endpoint, is_streamed):
    def create_message(messages):
        completions = connect(endpoint).chat.completions
        request = {"model": endpoint.model, "messages": messages, "tools": CHAT_TOOLS}
        if not is_streamed:
            return completions.create(**request).choices[0].message
        with completions.stream(**request, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion().choices[0].message

    messages = [{"role": "developer", "content": "Be brief."}, QUESTION]
    reply = create_message(messages)
    (call,) = reply.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": f"Rain in {json.loads(call.function.arguments)['city']}",
    }
    return create_message([*messages, reply, result]).content


def use_responses(endpoint, is_streamed, is_stored=False):
    def create_response(**request):
        responses = connect(endpoint).responses
        request |= {"model": endpoint.model, "instructions": "Be brief.", "tools": RESPONSES_TOOLS}
        if not is_streamed:
            return responses.create(**request)
        with responses.stream(**request) as stream:
            return stream.get_final_response()

    response = create_response(input="Weather?")
    call = response.output[-1]
    output = f"Rain in {json.loads(call.arguments)['city']}"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    if is_stored:
        return create_response(input=[result], previous_response_id=response.id).output_text
    return create_response(input=[QUESTION, *response.output, result]).output_text


def use_stored_responses(endpoint, is_streamed):
    return use_responses(endpoint, is_streamed, is_stored=True)


def use_messages(endpoint, is_streamed):
    def create_content(messages):
        client = connect(endpoint, anthropic.Anthropic)
        request = {
            "model": "a",
            "max_tokens": 999,
            "system": "Be brief.",
            "messages": messages,
            "tools": MESSAGES_TOOLS,
        }
        if not is_streamed:
            return client.messages.create(**request).content
        with client.messages.stream(**request, thinking={"type": "adaptive"}) as stream:
            return stream.get_final_message().content

    content = create_content([QUESTION])
    assert (content[0].type == "thinking") == is_streamed
    result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": f"Rain in {content[-1].input['city']}"}
    history = [QUESTION, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    return create_content(history)[-1].text


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("use_api", [use_chat_completions, use_responses, use_stored_responses, use_messages])
def test_a_tool_round_trip_extends_the_sampled_token_ids(chat, use_api, is_streamed):
    workflow = make_async(lambda task, team: use_api(team.get_endpoint("a"), is_streamed))
    episode, engine = run_episode(workflow, chat, "<think>Hm.</think>I will look. " + CALL_REPLY, "It rains." + END)
    first, second = episode.turns
    assert episode.answer == "It rains."
    assert first.agent == second.agent
    assert "Be brief." in engine.prompts[0] and "get_weather" in engine.prompts[0]
    sampled = [*first.prompt, *first.tokens]
    assert second.prompt[: len(sampled)].tolist() == sampled
    assert chat.decode(second.prompt[len(sampled) :].tolist()).count("Rain in Oslo") == 1
    assert episode.counts == {"gateway_calls": 2, "gateway_forks": 0}


def test_the_role_sets_the_sampling_distribution_and_limits_the_reply(chat):
    def workflow(task, team):
        create = connect(team.get_endpoint("a")).chat.completions.create
        completion = create(model="any", messages=[QUESTION], temperature=0, top_p=0.5, max_tokens=99, n=2)
        assert [choice.finish_reason for choice in completion.choices] == ["length", "length"]
        assert create(model="any", messages=[QUESTION], max_completion_tokens=2).usage.completion_tokens == 2
        return ""

    episode, engine = run_episode(make_async(workflow), chat, "a b c d e f g", max_tokens=3, temperature=0.7)
    assert {(request.temperature, request.top_p) for request in engine.requests} == {(0.7, 1)}
    assert len({request.seed for request in engine.requests}) == 3
    assert episode.counts["ignored_sampling"] == 2


def test_messages_continues_a_prefill_and_names_the_stop_sequence(chat):
    def workflow(task, team):
        create = connect(team.get_endpoint("a"), anthropic.Anthropic).messages.create
        prefill = {"role": "assistant", "content": "It is"}
        message = create(model="a", max_tokens=99, messages=[QUESTION, prefill], stop_sequences=["!", ";"])
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" wet", "stop_sequence", ";")
        create(model="a", max_tokens=99, messages=[QUESTION, {"role": "assistant", "content": "It is wet"}, QUESTION])
        return ""

    episode, engine = run_episode(make_async(workflow), chat, " wet; cold!")
    assert engine.prompts[0].endswith("assistant\nIt is")
    assert episode.counts["gateway_forks"] == 0


def force_call(task, team):
    create = connect(team.get_endpoint("a")).chat.completions.create
    reply = create(model="a", messages=[QUESTION], tools=CHAT_TOOLS, tool_choice=CHAT_TOOLS[0]).choices[0].message
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Rain"}
    create(model="a", messages=[QUESTION, reply, result], tools=CHAT_TOOLS)
    return reply.tool_calls[0].function.arguments


def test_a_forced_call_is_prefilled_and_trained(chat):
    episode, engine = run_episode(make_async(force_call), chat, 'city": "Oslo"}}</tool_call>' + END, "Wet." + END)
    assert episode.answer == '{"city": "Oslo"}'
    assert engine.prompts[0].endswith('<tool_call>{"name": "get_weather", "arguments": {"')
    assert [(turn.agent, turn.trainable) for turn in episode.turns] == [(0, True), (0, True)]


def test_an_invalid_forced_call_is_sampled_again_under_its_schema(chat):
    replies = ('town": "Oslo"}}</tool_call>' + END, '{"city": "Bergen"}' + END, "Wet." + END)
    episode, engine = run_episode(make_async(force_call), chat, *replies)
    assert episode.answer == '{"city": "Bergen"}'
    assert [turn.trainable for turn in episode.turns] == [True, False, True]
    assert '<tool_call>{"name": "get_weather", "arguments": {"city": "Bergen"}}' in engine.prompts[2]
    assert episode.counts["bad_calls"] == 1


def test_structured_output_does_not_prevent_tool_calls(chat):
    def workflow(task, team):
        create = connect(team.get_endpoint("a")).responses.create
        text_format = {"type": "json_schema", "name": "reply", "schema": {"type": "integer"}}
        request = {"model": "a", "input": "Weather?", "tools": RESPONSES_TOOLS, "text": {"format": text_format}}
        assert create(**request).output[0].type == "function_call"
        return create(**request).output_text

    episode, engine = run_episode(make_async(workflow), chat, CALL_REPLY, "Seven." + END, "7" + END)
    assert episode.answer == "7"
    assert [request.schema for request in engine.requests] == [None, None, '{"type": "integer"}']


def test_parallel_results_are_rendered_in_the_order_of_their_calls(chat):
    def workflow(task, team):
        create = connect(team.get_endpoint("a")).chat.completions.create
        reply = create(model="a", messages=[QUESTION], tools=CHAT_TOOLS).choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": call.function.arguments} for call in reply.tool_calls
        ]
        create(model="a", messages=[QUESTION, reply, *reversed(results)], tools=CHAT_TOOLS)
        return ""

    replies = CALL_REPLY.removesuffix(END) + CALL_REPLY.replace("Oslo", "Bergen")
    _, engine = run_episode(make_async(workflow), chat, replies)
    assert engine.prompts[1].rindex("Oslo") < engine.prompts[1].rindex("Bergen")
