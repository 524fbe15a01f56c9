"""The reward of MARINE's operator, and when its verdicts are sampled for training."""

import pytest

from benchmarks.scripted_judge import build_choice_reply, parse_options
from marl.algorithms.group_relative import iter_turn_advantages
from marl.algorithms.grpo import Grpo
from marl.algorithms.role_rewards import compute_role_reward
from marl.config import load_config
from marl.records import Group, Task
from marl.workflows.refine.operator_training import compute_operator_reward
from tests.marl.workflows.operator_workflow import SETTINGS
from tests.scripted import END, ScriptedEngine, run_configured_workflow

TASK = Task("t", "Which?", ("mayor",))


class FirstOptionEngine(ScriptedEngine):
    """Selects the first option of a comparison in text, and is indifferent if its reply is constrained."""

    def __init__(self, chat):
        super().__init__(chat, lambda prompt: f" {parse_options(prompt)[0]}\n")

    async def __call__(self, request):
        return build_choice_reply(request, 0) if request.allowed_tokens else await super().__call__(request)


def run_episodes(chat, model, operator, settings=SETTINGS, **request_fields):
    engines = {"solver": ScriptedEngine(chat, END), "operator": operator}
    settings = settings | {"roles": {"solver": {}, "operator": {}}}
    return run_configured_workflow(settings, TASK, engines, model(), episode_count=6, **request_fields)


def list_operator_turns(episodes):
    return [turn for episode in episodes for turn in episode.turns if turn.role == "operator"]


def test_operator_reward_averages_the_choices_between_answers_of_unequal_reward():
    choices = [("ab", 1), ("ba", 0), ("ba", 0), ("ab", 0), ("ab", None), ("ac", 0)]
    notes = [{"answers": list(answers), "selected": selected} for answers, selected in choices]
    assert compute_operator_reward(notes, {"a": 0, "b": 0.5, "c": 0}) == (3 - 2) / 5
    assert compute_operator_reward(notes[-1:], {"a": 0, "c": 0}) == 0


def test_right_choices_earn_the_operator_a_higher_advantage(chat, model):
    right, wrong = (
        run_episodes(chat, model, ScriptedEngine(chat, f" {reply}\n"))[0] for reply in ("mayor", "no option")
    )
    assert (right.scores["reward/role:operator"], wrong.scores["reward/role:operator"]) == (1, -1)
    config = load_config(SETTINGS | {"model": "unused"})

    def get_reward(episode, role):
        return compute_role_reward(episode, role, config)

    advantages = dict(iter_turn_advantages([Group(0, (right, wrong))], None, get_reward, Grpo.estimate_advantages))
    assert set(advantages) == set(list_operator_turns([right, wrong]))
    assert all((advantage > 0) == (turn in right.turns) for turn, advantage in advantages.items())


@pytest.mark.parametrize(
    ("settings", "request_fields"),
    [
        (SETTINGS, {"allow_checks": False}),
        (SETTINGS, {"is_scored": False}),
        (SETTINGS, {"temperature": 0}),
        (SETTINGS | {"policies": {"operator": {"frozen": True}}}, {}),
    ],
    ids=["evaluation", "serving", "greedy", "frozen"],
)
def test_operator_is_neither_sampled_nor_rewarded_outside_its_training(chat, model, settings, request_fields):
    episodes = run_episodes(chat, model, FirstOptionEngine(chat), settings, **request_fields)
    turns = list_operator_turns(episodes)
    assert turns
    assert not any(turn.trainable or turn.temperature for turn in turns)
    assert not any("reward/role:operator" in episode.scores for episode in episodes)


def test_gold_answer_changes_the_reward_but_no_turn(chat, model):
    def run_on_task(task):
        engines = {"solver": ScriptedEngine(chat, END), "operator": ScriptedEngine(chat, " mayor\n")}
        settings = SETTINGS | {"roles": {"solver": {}, "operator": {}}}
        [episode] = run_configured_workflow(settings, task, engines, model())
        return [turn.prompt.tolist() for turn in episode.turns], episode.answer, episode.scores["reward/role:operator"]

    prompts, answer, reward = run_on_task(TASK)
    assert run_on_task(Task("t", TASK.question, ("river",))) == (prompts, answer, -reward)
