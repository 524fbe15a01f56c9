"""Generalized advantage estimation (GAE) along a chain of an episode's turns."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marl.algorithms.normalization import RealArray, standardize
from marl.config.training import PpoConfig
from marl.records import Episode, FloatArray, Turn


@dataclass(frozen=True, eq=False)
class TurnEstimate:
    """A turn's values and unstandardized advantages: one element for the whole reply, or one for each token."""

    values: RealArray
    advantages: RealArray

    @property
    def returns(self) -> RealArray:
        return self.values + self.advantages


def sort_turns_topologically(episode: Episode) -> list[Turn]:
    """Return the trainable turns, each after the turns that it depends on. Ties are broken by agent index.

    `episode.turns` is in completion order, which is nondeterministic for agents that run concurrently.
    """
    dependency_counts = [len(turn.after) for turn in episode.turns]
    successors: list[list[Turn]] = [[] for _ in episode.turns]
    for turn in episode.turns:
        for dependency_index in turn.after:
            successors[dependency_index].append(turn)
    ready_heap = sorted((turn.agent, turn.index) for turn in episode.turns if not turn.after)
    sorted_turns = []
    while ready_heap:
        _, turn_index = heapq.heappop(ready_heap)
        turn = episode.turns[turn_index]
        sorted_turns.append(turn)
        for successor in successors[turn.index]:
            dependency_counts[successor.index] -= 1
            if not dependency_counts[successor.index]:
                heapq.heappush(ready_heap, (successor.agent, successor.index))
    return [turn for turn in sorted_turns if turn.trainable]


def compute_turn_rewards(
    turns: Sequence[Turn], team_reward: float, role_rewards: Mapping[str, float], decay: float | None
) -> RealArray:
    """Return the reward of each of the N `turns`.

    Turn i gets team_reward * decay^(N - 1 - i). Without `decay`, only the last turn gets the team reward. A role in
    `role_rewards` also gets that reward on its last turn.
    """
    rewards = team_reward * (decay or 0.0) ** np.arange(len(turns) - 1, -1, -1)
    last_turn_indices = {turn.role: index for index, turn in enumerate(turns)}
    for role, index in last_turn_indices.items():
        rewards[index] += role_rewards.get(role, 0)
    return rewards


def compute_gae(rewards: RealArray, values: RealArray, gammas: RealArray, lambdas: RealArray) -> RealArray:
    """Return the advantage A of each timestep. All arrays have shape [timesteps].

        delta = r + gamma V_next - V
        A     = delta + gamma lambda A_next

    `gammas[t]` and `lambdas[t]` apply from timestep t to t + 1. After the last timestep, V and A are 0.
    """
    deltas = rewards + gammas * np.append(values[1:], 0) - values
    reversed_advantages = []
    advantage = 0.0
    for delta, discount in zip(deltas[::-1].tolist(), (gammas * lambdas)[::-1].tolist(), strict=True):
        advantage = delta + discount * advantage
        reversed_advantages.append(advantage)
    return np.array(reversed_advantages[::-1])


def estimate_chain(
    turn_rewards: RealArray, turn_values: Sequence[FloatArray], kl_penalties: Sequence[FloatArray], config: PpoConfig
) -> list[TurnEstimate]:
    """Return the GAE estimate of each turn of one chain.

    `turn_values` has an array for each turn, with one value for each timestep. A turn's reward is given at its last
    timestep. `kl_penalties` has a per-token array for each turn, or is empty.
    """
    turn_ends = np.cumsum([len(values) for values in turn_values])
    timestep_count = turn_ends[-1]
    last_timesteps = turn_ends - 1
    rewards = np.zeros(timestep_count)
    rewards[last_timesteps] = turn_rewards
    if kl_penalties and config.level == "token":
        rewards -= np.concatenate(kl_penalties)
    elif kl_penalties:
        rewards -= [penalties.sum() for penalties in kl_penalties]
    gammas = np.full(timestep_count, config.token_gamma, float)
    gammas[last_timesteps] = config.gamma
    lambdas = np.full(timestep_count, config.token_lam, float)
    lambdas[last_timesteps] = config.lam
    values = np.concatenate(turn_values).astype(np.float64)
    advantages = compute_gae(rewards, values, gammas, lambdas)
    return list(map(TurnEstimate, np.split(values, turn_ends[:-1]), np.split(advantages, turn_ends[:-1])))


def standardize_advantages(estimates: Mapping[Turn, TurnEstimate]) -> dict[Turn, RealArray]:
    """Return each turn's advantages, standardized over all timesteps of the batch."""
    advantages = np.concatenate([estimate.advantages for estimate in estimates.values()])
    turn_ends = np.cumsum([len(estimate.advantages) for estimate in estimates.values()])
    return dict(zip(estimates, np.split(standardize(advantages, advantages), turn_ends[:-1]), strict=True))


def compute_explained_variance(estimates: Sequence[TurnEstimate]) -> float | None:
    """Return 1 - var(return - value) / var(return), or None if the returns have no variance."""
    returns = np.concatenate([estimate.returns for estimate in estimates])
    errors = np.concatenate([estimate.advantages for estimate in estimates])
    return float(1 - errors.var() / returns.var()) if returns.var() > 1e-12 else None
