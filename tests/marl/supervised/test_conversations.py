"""Rows of messages become the tokens that their role would sample, and bad rows and settings are rejected."""

import functools
import json
import random

import numpy as np
import pytest

from marl.config.refine import RefineConfig
from marl.config.team import ChatConfig
from marl.errors import UserError
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import Passage, Task
from marl.supervised.dataset import build_samples, load_dataset
from marl.supervised.settings import count_steps, load_supervised_config
from marl.workflows.refine.runner import RefinementWrapper
from tests.scripted import END, ScriptedEngine, run_configured_workflow

QUESTION = {"role": "user", "content": "Who is the mayor of Belmar?"}
ANSWER = {"role": "assistant", "content": "Tam Dor"}
CALL = {"function": {"name": "search", "arguments": '{"query": "Belmar"}'}}


@pytest.fixture
def load_rows(model, tmp_path):
    """Return a function from rows and settings to the dataset, its config and its tokenizer."""

    def load_rows(rows, **settings):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = load_supervised_config({"model": model()} | settings, [f"data.train={path}"])
        chat = load_chat(model(), config.chat.plain)
        return load_dataset(config, dict.fromkeys(config.roles, chat), None), config, chat

    return load_rows


@functools.cache
def load_chat(model_directory, plain):
    return ChatTokenizer(model_directory, ChatConfig(plain=plain))


def decode_targets(conversation, chat):
    return chat.decode(conversation.tokens[conversation.targets].tolist())


def search(query: str):
    """Search for passages."""
    return [Passage("1", "Belmar", "The mayor of Belmar is Tam Dor.")]


def test_only_assistant_tokens_are_trained_and_earlier_reasoning_stays_in_the_context(load_rows):
    messages = [
        QUESTION,
        {"role": "assistant", "content": "<think>hm</think>", "tool_calls": [CALL]},
        {"role": "tool", "content": f"a result{END}"},
        {"role": "assistant", "content": "Ann", "weight": 0},
        {"role": "user", "content": "No."},
        ANSWER,
    ]
    dataset, _, chat = load_rows([{"messages": messages}], roles={"system2": {"system": "Be brief."}})
    [[conversation]] = dataset.groups
    call = '<tool_call>{"name": "search", "arguments": {"query": "Belmar"}}</tool_call>'
    assert decode_targets(conversation, chat) == f"<think>\nhm\n</think>{call}{END}Tam Dor{END}"
    text = chat.decode(conversation.tokens.tolist())
    assert text.startswith("<|im_start|>system\nBe brief.") and text.count(END) == 1 + len(messages)


def test_prompt_of_a_completion_is_not_trained(load_rows):
    dataset, _, chat = load_rows([{"prompt": [QUESTION, ANSWER, QUESTION], "completion": f"Yes{END}"}])
    assert decode_targets(dataset.groups[0][0], chat) == f"Yes< {END[1:]}{END}"


@pytest.mark.parametrize(
    ("settings", "replies"),
    [
        (
            {},
            ['<tool_call>{"name": "search", "arguments": {"query": "Belmar"}}</tool_call>', "<answer>Tam Dor</answer>"],
        ),
        (
            {"chat": {"plain": True}, "options": {"prefill": ["Search:", "Answer:"]}},
            [" Belmar\n", " Who?\n", " Tam Dor\n"],
        ),
    ],
    ids=["native tool calls", "plain text with prefills"],
)
def test_refined_conversations_reproduce_the_sampled_tokens(model, load_rows, settings, replies):
    settings = settings | {"workflow": "mars", "roles": {"system1": {"system": "Take notes."}}}
    chat = load_chat(model(), "chat" in settings)
    engines = {
        "system1": ScriptedEngine(
            chat, f"It is Tam Dor.{chat.decode(chat.end_tokens[:1]) if chat.is_plain_text else END}"
        ),
        "system2": ScriptedEngine(chat, *(reply + END for reply in replies)),
    }
    wrapper = RefinementWrapper(RefineConfig(method="marine", calls=len(replies) + 1), True, note_conversations=True)
    task = Task("0", QUESTION["content"], ("Tam Dor",))
    [episode] = run_configured_workflow(settings, task, engines, model(), {"search": search}, wrapper=wrapper)
    assert episode.reward == 1
    dataset, _, _ = load_rows(episode.notes[-1]["conversations"], **settings)

    conversations = {conversation.role: conversation for [conversation] in dataset.groups}
    assert conversations.keys() == engines.keys()
    for role, conversation in conversations.items():
        turns = [turn for turn in episode.turns if turn.role == role]
        assert conversation.tokens.tolist() == [*turns[-1].prompt, *turns[-1].tokens]
        assert conversation.tokens[conversation.targets].tolist() == [token for turn in turns for token in turn.tokens]


