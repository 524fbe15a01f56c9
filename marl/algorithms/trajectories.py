"""Merges each agent's turns into one sample, and weights the samples by `credit.balance` and `credit.average`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marl.algorithms.balancing import compute_importance_balance_weights, compute_uniform_balance_weights
from marl.algorithms.normalization import RealArray
from marl.config.training import CreditConfig
from marl.records import Episode, Group, Sample, Turn
from marl.seeding import derive_seed


@dataclass(frozen=True)
class Trajectory:
    """The trainable turns of one agent in one episode, and of its forks. It counts once however often it forks."""

    episode_index: int
    turns: list[Turn]

    @property
    def target_count(self) -> int:
        return sum(len(turn.tokens) for turn in self.turns)

    def split_by_agent(self) -> list[list[Turn]]:
        """Return the turns of each conversation."""
        turns_by_agent = defaultdict(list)
        for turn in self.turns:
            turns_by_agent[turn.agent].append(turn)
        return [turns for _, turns in sorted(turns_by_agent.items())]


def build_weighted_samples(
    groups: Sequence[Group],
    turn_advantages: Mapping[Turn, RealArray],
    config: CreditConfig,
    seed: int,
    keep_all: bool,
    max_tokens: Mapping[str, int],
) -> list[Sample]:
    """Return the samples of one minibatch, weighted so that the loss is the sum over roles of each role's mean loss.

    A sample with advantage 0 is omitted unless `keep_all` is set, but it stays in the mean's denominator. With
    `credit.average=pooled` all roles share one mean, so the role with the most tokens has the most weight.
    `max_tokens` has each role's completion limit, by which `credit.average=constant` divides.
    """
    candidates: list[tuple[str, Trajectory, float, float]] = []
    denominators: dict[str, float] = defaultdict(float)
    for group in sorted(groups, key=lambda group: group.group_id):
        for role, trajectories in collect_trajectories(group.scored_episodes).items():
            advantages = np.concatenate([turn_advantages[trajectory.turns[0]] for trajectory in trajectories])
            rng = np.random.default_rng(derive_seed(seed, group.group_id, role))
            balanced_count = len(trajectories) if config.balance == "none" else len(group.scored_episodes)
            if config.balance == "uniform":
                weights = compute_uniform_balance_weights(len(trajectories), balanced_count, rng)
            else:
                priorities = np.ones_like(advantages) if keep_all else np.abs(advantages)
                weights = compute_importance_balance_weights(priorities, balanced_count, rng)
            lengths = np.array([trajectory.target_count for trajectory in trajectories])
            if config.average == "sequence":
                weights = weights / lengths
                denominators[role] += balanced_count
            elif config.average == "constant":
                denominators[role] += balanced_count * max_tokens[role]
            else:
                # This is the expected token count. The count of the selected samples would bias the gradient.
                denominators[role] += balanced_count * lengths.mean()
            for trajectory, advantage, weight in zip(trajectories, advantages, weights, strict=True):
                candidates.append((role, trajectory, advantage, weight))
    if config.average == "pooled":
        denominators = dict.fromkeys(denominators, sum(denominators.values()))
    return [
        _build_sample(role, turns, advantage, weight / denominators[role])
        for role, trajectory, advantage, weight in candidates
        if weight and (advantage or keep_all)
        for turns in trajectory.split_by_agent()
    ]


def collect_trajectories(episodes: Sequence[Episode]) -> dict[str, list[Trajectory]]:
    """Return each role's trajectories, ordered by episode and then by agent index."""
    trajectories_by_role = defaultdict(list)
    for episode_index, episode in enumerate(episodes):
        turns_by_agent = defaultdict(list)
        for turn in episode.turns:
            if turn.trainable:
                turns_by_agent[turn.agent if turn.fork_of is None else turn.fork_of].append(turn)
        for _, turns in sorted(turns_by_agent.items()):
            trajectories_by_role[turns[0].role].append(Trajectory(episode_index, turns))
    return trajectories_by_role


def _build_sample(role: str, turns: list[Turn], advantage: float, weight: float) -> Sample:
    """Merge one agent's `turns` into a sample. The last turn's prompt contains all earlier turns."""
    targets = np.concatenate([turn.prompt_length + np.arange(len(turn.tokens), dtype=np.int32) for turn in turns])
    return Sample(
        role=role,
        tokens=np.concatenate([turns[-1].prompt, turns[-1].tokens]),
        targets=targets,
        logprobs=np.concatenate([turn.logprobs for turn in turns]),
        temperatures=np.concatenate([np.full(len(turn.tokens), turn.temperature, np.float32) for turn in turns]),
        advantages=np.full(len(targets), advantage, np.float32),
        weights=np.full(len(targets), weight, np.float32),
        routed_experts=turns[-1].routed_experts,
    )
