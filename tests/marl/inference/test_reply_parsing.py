"""How replies are split into reasoning, content and tool calls, including cut and malformed ones."""

import json
import random

import pytest
from pydantic import BaseModel

import marl
from marl.inference import reply_parser
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.messages import Message
from marl.plugins.tool_specs import parse_tools
from marl.records import Group, ParsedToolCall
from marl.rollout.runner import RolloutRequest
from marl.runs.episode_store import read_groups, write_episodes
from marl.workflows.direct import direct
from marl.workflows.graph import graph
from marl.workflows.routed import routed
from marl.workflows.single import single
from tests import tiny
from tests.marl.inference.test_real_templates import ResumingEngine, load_chat, search
from tests.scripted import END, ScriptedEngine, run_workflow

ONE_TEMPLATE_PER_SYNTAX = [
    "deepseekv3",
    "deepseekv3_v5",
    "deepseekv4_1_flash",
    "gemma4",
    "glm4moe",
    "gptoss",
    "inkling",
    "lfm2_2_5_v4",
    "llama3_1",
    "minicpm5",
    "mistral_large_4",
    "mistral_nemo",
    "muse_spark",
    "olmo3_instruct",
    "qwen3",
    "qwen3_5_think",
]


class Options(BaseModel):
    depth: int


def run_code(code: str, options: Options | None = None):
    """Runs code."""


TOOLS = parse_tools([run_code])


def ask(chat, reply, tools=(), **arguments):
    """Return the turn in which the model writes the text `reply`, and the engine."""

    async def workflow(task, team):
        return (await team.agent("a", tools=tools).ask("q", **arguments)).content

    engine = ResumingEngine(chat, lambda prompt: chat.encode(reply).tolist())
    (episode,) = run_workflow(workflow, {"a": engine}, roles={"a": {"max_context": 9000}}).episodes
    return episode.turns[0], engine


def encode_call(chat, arguments):
    prompt = chat.encode_first_turn("", (), (Message("user", "q"),), "")
    message = Message("assistant", "", "Hmm.", (ParsedToolCall("run_code", arguments),))
    return prompt, chat.encode_reply(prompt, message)


@pytest.mark.parametrize("name", ONE_TEMPLATE_PER_SYNTAX)
def test_random_arguments_survive_a_round_trip(name, monkeypatch):
    chat, _ = load_chat(name)
    rng = random.Random(0)
    fragments = ["a", "  ", "\n", '"', "'", "\\", "{", "}", ",b:", ")", "<", "&", "é", "12", "null", "</think>"]
    for _ in range(20):
        monkeypatch.setattr(reply_parser, "MIN_CHUNK_CHARACTERS", rng.choice([1, 1024]))
        code = "".join(["  x", *rng.choices(fragments, k=rng.randrange(8)), "y"])
        arguments = {"code": code, "options": {"depth": rng.randrange(9)}}
        prompt, tokens = encode_call(chat, arguments)
        (call,) = chat.parse_reply(prompt, tokens, "end", TOOLS).tool_calls
        assert (call.name, call.arguments) == ("run_code", arguments)


@pytest.mark.parametrize("name", ONE_TEMPLATE_PER_SYNTAX)
def test_truncated_reply_never_gives_a_call_with_other_arguments(name):
    chat, _ = load_chat(name)
    arguments = {"code": "12", "options": {"depth": 3}}
    prompt, tokens = encode_call(chat, arguments)
    for length in range(1, len(tokens)):
        calls = chat.parse_reply(prompt, tokens[:length], "length", TOOLS).tool_calls
        assert all(call.is_malformed or call.arguments == arguments for call in calls)


@pytest.mark.parametrize("name", ONE_TEMPLATE_PER_SYNTAX)
def test_corrupted_reply_raises_no_error(name):
    chat, _ = load_chat(name)
    rng = random.Random(0)
    _, tokens = encode_call(chat, {"code": "1", "options": {"depth": 3}})
    text = chat.decode(tokens.tolist())
    for _ in range(30):
        start, end = sorted(rng.choices(range(len(text)), k=2))
        corrupted = text[:start] + rng.choice(["", text, "[" * 2000, "\0\1", "9" * 5000]) + text[end:]
        for call in chat.parser.parse(corrupted, tools=TOOLS).tool_calls:
            assert call.is_malformed or (call.name and json.dumps(call.arguments))


