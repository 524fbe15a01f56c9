"""REINFORCE leave-one-out (arXiv 2402.14740): an episode's baseline is the mean reward of the other episodes."""

import numpy as np

from marl.algorithms.group_relative import GroupRelativeAlgorithm, RoleRewards
from marl.algorithms.normalization import RealArray, center


class Rloo(GroupRelativeAlgorithm):
    """The `Algorithm` of `credit.method=rloo`."""

    def estimate_advantages(self, role_rewards: RoleRewards) -> RealArray:
        """Return A = M / (M - n) (r - mean(R)), where the baseline R has M rewards, and n of them are the episode's.

        All n are left out, because the samples of one episode are not independent. Usually n is 1 and M the group size.
        """
        total_count = role_rewards.baseline_counts.sum()
        other_counts = np.maximum(1, total_count - role_rewards.baseline_counts)
        return total_count / other_counts * center(role_rewards.rewards, role_rewards.baseline)
