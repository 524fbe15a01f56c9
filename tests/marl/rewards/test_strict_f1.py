"""The default reward, and the advantages that it produces."""

import asyncio

import pytest

from marl.algorithms.grpo import compute_turn_advantages
from marl.config import load_config
from marl.records import Task
from marl.rewards import compute_strict_f1, f1
from marl.rollout.factory import create_offline_scorer
from tests.scripted import make_group

TASK = Task("0", "Which river flows through the old town of Belmar?", ("the Tamdor river",))
WRONG_ANSWERS = ["Keslin", "1204", "river", "The river that flows through the old town of Belmar"]


@pytest.mark.parametrize(
    ("answer", "plain_f1", "expected"),
    [
        ("Tamdor River.", 1, 1),
        ("Tamdor", 2 / 3, 2 / 3),
        ("Tamdor, Belmar", 1 / 2, 1 / 2),
        ("Tamdor, Keslin, Olpel", 2 / 5, 0),
        ("The Tamdor river flows through the old town of Belmar", 2 / 5, 0),
        ("the river", 2 / 3, 0),
        ("Keslin river", 1 / 2, 0),
        ("", 0, 0),
    ],
)
def test_partial_credit_requires_half_f1_and_a_token_absent_from_the_question(answer, plain_f1, expected):
    assert f1(answer, TASK) == pytest.approx(plain_f1)
    assert compute_strict_f1(answer, TASK) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("question", "gold_answers", "answer", "expected"),
    [
        ("Who is older, Anna Reed or Tom Hale?", ("Anna Reed",), "Anna Reed", 1),
        ("Who is older, Anna Reed or Tom Hale?", ("Anna Reed",), "Reed", 2 / 3),
        ("Who is older, Anna Reed or Tom Hale?", ("Anna Reed",), "Anna Reed or Tom Hale is older", 0),
        ("Which bay town?", ("Bay Town Hill", "Olpel"), "bay town Olpel", 1 / 2),
        ("哪条河流经北京？", ("永定河",), "永定", 4 / 5),
        ("哪条河流经北京？", ("永定河",), "河", 0),
        ("Which band?", ("The The",), "The The", 1),
        ("Is it a town?", ("yes",), "yes it is", 0),
        ("Who?", (), "unanswerable", 1),
        ("Who?", (), "answer", 0),
    ],
)
def test_strict_f1_handles_each_kind_of_gold_answer(question, gold_answers, answer, expected):
    assert compute_strict_f1(answer, Task("0", question, gold_answers)) == pytest.approx(expected)


def compute_advantages(config, answers):
    """Return the advantage of each answer to `TASK`, in one group, under the reward and credit of `config`."""
    scorer = create_offline_scorer(config)
    group = make_group([asyncio.run(scorer(answer, TASK))["reward"] for answer in answers])
    advantages = compute_turn_advantages([group], config.credit)
    return [advantages[episode.turns[0]] for episode in group.episodes]


@pytest.mark.parametrize("source", ["quickstart", "mars-qwen3-1.7b", {"model": "unused"}])
def test_default_reward_gives_no_advantage_for_repeating_the_question(source):
    config = load_config(source)
    assert compute_advantages(config, WRONG_ANSWERS) == [0, 0, 0, 0]
    assert compute_advantages(config, [*WRONG_ANSWERS, "Tamdor"]) == pytest.approx([-0.5] * 4 + [2])


def test_plain_f1_remains_available_and_is_always_reported():
    assert compute_advantages(load_config("quickstart", ["reward=f1"]), ["Keslin", WRONG_ANSWERS[-1]]) == [-1, 1]
    scores = asyncio.run(create_offline_scorer(load_config("quickstart"))("river", TASK))
    assert scores == pytest.approx({"reward": 0, "em": 0, "f1": 2 / 3})