@pytest.mark.parametrize(
    ("name", "malformed", "valid"),
    [
        (
            "qwen3_coder",
            "<tool_call>\n<function=run_code>\n<parameter=code>\n1\n</function>\n</tool_call>",
            "<tool_call>\n<function=run_code>\n<parameter=code>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
        ("gemma4", "<|tool_call>call:run_code{code:}<tool_call|>", '<|tool_call>call:run_code{code:<|"|>2<|"|>}'),
        ("mistral_large_4", "[TOOL_CALLS]run_code[ARGS]{code}", '[TOOL_CALLS]run_code[ARGS]{"code": "2"}'),
        ("olmo3_instruct", "<function_calls>run_code(x)</function_calls>", '<function_calls>run_code(code="2")'),
    ],
)
def test_malformed_call_is_marked_and_the_next_one_is_parsed(name, malformed, valid):
    turn, _ = ask(load_chat(name)[0], f"{malformed}{valid}</s>", [run_code])
    assert [(call.is_malformed, call.arguments) for call in turn.tool_calls] == [(True, {}), (False, {"code": "2"})]


def test_harmony_call_is_parsed_with_the_header_that_the_model_writes():
    reply = (
        "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.run_code <|constrain|>json<|message|>{"code":"1"}<|call|>'
    )
    turn, _ = ask(load_chat("gptoss")[0], reply, [run_code])
    assert (turn.reasoning, turn.content) == ("Hmm.", "Wait.")
    assert turn.tool_calls == (ParsedToolCall("run_code", {"code": "1"}),)


@pytest.mark.parametrize(
    ("name", "opening"),
    [("qwen3", "<think>"), ("qwen3_thinking_2507", ""), ("gptoss", "<|channel|>analysis<|message|>")],
)
def test_unfinished_reasoning_has_no_content_and_no_call(name, opening):
    draft = 'Maybe 42, or <tool_call>{"name": "run_code", "arguments": {"code": "1"}}</tool_call>'
    turn, _ = ask(load_chat(name)[0], opening + draft, [run_code])
    assert (turn.text, turn.reasoning, turn.content, turn.tool_calls) == (opening + draft, draft, "", ())


@pytest.mark.parametrize(("opening", "closing"), [("[THINK]", "[/THINK]"), ("<|plan|>", "<|done|>"), ("◁r▷", "◁/r▷")])
def test_reasoning_delimiters_are_read_from_the_template(tmp_path, opening, closing):
    reasoning = "{% if message.thinking %}" + opening + "{{ message.thinking }}" + closing + "{% endif %}"
    template = tiny.CHAT_TEMPLATE.replace("{{ message.content", reasoning + "{{ message.content")
    turn, _ = ask(ChatTokenizer(tiny.save_tokenizer(tmp_path, template)), f"{opening}Hmm.{closing}Yes.{END}")
    assert (turn.reasoning, turn.content) == ("Hmm.", "Yes.")


def test_response_template_of_the_tokenizer_parses_an_unknown_call_syntax(tmp_path):
    call = "<go {{ call.function.name }}>{{ call.function.arguments | tojson }}</go>"
    tiny.save_tokenizer(
        tmp_path, tiny.CHAT_TEMPLATE.replace("<tool_call>{{ call.function | tojson }}</tool_call>", call)
    )
    transform = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"<go (?P<name>\w+)>", "close": "</go>", "content": "json", "transform": transform}
    config_path = tmp_path / "tokenizer_config.json"
    response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": field}}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"response_template": response_template}))
    turn, _ = ask(ChatTokenizer(str(tmp_path)), f'<go run_code>{{"code": "1"}}</go>{END}', [run_code])
    assert turn.tool_calls == (ParsedToolCall("run_code", {"code": "1"}),)


def test_stop_string_applies_only_after_the_reasoning():
    chat, _ = load_chat("qwen3_thinking_2507")
    turn, engine = ask(chat, "a\nb\nc\n</think>\n\nYes.\nmore", stop="\n")
    assert (turn.reasoning, turn.content, turn.stop) == ("a\nb\nc", "Yes.", "string")
    assert chat.decode(turn.tokens.tolist()) == "a\nb\nc\n</think>\n\nYes.\n"
    assert len(turn.logprobs) == len(turn.tokens)
    assert len({request.seed for request in engine.requests}) == len(engine.requests)
    for max_tokens in (2, 5):
        turn, _ = ask(chat, "a\nb\nc\n</think>", stop="\n", max_tokens=max_tokens)
        assert (len(turn.tokens), turn.stop, turn.content) == (max_tokens, "length", "")
    turn, _ = ask(chat, "a</think>Yes.", stop="</think>")
    assert (turn.text, turn.stop) == ("a", "string")


