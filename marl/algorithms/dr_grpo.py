"""Dr. GRPO (arXiv 2503.20783): GRPO without the division by the standard deviation.

Its other change, a loss that is divided by a constant, is `credit.average=constant`, which it selects by default.
"""

from marl.algorithms.group_relative import GroupRelativeAlgorithm, RoleRewards
from marl.algorithms.normalization import RealArray, center


class DrGrpo(GroupRelativeAlgorithm):
    """The `Algorithm` of `credit.method=dr_grpo`."""

    def estimate_advantages(self, role_rewards: RoleRewards) -> RealArray:
        """Return A = r - mean(R), where R is the baseline."""
        return center(role_rewards.rewards, role_rewards.baseline)
