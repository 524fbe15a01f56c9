"""Balanced sampling (`credit.balance`): weights that bring a role's M samples in a group to a target count G."""

import numpy as np

from marl.algorithms.normalization import RealArray


def compute_inclusion_probabilities(priorities: RealArray, target_count: int) -> RealArray:
    """Return probabilities proportional to `priorities` whose sum is at most `target_count`.

    Each probability is capped at 1, and the excess is redistributed over the others.
    """
    is_capped = np.zeros(len(priorities), dtype=bool)
    while True:
        uncapped_total = priorities[~is_capped].sum()
        if not uncapped_total > 0:
            return is_capped.astype(np.float64)
        probabilities = np.where(is_capped, 1.0, priorities * (target_count - is_capped.sum()) / uncapped_total)
        if not (probabilities > 1).any():
            return probabilities
        is_capped |= probabilities > 1


def compute_importance_balance_weights(priorities: RealArray, target_count: int, rng: np.random.Generator) -> RealArray:
    """Return a weight for each of the M samples, whose expectation is G / M unless the sample's priority is 0.

    G is `target_count`. If M <= G, all samples are selected. Otherwise systematic sampling selects G of them with
    inclusion probabilities p, and each gets the weight G / (M p). The others get 0.
    """
    sample_count = len(priorities)
    if sample_count <= target_count:
        return np.full(sample_count, target_count / sample_count)
    probabilities = compute_inclusion_probabilities(priorities, target_count)
    boundaries = np.concatenate([[0], np.cumsum(probabilities)]) + rng.random()
    is_selected = np.diff(np.floor(boundaries)) > 0
    return np.divide(target_count / sample_count, probabilities, out=np.zeros(sample_count), where=is_selected)


def compute_uniform_balance_weights(sample_count: int, target_count: int, rng: np.random.Generator) -> RealArray:
    """Return how often each sample is used after uniform downsampling or upsampling to `target_count`."""
    if sample_count >= target_count:
        selected = rng.choice(sample_count, target_count, replace=False)
        return np.bincount(selected, minlength=sample_count).astype(np.float64)
    repeated = rng.choice(sample_count, target_count - sample_count)
    return 1.0 + np.bincount(repeated, minlength=sample_count)
