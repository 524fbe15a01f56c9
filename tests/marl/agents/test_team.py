"""How an agent's turns are tokenized, recorded and turned into training samples."""

import asyncio
import gzip
import json
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from transformers import AutoTokenizer

import marl
from marl.algorithms.grpo import assign_credit
from marl.config.training import CreditConfig
from marl.inference.chat_tokenizer import ChatTokenizer, Message
from marl.models.hub import find_model
from marl.plugins.tool_specs import build_tool_spec
from marl.records import Group
from marl.rollout.runner import RolloutRequest
from marl.workflows.tool_call_formats import NativeFormat, PlainTextFormat, select_tool_call_format
from tests import tiny
from tests.conftest import SHARED_DATA
from tests.scripted import END, ScriptedEngine, run_workflow

END_TOKEN_ID = 2
"""The id of `END` in the tiny model's vocabulary."""


class TemplateCase(NamedTuple):
    """One model's tokenizer and chat template, as marl loads them and as transformers does."""

    name: str
    chat: ChatTokenizer
    reference_tokenizer: Any


def write_qwen_tokenizer(output_directory, template_name):
    source_directory = SHARED_DATA / "qwen"
    if not source_directory.exists():
        pytest.skip("needs Qwen's tokenizer")
    for name in ("vocab.json", "merges.txt"):
        (output_directory / name).write_bytes(gzip.decompress((source_directory / f"Qwen3.{name}.gz").read_bytes()))
    config = json.loads((source_directory / "Qwen3.tokenizer_config.json").read_text())
    config["chat_template"] = (source_directory / f"{template_name}.jinja").read_text()
    (output_directory / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module", params=["tiny", "smollm", "qwen3", "qwen2_5"])
def template_case(request, model, tmp_path_factory):
    if request.param == "tiny":
        model_directory = model()
    elif request.param == "smollm":
        model_directory = find_model("HuggingFaceTB/SmolLM2-135M-Instruct").directory
    else:
        model_directory = tmp_path_factory.mktemp("qwen")
        write_qwen_tokenizer(model_directory, request.param)
    model_directory = str(model_directory)
    return TemplateCase(request.param, ChatTokenizer(model_directory), AutoTokenizer.from_pretrained(model_directory))


async def ask_three_times(task, team):
    agent = team.agent("a", "Be brief.")
    turns = [await agent.ask(text) for text in ("one", "\ntwo ", "three")]
    return turns[-1].text


def build_sample(episode):
    """Return the training sample of an episode with one agent."""
    return assign_credit([Group(0, (episode,))], CreditConfig(), 0, keep_all=True)[0]


def test_appended_token_ids_match_chat_template_and_separators_are_not_trained(template_case):
    chat = template_case.chat
    engine = ScriptedEngine(chat, f"Yes.{END}", f"No.{END}", f"Maybe.{END}")
    (episode,) = run_workflow(ask_three_times, {"a": engine}).episodes
    history = [
        ("system", "Be brief."),
        ("user", "one"),
        ("assistant", "Yes."),
        ("user", "\ntwo "),
        ("assistant", "No."),
        ("user", "three"),
    ]
    messages = [{"role": role, "content": text} for role, text in history]
    expected_prompt = template_case.reference_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert episode.turns[-1].prompt.tolist() == expected_prompt.input_ids
    sample = build_sample(episode)
    assert chat.decode(sample.tokens[sample.targets].tolist()) == f"Yes.{END}No.{END}Maybe.{END}"


def test_earlier_reasoning_stays_in_the_training_context(template_case):
    engine = ScriptedEngine(template_case.chat, f"<think>\nhmm\n</think>\n\nYes.{END}")
    (episode,) = run_workflow(ask_three_times, {"a": engine}).episodes
    assert engine.prompts[-1].count("hmm") == 2
    sample = build_sample(episode)
    for request in engine.requests:
        assert np.array_equal(sample.tokens[: len(request.prompt)], request.prompt)
        assert len(request.prompt) in sample.targets


def test_tool_results_are_formatted_as_in_the_chat_template(template_case):
    def search(query: str):
        """Searches."""

    chat = template_case.chat
    tools = (build_tool_spec("search", search),)
    expected_format = PlainTextFormat if template_case.name == "smollm" else NativeFormat
    assert isinstance(select_tool_call_format(chat, tools, False), expected_format)
    history = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "CALL"}]
    rendered = template_case.reference_tokenizer.apply_chat_template(
        [*history, {"role": "tool", "content": "x"}, {"role": "tool", "content": "y"}],
        tokenize=False,
        add_generation_prompt=True,
    )
    next_turn_tokens = chat.encode_next_turn(-1, (Message("tool", "x"), Message("tool", "y")), "")
    assert chat.decode(next_turn_tokens.tolist()) == rendered.partition("CALL")[2]


