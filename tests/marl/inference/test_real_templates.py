"""Episodes under every real chat template that TRL ships, with one small tokenizer that has all their tags."""

import copy
import functools
import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import marl
from marl.config.team import ChatConfig
from marl.inference import chat_tokenizer
from marl.inference.messages import Message
from marl.plugins.tool_specs import parse_tools
from marl.records import ParsedToolCall
from marl.workflows.mars import mars
from tests import tiny
from tests.scripted import ScriptedEngine, run_workflow

TEMPLATE_DIRECTORY = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {
    path.stem: path.read_text() for path in sorted(TEMPLATE_DIRECTORY.glob("*.jinja")) if "_training" not in path.stem
}
IMAGE_TEMPLATES = {"idefics2", "idefics3", "llava_next", "smolvlm"}
"""They accept only lists of typed parts as content."""
WITHOUT_CALL_SYNTAX = re.compile(
    r"cohere2?|deepseek_r1_distill.*|deepseekv3_v3|gemma3?|lfm2|lfm2_v3|llama3|llama3_1_v2|mistral|mistral_v\d"
    r"|olmo3_think.*|phi.*|qwen2|qwen2_5_vl|qwen2_base|smollm2|smolvlm_v2|tinyllama"
)
"""The templates that render no tool call."""
TEXT_TEMPLATES = sorted(TEMPLATES.keys() - IMAGE_TEMPLATES)
DRAFT = 'I could call <tool_call>{"name": "search", "arguments": {"query": "draft"}}</tool_call>\nNote: or\nAnswer: no'
ARGUMENTS = {"query": "Belmar, 1 + 2", "limit": 3, "years": [1990, 1991], "exact": True}


def search(query: str, limit: int = 1, years: list[int] = (), exact: bool = False):
    """Finds passages."""
    return [marl.Passage("0", "", "Tam Dor is the mayor.")]


@functools.cache
def build_shared_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tag_pattern = r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</?(?:assistant|think|tool_call)>|<\w+_of_\w+>"
    backend.add_tokens(sorted(set(re.findall(tag_pattern, "".join(TEMPLATES.values())))))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@functools.cache
def load_chat(name, **options):
    """Return the `ChatTokenizer` and the transformers tokenizer for the template `name`."""
    tokenizer = copy.copy(build_shared_tokenizer())
    tokenizer.chat_template = TEMPLATES[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat_tokenizer, "load_tokenizer", lambda directory: tokenizer)
        return chat_tokenizer.ChatTokenizer("missing", ChatConfig(options=options)), tokenizer


def script_reply(chat, content, *calls):
    """Return a reply for `ScriptedEngine` that reasons, and then gives `content` and `calls`."""
    message = Message("assistant", content, DRAFT.replace("<tool_call>", "").replace("</tool_call>", ""), calls)
    return lambda prompt: chat.encode_reply(chat.encode(prompt), message).tolist()


class ResumingEngine(ScriptedEngine):
    """Continues its last reply if a request resumes it, as a model does after a stop string in its reasoning."""

    def __init__(self, chat, *replies):
        super().__init__(chat, self._get_next_tokens)
        self._remaining_replies = list(replies)
        self._sequence = ""

    def _get_next_tokens(self, prompt):
        if not self._sequence.startswith(prompt):
            self._sequence = prompt + self.chat.decode(self._remaining_replies.pop(0)(prompt))
        return self._sequence.removeprefix(prompt)


def run_mars(chat, *replies, **options):
    engines = {"system2": ResumingEngine(chat, *replies), "system1": ResumingEngine(chat, script_reply(chat, "NOTE"))}
    roles = {role: {"max_context": 9000, "max_tokens": 900} for role in engines}
    return run_workflow(functools.partial(mars, **options), engines, {"search": search}, roles).episodes[0]


