"""Multi-agent GRPO (arXiv 2402.03300): rewards are standardized within their group, separately for each role."""

from collections.abc import Sequence

from marl.algorithms.group_relative import GroupRelativeAlgorithm, RoleRewards, iter_turn_advantages
from marl.algorithms.normalization import RealArray, standardize
from marl.algorithms.trajectories import build_weighted_samples
from marl.config.training import CreditConfig
from marl.records import Group, Sample, Turn


class Grpo(GroupRelativeAlgorithm):
    """The `Algorithm` of `credit.method=grpo`."""

    @staticmethod
    def estimate_advantages(role_rewards: RoleRewards) -> RealArray:
        """Return A = (r - mean(R)) / std(R), where R is the baseline."""
        return standardize(role_rewards.rewards, role_rewards.baseline)


def compute_turn_advantages(groups: Sequence[Group], config: CreditConfig) -> dict[Turn, RealArray]:
    """Return each trainable turn's GRPO advantage on the team's reward, without a run's full configuration."""
    return dict(
        iter_turn_advantages(groups, config.baseline, lambda episode, role: episode.reward, Grpo.estimate_advantages)
    )


def assign_credit(groups: Sequence[Group], config: CreditConfig, seed: int, keep_all: bool = False) -> list[Sample]:
    """Return the weighted samples of `compute_turn_advantages` as a single minibatch."""
    return build_weighted_samples(groups, compute_turn_advantages(groups, config), config, seed, keep_all, {})