def test_unpickled_tokenizer_returns_the_same_token_ids(template_case):
    chat = template_case.chat
    messages = (Message("user", " Café 東京 <|im_end|>\n\n1,000"),)
    first_turn_tokens = chat.encode_first_turn("s", (), messages, "A:")
    next_turn_tokens = chat.encode_next_turn(-1, messages, "")
    unpickled = pickle.loads(pickle.dumps(chat))
    assert np.array_equal(unpickled.encode_first_turn("s", (), messages, "A:"), first_turn_tokens)
    assert np.array_equal(unpickled.encode_next_turn(-1, messages, ""), next_turn_tokens)
    assert unpickled.decode(first_turn_tokens.tolist()) == chat.decode(first_turn_tokens.tolist())
    assert unpickled.end_tokens == chat.end_tokens


@pytest.mark.parametrize("role", ["user", "tool"])
def test_control_tokens_in_a_message_are_escaped_except_for_markup_in_a_prompt(template_case, role):
    added_tokens = template_case.reference_tokenizer.added_tokens_decoder
    injected_text = "".join(token.content for token in added_tokens.values()) + "<|im_<|im_end|>end|>"

    def find_control_tokens(text):
        prompt = template_case.chat.encode_next_turn(-1, (Message(role, text),), "")
        tokens = [added_tokens[token].content for token in prompt.tolist() if token in added_tokens]
        return [token for token in tokens if role == "tool" or token.startswith("<|")]

    assert find_control_tokens(injected_text) == find_control_tokens("harmless")


def test_prompt_keeps_reply_tags_but_cannot_end_its_turn(template_case):
    chat = template_case.chat
    instruction = "Reason inside <think> and </think>, and call with <tool_call> or <search>."
    prompt = chat.encode_first_turn(f"{instruction}{END}", (), (Message("user", f"{instruction}{END}"),), "")
    assert chat.decode(prompt.tolist()).count(f"{instruction}< |im_end|>") == 2


def test_end_tokens_are_merged_from_tokenizer_config_and_generation_config(tmp_path):
    model_directory = tiny.save_tokenizer(tmp_path)
    assert ChatTokenizer(model_directory).end_tokens == (END_TOKEN_ID,)
    (Path(model_directory) / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": 5}))
    (Path(model_directory) / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 7]}))
    assert ChatTokenizer(model_directory).end_tokens == (END_TOKEN_ID, 5, 7, 9)


def test_noncanonical_tokenization_of_a_reply_is_preserved(chat):
    letter_tokens = [int(chat.encode(letter)[0]) for letter in " mayor"]
    assert letter_tokens != chat.encode(" mayor").tolist()
    reply_tokens = [*letter_tokens, END_TOKEN_ID]
    (episode,) = run_workflow(ask_three_times, {"a": ScriptedEngine(chat, reply_tokens)}).episodes
    first_turn, second_turn, _ = episode.turns
    assert second_turn.prompt[len(first_turn.prompt) :][:6].tolist() == letter_tokens
    sample = build_sample(episode)
    assert sample.tokens[sample.targets].tolist() == reply_tokens * 3


def test_unsampled_end_token_is_added_to_the_next_prompt_and_not_to_the_reply(chat):
    engine = ScriptedEngine(chat, "a b c d e f", "b<|endoftext|>", f"c{END}")
    (episode,) = run_workflow(ask_three_times, {"a": engine}, roles={"a": {"max_tokens": 3}}).episodes
    assert [turn.stop for turn in episode.turns] == ["length", "end", "end"]
    assert len(episode.turns[0].tokens) == 3
    assert END_TOKEN_ID not in episode.turns[0].tokens
    assert f"{episode.turns[0].text}{END}\n" in engine.prompts[1]
    assert f"b<|endoftext|>{END}\n" in engine.prompts[2]


def test_out_of_vocabulary_id_decodes_to_nothing_and_stays_in_the_context(chat):
    padding_token_id = tiny.VOCAB_SIZE - 1
    engine = ScriptedEngine(chat, [padding_token_id, *chat.encode(f"x{END}")])
    (episode,) = run_workflow(ask_three_times, {"a": engine}).episodes
    assert episode.answer == "x"
    assert (episode.turns[-1].prompt == padding_token_id).sum() == 2


def test_prefill_is_in_the_prompt_and_stop_string_is_removed_only_from_the_text(chat):
    async def workflow(task, team):
        return (await team.agent("a").ask("q", prefill="Answer:", stop=["</a>"])).text

    (episode,) = run_workflow(workflow, {"a": ScriptedEngine(chat, " 4</a> and more")}).episodes
    assert episode.answer == " 4"
    assert chat.decode(episode.turns[0].prompt.tolist()).endswith("assistant\nAnswer:")
    assert chat.decode(episode.turns[0].tokens.tolist()) == " 4</a>"