def script_search(chat):
    if chat.tool_format:
        return script_reply(chat, "", ParsedToolCall("search", ARGUMENTS | {"purpose": "who"}))
    return script_reply(chat, "Search: Belmar\nPurpose: who")


@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_mars_episode_with_reasoning_makes_its_call_and_answers(name):
    chat, _ = load_chat(name)
    chat.validate_template(name)
    assert bool(chat.tool_format) != bool(WITHOUT_CALL_SYNTAX.fullmatch(name))
    answer = "<answer>Tam Dor</answer>" if chat.tool_format else "Answer: Tam Dor"
    episode = run_mars(chat, script_search(chat), script_reply(chat, answer))
    first_turn, note, last_turn = episode.turns
    assert [call.arguments for call in episode.calls] == [ARGUMENTS if chat.tool_format else {"query": "Belmar"}]
    assert (episode.answer, note.content.strip(), episode.counts.get("capped")) == ("Tam Dor", "NOTE", None)
    assert {turn.stop for turn in episode.turns} == {"end"}
    if name != "cohere2":  # Its prompt opens the content.
        assert all(turn.reasoning.startswith("I could") for turn in episode.turns)
    assert "Finds passages." in chat.decode(first_turn.prompt.tolist())
    history = np.concatenate([first_turn.prompt, first_turn.tokens])
    assert np.array_equal(last_turn.prompt[: len(history)], history)
    assert chat.decode(last_turn.prompt[len(history) :].tolist()).count("NOTE") == 1


@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_forced_final_answer_is_content_and_not_reasoning(name):
    chat, _ = load_chat(name)
    episode = run_mars(chat, script_search(chat), lambda prompt: chat.encode(" Tam Dor</s>").tolist(), max_turns=1)
    assert (episode.answer, episode.turns[-1].reasoning) == ("Tam Dor", "")
    assert "NOTE" in chat.decode(episode.turns[-1].prompt.tolist())


@pytest.mark.parametrize("name", [name for name in TEXT_TEMPLATES if not WITHOUT_CALL_SYNTAX.fullmatch(name)])
def test_call_and_result_are_encoded_as_the_template_renders_them(name):
    chat, tokenizer = load_chat(name)
    call = ParsedToolCall("search", {"query": "Belmar"}, id="abcdefghi")
    prompt = chat.encode_first_turn("", (), (Message("user", "Who?"),), "")
    reply = chat.encode_reply(prompt, Message("assistant", "", tool_calls=(call,)))
    tail = chat.encode_next_turn(reply[-1], (Message("tool", "RESULT"),), "", [call])
    arguments = json.dumps(call.arguments) if name.startswith("deepseekv3") else call.arguments
    tool_calls = [{"id": call.id, "type": "function", "function": {"name": "search", "arguments": arguments}}]
    content = f"<tool_call>{json.dumps({'name': 'search', 'arguments': arguments})}</tool_call>"
    conversation = [
        {"role": "user", "content": "Who?"},
        {"role": "assistant", "content": content if name.startswith("smollm3") else "", "tool_calls": tool_calls},
        {"role": "tool", "name": "search", "tool_call_id": call.id, "content": "RESULT"},
    ]
    expected = tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
    call_text = chat.decode(reply.tolist()).rpartition("</think>")[2].lstrip()
    assert expected.endswith(call_text + chat.decode(tail.tolist()))


@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_results_between_cached_separators_equal_the_rendered_template(name):
    chat, _ = load_chat(name)
    calls = (ParsedToolCall("search"), ParsedToolCall("fetch"))
    for contents in (['{"a": [1]}'], [" /no_think 中\n", "\n"]):
        messages = [Message("tool", content) for content in contents]
        assert chat._render_continuation(messages, calls) == chat._template.render_continuation(messages, calls)


