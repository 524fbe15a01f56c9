"""The base of the algorithms without a critic, which compare the episodes of a group separately for each role."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from marl.algorithms.base import AdvantageEstimates, ModelScorer, group_samples_by_policy
from marl.algorithms.normalization import RealArray
from marl.algorithms.role_rewards import compute_role_reward
from marl.algorithms.trajectories import build_weighted_samples, collect_trajectories
from marl.config import Config
from marl.plugins.algorithms import AlgorithmRequirements
from marl.plugins.losses import LOSSES
from marl.records import Episode, Group, Sample, Turn


@dataclass(frozen=True, eq=False)
class RoleRewards:
    """One role's rewards in one group. Each array has one element for each scored episode."""

    group: Group
    role: str
    rewards: RealArray
    """The team's reward plus the role's own."""
    baseline_counts: NDArray[np.integer]
    """How often each episode counts in the baseline: 1, or with `credit.baseline=samples` once for each trajectory."""

    @property
    def baseline(self) -> RealArray:
        """The rewards that an episode is compared with."""
        return np.repeat(self.rewards, self.baseline_counts)


class GroupRelativeAlgorithm(ABC):
    """An `Algorithm` that gives all of a role's tokens in an episode one advantage. A subclass defines it."""

    requirements = AlgorithmRequirements(needs_group_variance=True)

    def __init__(self, config: Config) -> None:
        self._config = config

    @abstractmethod
    def estimate_advantages(self, role_rewards: RoleRewards) -> RealArray:
        """Return the role's advantage in each scored episode of the group."""

    async def compute_advantages(self, groups: Sequence[Group], models: ModelScorer) -> AdvantageEstimates:
        """Return each trainable turn's advantage, as an array of one element. No model is evaluated."""
        config = self._config

        def get_reward(episode: Episode, role: str) -> float:
            return episode.reward + compute_role_reward(episode, role, config)

        return AdvantageEstimates(
            dict(iter_turn_advantages(groups, config.credit.baseline, get_reward, self.estimate_advantages))
        )

    def build_samples(self, groups: Sequence[Group], estimates: AdvantageEstimates) -> dict[str, list[Sample]]:
        """Return one sample for each trajectory that balancing selects, by policy name."""
        config = self._config
        # The KL, entropy and teacher terms have a gradient even where the advantage is 0, and so may a user's loss.
        keep_all = config.train.kl > 0 or config.train.entropy > 0 or config.train.loss not in LOSSES
        keep_all = keep_all or bool(config.role_teachers)
        max_tokens = {name: role.max_tokens for name, role in config.roles.items()}
        samples = build_weighted_samples(groups, estimates.advantages, config.credit, config.seed, keep_all, max_tokens)
        return group_samples_by_policy(samples, config)


def iter_turn_advantages(
    groups: Sequence[Group],
    baseline: str | None,
    get_reward: Callable[[Episode, str], float],
    estimate_advantages: Callable[[RoleRewards], RealArray],
) -> Iterator[tuple[Turn, RealArray]]:
    """Yield each trainable turn with its advantage. `baseline` is the value of `credit.baseline`."""
    for group in groups:
        episodes = group.scored_episodes
        for role, trajectories in collect_trajectories(episodes).items():
            rewards = np.array([get_reward(episode, role) for episode in episodes], dtype=np.float64)
            if baseline == "samples":
                episode_indices = [trajectory.episode_index for trajectory in trajectories]
                baseline_counts = np.bincount(episode_indices, minlength=len(episodes))
            else:
                baseline_counts = np.ones(len(episodes), dtype=np.int64)
            advantages = estimate_advantages(RoleRewards(group, role, rewards, baseline_counts))
            for trajectory in trajectories:
                for turn in trajectory.turns:
                    yield turn, advantages[[trajectory.episode_index]]
