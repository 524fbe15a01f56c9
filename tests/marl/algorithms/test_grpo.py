"""GRPO's advantages, balancing and loss weights."""

import random

import numpy as np
import pytest

from marl.algorithms.balancing import (
    compute_importance_balance_weights,
    compute_inclusion_probabilities,
    compute_uniform_balance_weights,
)
from marl.algorithms.grpo import assign_credit
from marl.algorithms.normalization import standardize
from marl.config.training import CreditConfig
from marl.records import Episode, Group, Task
from tests.scripted import make_group, make_turn

MARS_CREDIT = CreditConfig(baseline="samples")
UNBALANCED_CREDIT = CreditConfig(baseline="samples", balance="none")


def get_advantages(samples, role):
    return [float(sample.advantages[0]) for sample in samples if sample.role == role]


def sum_weights(samples, role):
    return sum(sample.weights.sum() for sample in samples if sample.role == role)


def test_mars_advantages_match_hand_computed_values():
    samples = assign_credit([make_group([1, 0, 0, 1], [3, 1, 0, 2])], UNBALANCED_CREDIT, 0)
    assert get_advantages(samples, "system2") == [1, -1, -1, 1]
    assert get_advantages(samples, "system1") == pytest.approx([0.4472] * 3 + [-2.2361] + [0.4472] * 2, abs=1e-4)


@pytest.mark.parametrize("balance", ["weighted", "uniform"])
def test_advantages_are_computed_before_balancing(balance):
    config = CreditConfig(baseline="samples", balance=balance)
    advantages = get_advantages(assign_credit([make_group([1, 0, 0, 1], [3, 1, 0, 2])], config, 0), "system1")
    assert len(advantages) == 4
    assert {round(advantage, 4) for advantage in advantages} <= {0.4472, -2.2361}


def test_episodes_baseline_counts_each_episode_once():
    config = CreditConfig(baseline="episodes", balance="none")
    samples = assign_credit([make_group([1, 0, 0, 1], [3, 1, 0, 2])], config, 0)
    assert get_advantages(samples, "system1") == [1, 1, 1, -1, 1, 1]


@pytest.mark.parametrize("rewards", [[0.1] * 7, [1 / 3] * 3, [1e9 + 0.1] * 5, [0.0, 0.0], [0.1 + 0.2, 0.3], [0.7]])
def test_equal_rewards_and_single_episode_groups_have_zero_advantage(rewards):
    groups = [make_group(rewards, [2] * len(rewards))]
    samples = assign_credit(groups, MARS_CREDIT, 0, keep_all=True)
    assert set(np.concatenate([sample.advantages for sample in samples])) == {0}
    assert assign_credit(groups, MARS_CREDIT, 0) == []


def test_nan_reward_is_rejected():
    with pytest.raises(ValueError, match="finite"):
        standardize(np.array([1.0]), np.array([1.0, np.nan]))


def test_failed_episode_is_excluded_from_loss_and_baseline():
    samples = assign_credit([make_group([1, None, 0])], MARS_CREDIT, 0)
    assert get_advantages(samples, "system2") == [1, -1]
    assert sum_weights(samples, "system2") == pytest.approx(1)


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_each_role_is_averaged_separately(average):
    groups = [make_group([1, 0, 0, 1], [1, 2, 0, 0]), make_group([0, 1], [1, 1], group_id=1)]
    samples = assign_credit(groups, CreditConfig(baseline="samples", average=average), 0)
    assert sum_weights(samples, "system1") == pytest.approx(1)
    assert sum_weights(samples, "system2") == pytest.approx(1)
    system2_weights = [sample.weights for sample in samples if sample.role == "system2"]
    if average == "sequence":
        assert [weights.sum() for weights in system2_weights] == pytest.approx([1 / 6] * 6)
    else:
        assert [weights[0] for weights in system2_weights] == pytest.approx([1 / 13] * 6)


