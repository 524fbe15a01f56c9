"""Standardization of rewards and advantages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

RealArray = NDArray[np.floating]
"""An array of any floating-point precision. Advantages are computed in float64, and samples store float32."""


def has_variance(rewards: Sequence[float] | RealArray) -> bool:
    """Return whether `rewards` differ by more than rounding error, which standardization would scale up to 1."""
    return len(rewards) > 1 and bool(np.ptp(rewards) > 1e-9 * np.abs(rewards).max())


def center(rewards: RealArray, baseline: RealArray) -> RealArray:
    """Return rewards - mean(baseline), or zeros if `baseline` has no variance."""
    if not np.isfinite(baseline).all():
        raise ValueError(f"Rewards must be finite, but the baseline contains {baseline.tolist()}.")
    return rewards - baseline.mean() if has_variance(baseline) else np.zeros_like(rewards)


def standardize(rewards: RealArray, baseline: RealArray) -> RealArray:
    """Return (rewards - mean(baseline)) / std(baseline), or zeros if `baseline` has no variance.

    The standard deviation is that of the population.
    """
    centered_rewards = center(rewards, baseline)
    return centered_rewards / baseline.std() if centered_rewards.any() else centered_rewards