def test_group_column_overrides_the_grouping_by_prompt(load_rows):
    rows = [{"prompt": f"Who is {index}?", "completion": "Tam", "group": index % 2} for index in range(4)]
    dataset, _, _ = load_rows(rows)
    assert [[conversation.group for conversation in group] for group in dataset.groups] == [["0", "0"], ["1", "1"]]


def test_groups_share_a_prompt_and_each_policys_weights_add_up_to_one(load_rows):
    rng = random.Random(0)
    rows = [
        {
            "role": rng.choice(["system1", "system2"]),
            "prompt": f"question {rng.randrange(4)}",
            "completion": "a" * index,
        }
        for index in range(60)
    ]
    dataset, config, _ = load_rows(rows, policies={"system1": {"lora": 2}}, train={"episodes": 5})
    assert sum(map(len, dataset.groups)) == len(rows) and max(map(len, dataset.groups)) == 5
    for group in dataset.groups:
        assert len({(item.role, item.tokens[: item.targets[0]].tobytes()) for item in group}) == 1
    samples = build_samples([conversation for group in dataset.groups for conversation in group], config)
    weight_sums = {name: np.concatenate([sample.weights for sample in samples[name]]).sum() for name in samples}
    assert weight_sums == pytest.approx({"system1": 1, "default": 1})

    frozen_dataset, _, _ = load_rows(rows, policies={"system1": {"frozen": True}})
    assert frozen_dataset.skipped_count == sum(row["role"] == "system1" for row in rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Who?"}, "needs `messages`.* has question"),
        ({"messages": "Who?"}, "must be a list of objects"),
        ({"messages": [QUESTION]}, "no assistant message"),
        ({"messages": [ANSWER]}, "starts with an assistant message"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [QUESTION, ANSWER | {"prefill": "Answer:"}]}, "must start with its `prefill`"),
        ({"messages": [QUESTION, ANSWER | {"tool_calls": [{"name": "a", "arguments": "{"}]}]}, "a JSON object"),
        ({"messages": [QUESTION | {"content": [{"type": "image"}]}, ANSWER]}, "only text"),
        ({"messages": [QUESTION, ANSWER], "role": "sytsem1"}, "Did you mean system1"),
        ({"messages": [QUESTION, ANSWER]}, "needs a `role`"),
        ({"prompt": "Who?", "completion": "a " * 5000, "role": "system1"}, "roles.system1.max_context=4096"),
    ],
)
def test_invalid_row_is_rejected_with_its_line(load_rows, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl: line 2: .*{message}"):
        load_rows([{"messages": [QUESTION, ANSWER], "role": "system1"}, row], policies={"system1": {"lora": 2}})


def test_conversations_leave_the_questions_and_the_rl_settings_of_a_recipe_in_place():
    config = load_supervised_config("marft-quickstart", ["data.train=rows.jsonl"])
    assert (config.data.conversations, config.data.train, config.credit.method) == ("rows.jsonl", "stories", "marft")
    assert not config.algorithm_requirements.needs_critic
    assert (config.train.lr, count_steps(config.train, 40, None), count_steps(config.train, 40, 1)) == (1e-3, 20, 3)

    config = load_supervised_config({"model": "unused", "data": {"train": "rows.jsonl"}}, ["train.episodes=1"])
    assert (config.data.conversations, config.data.train) == ("rows.jsonl", None)
    assert (config.train.lr, count_steps(config.train, 64, None)) == (2e-5, 6)


@pytest.mark.parametrize("override", ["train.kl=0.1", "credit.method=rloo", "train.epochs=2", "data.holdout=0.2"])
def test_override_that_only_rl_reads_is_rejected(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        load_supervised_config("quickstart", ["data.train=rows.jsonl", override])
