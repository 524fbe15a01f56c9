"""Packing samples as prefix trees."""

from collections import Counter

import numpy as np
import pytest

from learners.packing import build_pack, build_packs
from marl.records import Sample
from tests.learners.trees import ROLES, make_random_samples


def make_sample(prompt, reply):
    """Return a sample whose targets are the tokens of `reply`."""
    ones = np.ones(len(reply), np.float32)
    targets = np.arange(len(prompt), len(prompt) + len(reply), dtype=np.int32)
    return Sample("a", np.array([*prompt, *reply], np.int32), targets, ones, ones, ones, ones)


def get_attended_tokens(pack, query_index):
    """Return the tokens that a query attends to, and assert that their positions are consecutive from 0."""
    key_indices = [index for index in range(query_index + 1) if query_index < pack.subtree_end[index]]
    assert pack.positions[key_indices].tolist() == list(range(len(key_indices)))
    return tuple(pack.tokens[key_indices])


def test_small_tree_matches_hand_computed_layout():
    pack = build_pack([make_sample([1, 2], [3, 4]), make_sample([1, 2], [5, 6]), make_sample([7], [8])], ROLES)
    assert pack.tokens.tolist() == [1, 2, 3, 5, 7]
    assert pack.positions.tolist() == [0, 1, 2, 2, 0]
    assert pack.subtree_end.tolist() == [4, 4, 3, 4, 5]
    assert pack.hidden_state_indices.tolist() == [1, 1, 2, 3, 4]
    assert pack.predicted_tokens.tolist() == [3, 5, 4, 6, 8]
    assert pack.has_branches
    assert not build_pack([make_sample([1, 2], [3]), make_sample([7], [8])], ROLES).has_branches


@pytest.mark.parametrize("seed", range(60))
def test_every_target_is_trained_once_in_its_original_context(seed):
    rng = np.random.default_rng(seed)
    samples = make_random_samples(seed, rng.integers(1, 30))
    capacity = int(rng.integers(8, 90))
    rank_count = int(rng.integers(1, 5))
    rank_packs = build_packs(samples, ROLES, capacity, rank_count)
    assert len(rank_packs) == rank_count
    assert len({len(packs) for packs in rank_packs}) == 1
    all_packs = [pack for packs in rank_packs for pack in packs]
    assert all(len(pack.tokens) <= capacity or pack.subtree_end.min() == len(pack.tokens) for pack in all_packs)
    actual = Counter(
        (
            get_attended_tokens(pack, pack.hidden_state_indices[index]),
            pack.predicted_tokens[index],
            pack.temperatures[index],
            ROLES[role_index],
            weight,
        )
        for pack in all_packs
        for index, role_index, weight in zip(pack.prediction_indices, pack.role_indices, pack.loss_weights, strict=True)
        if weight
    )
    expected = Counter(
        (tuple(sample.tokens[:target]), sample.tokens[target], temperature, sample.role, weight)
        for sample in samples
        for target, temperature, weight in zip(sample.targets, sample.temperatures, sample.weights, strict=True)
    )
    assert actual == expected


@pytest.mark.parametrize("seed", range(10))
def test_each_distinct_token_is_computed_once(seed):
    samples = make_random_samples(seed, 30)
    ((pack,),) = build_packs(samples, ROLES, 10_000)
    prefixes = {tuple(sample.tokens[: index + 1]) for sample in samples for index in range(sample.targets[-1])}
    assert len(pack.tokens) == len(prefixes)


def test_tree_larger_than_a_pack_repeats_its_shared_prefix_minimally():
    samples = [make_sample(range(100), [200 + index] * 21) for index in range(12)]
    assert [len(pack.tokens) for pack in build_packs(samples, ROLES, 160)[0]] == [160] * 4


def test_packs_are_nearly_full_and_rank_loads_are_balanced():
    rng = np.random.default_rng(0)
    prompts = [[token] * rng.integers(200, 450) for token in range(64)]
    samples = [make_sample(prompt, [100 + index] * rng.integers(10, 40)) for prompt in prompts for index in range(8)]
    (packs,) = build_packs(samples, ROLES, 2048)
    assert np.mean([len(pack.tokens) for pack in packs[:-1]]) > 0.9 * 2048
    rank_loads = [sum(len(pack.tokens) for pack in packs) for packs in build_packs(samples, ROLES, 2048, rank_count=4)]
    assert max(rank_loads) < 1.1 * np.mean(rank_loads)