def test_pooled_average_with_episodes_baseline_weights_all_tokens_equally():
    config = CreditConfig(baseline="episodes", balance="none", average="pooled")
    samples = assign_credit([make_group([1, 0, 0, 1], [3, 1, 0, 2])], config, 0)
    assert get_advantages(samples, "system1") == [1, 1, 1, -1, 1, 1]
    weights = np.concatenate([sample.weights for sample in samples])
    assert weights == pytest.approx(np.full(len(weights), 1 / len(weights)))


def test_omitted_samples_stay_in_the_denominator():
    samples = assign_credit([make_group([1, 0]), make_group([1, 1], group_id=1)], MARS_CREDIT, 0)
    assert sum_weights(samples, "system2") == pytest.approx(0.5)


def test_shuffled_groups_with_the_same_task_id_keep_separate_baselines():
    groups = [make_group([group_id, group_id + 1, group_id], [3, 2, 4], group_id) for group_id in range(6)]

    def summarize_samples(samples):
        return [(sample.tokens.tolist(), sample.advantages[0], sample.weights[0]) for sample in samples]

    samples = assign_credit(groups, MARS_CREDIT, 0)
    shuffled_samples = assign_credit(random.Random(0).sample(groups, 6), MARS_CREDIT, 0)
    assert summarize_samples(shuffled_samples) == summarize_samples(samples)
    assert get_advantages(samples, "system2") == pytest.approx([-(0.5**0.5), 2**0.5, -(0.5**0.5)] * 6)


def test_multi_turn_trajectory_is_one_sample_whose_greedy_turns_are_not_targets():
    def make_episode(reward):
        turns = (
            make_turn("a", 0, [1, 2], [3], temperature=0.5),
            make_turn("a", 0, [1, 2, 3, 4], [5, 6], temperature=0),
            make_turn("a", 0, [1, 2, 3, 4, 5, 6, 7], [8, 9]),
        )
        return Episode(Task("", ""), turns, scores={"reward": reward})

    sample, _ = assign_credit([Group(0, (make_episode(0.0), make_episode(1.0)))], MARS_CREDIT, 0)
    assert sample.tokens[sample.targets].tolist() == [3, 8, 9]
    assert sample.temperatures.tolist() == [0.5, 1, 1]


def test_inclusion_probabilities_are_capped_and_the_excess_is_redistributed():
    assert compute_inclusion_probabilities(np.array([10.0, 1, 1, 2, 0]), 2).tolist() == [1, 0.25, 0.25, 0.5, 0]
    assert compute_inclusion_probabilities(np.array([3.0, 0, 0, 1]), 3).tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("seed", range(8))
def test_weighted_and_uniform_balancing_are_unbiased(seed):
    rng = np.random.default_rng(seed)
    target_count = int(rng.integers(2, 7))
    priorities = 0.3 + rng.exponential(size=rng.integers(1, 12))
    trial_count = 1500
    weighted = np.array([compute_importance_balance_weights(priorities, target_count, rng) for _ in range(trial_count)])
    uniform = np.array(
        [compute_uniform_balance_weights(len(priorities), target_count, rng) for _ in range(trial_count)]
    )
    assert set(np.count_nonzero(weighted, axis=1)) == {min(target_count, len(priorities))}
    assert set(uniform.sum(1)) == {target_count}
    for weights in (weighted, uniform):
        standard_errors = weights.std(0) / trial_count**0.5
        assert (abs(weights.mean(0) - target_count / len(priorities)) <= 4 * standard_errors + 1e-9).all()


def test_keep_all_selects_samples_with_equal_probability():
    samples = assign_credit([make_group([1, 0, 0.5, 0.5], [3, 3, 3, 3])], MARS_CREDIT, 0, keep_all=True)
    weights = [sample.weights[0] for sample in samples if sample.role == "system1"]
    assert weights == pytest.approx([weights[0]] * 4)
