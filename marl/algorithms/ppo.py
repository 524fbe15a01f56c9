"""PPO with a critic: the part that MARFT and IPPO have in common."""

import dataclasses
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence

import numpy as np

from marl.algorithms.base import AdvantageEstimates, CriticTarget, ModelScorer, group_samples_by_policy
from marl.algorithms.gae import (
    TurnEstimate,
    compute_explained_variance,
    compute_turn_rewards,
    estimate_chain,
    sort_turns_topologically,
    standardize_advantages,
)
from marl.algorithms.normalization import RealArray
from marl.algorithms.role_rewards import compute_role_reward
from marl.config import Config
from marl.config.training import PpoConfig
from marl.records import Episode, FloatArray, Group, IntArray, Metrics, Sample, Turn

ScoreSamples = Callable[[str, Sequence[Sample]], Awaitable[list[FloatArray]]]
"""A scoring method of `ModelScorer`."""


class PpoAlgorithm(ABC):
    """The base class of algorithms that compute GAE along chains of turns. A subclass defines the chains."""

    def __init__(self, config: Config) -> None:
        self._config = config

    @abstractmethod
    def split_into_chains(self, turns: list[Turn]) -> list[list[Turn]]:
        """Split an episode's topologically sorted trainable turns into non-empty chains. Each gets the team reward."""

    async def compute_advantages(self, groups: Sequence[Group], models: ModelScorer) -> AdvantageEstimates:
        """Return GAE advantages standardized over the batch, the critics' targets, and the critics' metrics."""
        config = self._config
        episode_turns = _sort_episode_turns(groups)
        turns = [turn for sorted_turns in episode_turns.values() for turn in sorted_turns]
        if not turns:
            return AdvantageEstimates()
        critic_inputs = {turn: self._make_critic_input(turn, models) for turn in turns}
        values = await self._score_turns(critic_inputs, config.get_critic_name, models.compute_values)
        kl_penalties = await self._compute_kl_penalties(turns, models) if config.ppo.kl_reward else {}

        estimates: dict[Turn, TurnEstimate] = {}
        for episode, sorted_turns in episode_turns.items():
            role_rewards = {role: compute_role_reward(episode, role, config) for role in config.trained_roles}
            for chain in self.split_into_chains(sorted_turns):
                rewards = compute_turn_rewards(chain, episode.reward, role_rewards, config.ppo.decay)
                chain_values = [values[turn] for turn in chain]
                chain_penalties = [kl_penalties[turn] for turn in chain] if kl_penalties else []
                chain_estimates = estimate_chain(rewards, chain_values, chain_penalties, config.ppo)
                estimates.update(zip(chain, chain_estimates, strict=True))

        critic_targets = {
            turn: CriticTarget(critic_inputs[turn], estimate.values, estimate.returns)
            for turn, estimate in estimates.items()
        }
        return AdvantageEstimates(standardize_advantages(estimates), critic_targets, _compute_critic_metrics(estimates))

    def build_samples(self, groups: Sequence[Group], estimates: AdvantageEstimates) -> dict[str, list[Sample]]:
        """Return a critic sample and a policy sample for each trainable turn, by critic or policy name."""
        config = self._config
        turns = [turn for sorted_turns in _sort_episode_turns(groups).values() for turn in sorted_turns]
        critic_samples = {}
        for critic_name in dict.fromkeys(map(config.get_critic_name, config.trained_roles)):
            critic_turns = [turn for turn in turns if config.get_critic_name(turn.role) == critic_name]
            critic_samples[critic_name] = build_critic_samples(
                [estimates.critic_targets[turn] for turn in critic_turns]
            )
        policy_samples = build_policy_samples({turn: estimates.advantages[turn] for turn in turns}, config.ppo)
        return critic_samples | group_samples_by_policy(policy_samples, config)

    def _make_critic_input(self, turn: Turn, models: ModelScorer) -> Sample:
        """Return a scoring sample with one target for each timestep of `turn`."""
        if self._config.ppo.level == "token":
            return make_scoring_sample(turn.role, turn.prompt, turn.tokens)
        prompt = models.encode_critic_prompt(turn)
        # A value depends only on the context before its target, so any token can be the target.
        return make_scoring_sample(turn.role, prompt, prompt[:1])

    async def _compute_kl_penalties(self, turns: list[Turn], models: ModelScorer) -> dict[Turn, FloatArray]:
        """Return `ppo.kl_reward` times each token's log-ratio of the policy to its reference model."""
        config = self._config
        samples = {turn: make_scoring_sample(turn.role, turn.prompt, turn.tokens, turn.temperature) for turn in turns}
        log_ratios = await self._score_turns(
            samples, lambda role: config.roles[role].policy, models.compute_reference_log_ratios
        )
        return {turn: config.ppo.kl_reward * log_ratios[turn] for turn in turns}

    async def _score_turns(
        self, samples: Mapping[Turn, Sample], get_model_name: Callable[[str], str], score_samples: ScoreSamples
    ) -> dict[Turn, FloatArray]:
        """Score each turn's sample with the model `get_model_name(turn.role)`, in one call for each model."""
        scores: dict[Turn, FloatArray] = {}
        for model_name in dict.fromkeys(map(get_model_name, self._config.trained_roles)):
            turns = [turn for turn in samples if get_model_name(turn.role) == model_name]
            if turns:
                model_scores = await score_samples(model_name, [samples[turn] for turn in turns])
                scores.update(zip(turns, model_scores, strict=True))
        return scores