@pytest.mark.parametrize(
    ("arguments", "prompt_end", "content"),
    [
        ({"prefill": "Answer:"}, "assistant\n<think>\n\n</think>\n\nAnswer:", '{"a": 1}'),
        ({"schema": {"type": "object"}}, "assistant\n<think>\n\n</think>\n\n", '{"a": 1}'),
        ({"prefill": "<think>Well,"}, "assistant\n<think>\nWell,", ""),
    ],
)
def test_prefill_and_schema_skip_open_reasoning_unless_the_prefill_opens_it(arguments, prompt_end, content):
    turn, engine = ask(load_chat("qwen3_5_think")[0], '{"a": 1}</s>', **arguments)
    assert engine.prompts[0].endswith(prompt_end)
    assert turn.content == content


def test_tools_may_be_functions_or_dicts_and_invalid_ones_are_refused(chat):
    function = {"name": "ping", "description": "Pings."}
    _, engine = ask(chat, END, [run_code, {"type": "function", "function": function}, function | {"name": "pong"}])
    assert all(text in engine.prompts[0] for text in ("Runs code.", '"ping"', '"pong"'))
    for tools in (["ping"], [{"type": "web_search"}], [run_code, run_code], [function | {"parameters": "{}"}]):
        with pytest.raises(marl.UserError, match="tool"):
            ask(chat, END, tools)


@pytest.mark.parametrize("condition", ["messages | length < 2", "tools[0].function.parameters.required[0]"])
def test_tools_reach_the_prompt_if_the_template_omits_or_rejects_them(tmp_path, condition):
    template = tiny.CHAT_TEMPLATE.replace("if tools", f"if tools and {condition}")
    chat = ChatTokenizer(tiny.save_tokenizer(tmp_path, template))
    prompt = chat.encode_first_turn("Rules.", parse_tools({"name": "ping"}), (Message("user", "q"),), "")
    assert '"name": "ping"' in chat.decode(prompt.tolist())


@pytest.mark.parametrize(
    ("workflow", "options"),
    [(direct, {}), (single, {}), (graph, {"graph": {"assistant": []}}), (routed, {"specialists": ["assistant"]})],
)
def test_built_in_workflow_passes_on_the_history_and_answers_without_reasoning(chat, workflow, options):
    history = [("system", "RULES"), ("user", "FIRST"), ("assistant", "EARLIER"), ("user", "LAST")]
    task = marl.Task("t", "LAST", messages=[{"role": role, "content": text} for role, text in history])
    engine = ScriptedEngine(chat, f"<think>Hmm.</think>\n\nTam Dor{END}")
    router = ScriptedEngine(chat, f"<think>done?</think>assistant{END}", f"done{END}")
    engines = {"assistant": engine, "system2": engine, "orchestrator": router}

    async def run(task, team):
        return await workflow(task, team, **options)

    group = run_workflow(run, engines, {"search": search}, request=RolloutRequest(0, task, 1, seed=0))
    assert group.episodes[0].answer == "Tam Dor"
    history[-1] = ("user", "LAST" if workflow is direct else "Question: LAST")
    expected_end = "RULES" + "".join(f"{END}\n<|im_start|>{role}\n{text}" for role, text in history[1:])
    assert engine.prompts[0].endswith(f"{expected_end}{END}\n<|im_start|>assistant\n")


def test_parsed_fields_are_stored_with_the_episode(chat, tmp_path):
    calls = '<tool_call>{"name": "run_code", "arguments": {"code": "\\ud800"}}</tool_call><tool_call>?</tool_call>'
    turn, _ = ask(chat, f"<think>Hmm.</think>Wait.{calls}{END}", [run_code])
    write_episodes(tmp_path / "episodes", [(Group(0, (marl.Episode(marl.Task("t"), (turn,)),)), None)])
    ((group, _),) = read_groups(tmp_path / "episodes")
    (stored,) = group.episodes[0].turns
    assert (stored.reasoning, stored.content) == ("Hmm.", "Wait.")
    assert stored.tool_calls == (ParsedToolCall("run_code", {"code": "\ud800"}), ParsedToolCall("", is_malformed=True))