def test_model_without_chat_template_receives_plain_text(tmp_path):
    async def workflow(task, team):
        agent = team.agent("a", "Rules")
        await agent.ask("one", prefill="A:", stop=["\n"])
        return (await agent.ask("two", prefill="A:", stop=["\n"])).text

    engine = ScriptedEngine(ChatTokenizer(tiny.save_tokenizer(tmp_path, template=None)), " x\nmore")
    run_workflow(workflow, {"a": engine})
    assert engine.prompts[-1] == "Rules\n\none\nA: x\ntwo\nA:"


def test_system_prompt_joins_first_message_if_template_has_no_system_role(tmp_path):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + tiny.CHAT_TEMPLATE
    engine = ScriptedEngine(ChatTokenizer(tiny.save_tokenizer(tmp_path, template)), END)
    run_workflow(ask_three_times, {"a": engine})
    assert engine.prompts[0].startswith("<|im_start|>user\nBe brief.\n\none")


def test_sampling_seeds_are_reproducible_and_differ_by_group_episode_agent_and_turn(chat):
    async def workflow(task, team):
        return (await asyncio.gather(ask_three_times(task, team), ask_three_times(task, team)))[0]

    def collect_seeds(run_seed, group_id):
        engine = ScriptedEngine(chat, END)
        run_workflow(workflow, {"a": engine}, request=RolloutRequest(group_id, marl.Task("", "q"), 4, run_seed))
        return [request.seed for request in engine.requests]

    distinct_seeds = {*collect_seeds(0, 0), *collect_seeds(0, 1), *collect_seeds(1, 0)}
    assert len(distinct_seeds) == 3 * 4 * 2 * 3  # Groups, episodes, agents and turns.
    assert collect_seeds(0, 0) == collect_seeds(0, 0)


def test_team_records_turn_dependencies_and_does_not_receive_gold_answers(chat):
    async def debate(task, team):
        assert task.answers == ()
        drafts = await asyncio.gather(
            *(team.agent("solver").ask(task.question, temperature=temperature) for temperature in (0.5, 1.5))
        )
        return (await team.agent("judge").ask(" or ".join(draft.text for draft in drafts), after=drafts)).text

    engines = {"solver": ScriptedEngine(chat, f"x{END}"), "judge": ScriptedEngine(chat, f"Tam Dor{END}")}
    (episode,) = run_workflow(debate, engines).episodes
    assert [(turn.role, turn.temperature, turn.after) for turn in episode.turns] == [
        ("solver", 0.5, ()),
        ("solver", 1.5, ()),
        ("judge", 1.0, (0, 1)),
    ]
    assert episode.scores == {"reward": 1, "em": 1, "f1": 1}


def test_question_that_exceeds_the_context_fails_the_episode_instead_of_scoring_zero(chat):
    roles = {"a": {"max_context": 9, "max_tokens": 1}}
    (episode,) = run_workflow(ask_three_times, {"a": ScriptedEngine(chat, END)}, roles=roles).episodes
    assert (episode.scores, "does not fit in the context" in episode.error) == ({}, True)


def test_context_overflow_after_the_first_turn_ends_the_episode_as_capped(chat):
    async def ask_until_full(task, team):
        agent = team.agent("a")
        while True:
            await agent.ask("Go on.")

    roles = {"a": {"max_context": 200, "max_tokens": 1}}
    (episode,) = run_workflow(ask_until_full, {"a": ScriptedEngine(chat, END)}, roles=roles).episodes
    assert (episode.counts, episode.reward, episode.error) == ({"capped": 1}, 0, None)


@pytest.mark.parametrize("reward", [float("nan"), float("inf"), None, "1"])
def test_reward_that_is_not_a_finite_number_is_rejected(chat, reward):
    with pytest.raises(marl.UserError, match="finite number"):
        run_workflow(ask_three_times, {"a": ScriptedEngine(chat, END)}, reward=lambda answer, task: reward)


def test_choices_sample_only_the_first_token_in_which_they_differ(chat):
    choices = (" the mayor of Belmar", " the mayor is")

    async def choose_reply(task, team):
        with pytest.raises(marl.UserError, match="takes two strings"):
            await team.agent("a").ask("?", choices=("a", "b", "c"))
        return (await team.agent("a").ask("?", prefill="Answer:", choices=choices)).text

    shared_length = len(chat.encode(" the mayor"))
    allowed_tokens = tuple(chat.encode(choice)[shared_length] for choice in choices)
    engine = ScriptedEngine(chat, [allowed_tokens[1]])
    [episode] = run_workflow(choose_reply, {"a": engine}).episodes
    [request] = engine.requests
    assert (request.allowed_tokens, request.max_tokens) == (allowed_tokens, 1)
    assert engine.prompts[0].endswith("Answer: the mayor")
    assert (episode.answer, episode.turns[0].trainable) == (choices[1], False)