def make_scoring_sample(role: str, prompt: IntArray, tokens: IntArray, temperature: float = 1.0) -> Sample:
    """Return a sample whose targets are `tokens` and whose loss weights are 0, for a forward pass only."""
    zeros = np.zeros(len(tokens), np.float32)
    return Sample(
        role=role,
        tokens=np.concatenate([prompt, tokens]),
        targets=len(prompt) + np.arange(len(tokens), dtype=np.int32),
        logprobs=zeros,
        temperatures=_broadcast_to_targets(temperature, len(tokens)),
        advantages=zeros,
        weights=zeros,
    )


def build_policy_samples(turn_advantages: Mapping[Turn, RealArray], config: PpoConfig) -> list[Sample]:
    """Return the policy samples of one minibatch, one for each turn.

    The weights make the loss the sum over roles of each role's mean, over actions or tokens according to `ppo.level`.
    """
    timestep_counts: Counter[str] = Counter()
    for turn, advantages in turn_advantages.items():
        timestep_counts[turn.role] += len(advantages)
    samples = []
    for turn, advantages in turn_advantages.items():
        length = len(turn.tokens)
        if config.level == "token":
            ratio_scale = 0.0
            weight = 1 / timestep_counts[turn.role]
            token_advantages = advantages
        else:
            ratio_scale = 1 / {"sum": 1, "tokens": length, "words": max(1, len(turn.text.split()))}[config.normalise]
            # The entropy and KL terms need a mean over tokens. The advantage's factor `length` cancels that mean.
            weight = 1 / (timestep_counts[turn.role] * length)
            token_advantages = advantages * ratio_scale * length
        sample = dataclasses.replace(
            make_scoring_sample(turn.role, turn.prompt, turn.tokens, turn.temperature),
            logprobs=turn.logprobs,
            advantages=_broadcast_to_targets(token_advantages, length),
            weights=_broadcast_to_targets(weight, length),
            sequence_ratio_scale=ratio_scale,
            routed_experts=turn.routed_experts,
        )
        samples.append(sample)
    return samples


def build_critic_samples(targets: Sequence[CriticTarget]) -> list[Sample]:
    """Return one critic's samples of one minibatch, weighted so that the value loss is a mean over timesteps."""
    weight = 1 / max(1, sum(len(target.values) for target in targets))
    return [
        dataclasses.replace(
            target.scoring_sample,
            old_values=target.values.astype(np.float32),
            returns=target.returns.astype(np.float32),
            weights=_broadcast_to_targets(weight, len(target.values)),
        )
        for target in targets
    ]


def _sort_episode_turns(groups: Sequence[Group]) -> dict[Episode, list[Turn]]:
    """Return each scored episode's trainable turns in topological order."""
    return {episode: sort_turns_topologically(episode) for group in groups for episode in group.scored_episodes}


def _compute_critic_metrics(estimates: Mapping[Turn, TurnEstimate]) -> Metrics:
    """Return the explained variance, overall and by role, and each role's mean value at the start of a turn."""
    metrics: Metrics = {"value/explained_variance": compute_explained_variance(list(estimates.values()))}
    for role in dict.fromkeys(turn.role for turn in estimates):
        role_estimates = [estimate for turn, estimate in estimates.items() if turn.role == role]
        metrics[f"{role}/value"] = float(sum(estimate.values[0] for estimate in role_estimates) / len(role_estimates))
        metrics[f"{role}/explained_variance"] = compute_explained_variance(role_estimates)
    return metrics


def _broadcast_to_targets(value: float | RealArray, target_count: int) -> FloatArray:
    return np.full(target_count, value, np.float32)