@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_directly_rendered_prompts_and_their_open_delimiters_equal_the_slow_references(name, monkeypatch):
    chat, tokenizer = load_chat(name)
    history = [
        Message("system", " Be brief. /no_think\n"),
        Message("user", "<tool_response>中</tool_response>"),
        Message("assistant", "<think>a</think>b", "Why?"),
        Message("user", " Who? /nothink"),
    ]
    tools = parse_tools([search])
    cases = [(history, ()), (history, tools), (history[-1:], ()), (history[-1:], tools)]
    with monkeypatch.context() as patch:
        patch.setattr(chat._template._renderer, "_templates", {False: None, True: None})
        expected = [chat._template.render_prompt(*case) for case in cases]
    chat._template.render_prompt(history, tools)  # It compiles the template.
    monkeypatch.setattr(tokenizer, "apply_chat_template", None)
    assert [chat._template.render_prompt(*case) for case in cases] == expected
    for prompt in (expected[0], expected[0] + chat.parser.syntax.open, f"{chat.parser.syntax.open}\n \n\n"):
        assert chat.get_reply_prefix(chat.encode(prompt), "") == chat.parser.find_open_delimiter(prompt)


def test_resumed_reply_keeps_the_experts_that_each_token_was_sampled_with():
    chat, _ = load_chat("qwen3")
    sequence_lengths = []

    class RoutingEngine(ResumingEngine):
        async def __call__(self, request):
            reply = await super().__call__(request)
            sequence_lengths.append(len(request.prompt) + len(reply.tokens) - 1)
            reply.routed_experts = np.full((sequence_lengths[-1], 1, 1), len(sequence_lengths))
            return reply

    async def ask_with_stop_string(task, team):
        await team.agent("a").ask(task.question, stop="Note:")
        (experts,) = team.turns[0].routed_experts
        return str(np.bincount(experts.ravel()).cumsum()[1:].tolist())

    engine = RoutingEngine(chat, script_reply(chat, "Tam Dor"))
    (episode,) = run_workflow(ask_with_stop_string, {"a": engine}).episodes
    assert len(sequence_lengths) == 3
    assert episode.answer == str(sequence_lengths)


@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_history_with_tools_and_parallel_calls_reaches_the_prompt(name):
    chat, _ = load_chat(name)
    calls = [
        {"id": f"id_{city}", "function": {"name": "search", "arguments": f'{{"query": "{city}"}}'}} for city in "QZ"
    ]
    history = [
        {"role": "system", "content": "RULES"},
        {"role": "user", "content": [{"type": "text", "text": "Reason inside <think> and </think>."}]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "id_Q", "content": "FIRST"},
        {"role": "tool", "tool_call_id": "id_Z", "content": "SECOND"},
        {"role": "assistant", "content": "EARLIER"},
        {"role": "user", "content": "LAST"},
    ]

    async def workflow(task, team):
        return (await team.agent("a", tools=[search]).ask(history)).content

    engine = ScriptedEngine(chat, "</s>")
    run_workflow(workflow, {"a": engine}, roles={"a": {"max_context": 9000}})
    expected_texts = ["RULES", "Finds passages.", "inside <think> and </think>", "FIRST", "SECOND", "EARLIER", "LAST"]
    assert [text for text in expected_texts if text not in engine.prompts[0]] == []


@pytest.mark.parametrize("name", sorted(IMAGE_TEMPLATES))
def test_template_that_drops_text_is_refused(name):
    with pytest.raises(marl.UserError, match=r"chat\.plain=true"):
        load_chat(name)[0].validate_template(name)


def test_dry_run_refuses_a_template_that_drops_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_directory = tiny.save_model(tmp_path / "model", template=TEMPLATES["idefics3"])
    settings = {"model": model_directory, "workflow": "direct", "data": {"train": "encyclopedia"}}
    with pytest.raises(marl.UserError, match=r"chat\.plain=true"):
        marl.train(settings, "cluster.gpus=0", dry_run=True)
    marl.train(settings, "cluster.gpus=0", "chat.plain=true", dry_run=True)
