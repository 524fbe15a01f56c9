"""RLOO over samples, the overlong penalty and a user's advantage function, on values computed by hand."""

import asyncio
import time

import pytest

from marl.algorithms.batch_builder import BatchBuilder
from marl.config import load_config
from marl.errors import UserError
from tests.scripted import make_group


def compute_advantages(group, *overrides):
    """Return the advantages of each MARS role's turns."""
    config = load_config({"model": "unused"}, overrides)
    advantages = asyncio.run(BatchBuilder(config, None).build_training_batch([group], step=1)).advantages
    return {role: [value for turn, value in advantages.items() if turn.role == role] for role in config.roles}


def reward_only_system2(group, role):
    return [episode.reward * (role == "system2") for episode in group.episodes]


def return_one_number(group):
    return 1.0


def return_nan(group):
    return [float("nan")] * len(group.episodes)


def test_rloo_leaves_out_all_samples_of_the_episode():
    advantages = compute_advantages(make_group([1, 0, 0, 1], [3, 1, 0, 2]), "credit.method=rloo")
    assert advantages["system1"] == pytest.approx([1 / 3] * 3 + [-1] + [1 / 4] * 2)
    assert advantages["system2"] == pytest.approx([2 / 3, -2 / 3, -2 / 3, 2 / 3])
    assert compute_advantages(make_group([1, 0], [2, 0]), "credit.method=rloo")["system1"] == [0, 0]


@pytest.mark.parametrize("method", ["dr_grpo", "rloo"])
def test_equal_rewards_give_exactly_zero(method):
    assert compute_advantages(make_group([0.1, 0.1, 0.1]), f"credit.method={method}")["system2"] == [0, 0, 0]


def test_overlong_penalty_applies_only_to_its_role():
    overrides = ("roles.system2.max_tokens=4", "roles.system2.overlong_buffer=2", "credit.overlong_penalty=2")
    advantages = compute_advantages(make_group([1] * 4, [1] * 4), "credit.method=dr_grpo", *overrides)
    assert advantages == {"system1": [0] * 4, "system2": pytest.approx([0.75, 0.75, -0.25, -1.25])}


def test_custom_function_gets_the_role_and_only_the_scored_episodes():
    group = make_group([0.5, None, 2], [1, 1, 2])
    advantages = compute_advantages(group, f"credit.method={__name__}:reward_only_system2")
    assert advantages == {"system1": [0, 0, 0], "system2": [0.5, 2]}


@pytest.mark.parametrize("name", ["return_one_number", "return_nan"])
def test_invalid_result_of_a_custom_function_is_rejected(name):
    with pytest.raises(UserError, match="one finite number for each episode"):
        compute_advantages(make_group([1, 0]), f"credit.method={__name__}:{name}")


def loop_forever(group):
    while True:
        time.sleep(0.01)


def test_custom_function_that_never_returns_raises_an_error_that_names_it():
    with pytest.raises(UserError, match=r"credit\.method=.*:loop_forever did not return within cluster\.hang=0\.05 s"):
        compute_advantages(make_group([1, 0]), f"credit.method={__name__}:loop_forever", "cluster.hang=0.05")
