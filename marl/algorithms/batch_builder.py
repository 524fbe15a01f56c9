"""Builds the minibatches of a training step from its groups, with the configured algorithm."""

from collections.abc import Sequence
from dataclasses import dataclass

from marl.algorithms.base import Algorithm, ModelScorer
from marl.algorithms.distillation import add_teacher_advantages, compute_teacher_log_ratios, compute_teacher_metrics
from marl.algorithms.schedules import get_active_roles
from marl.config import Config
from marl.plugins.algorithms import load_algorithm_class
from marl.records import Group, Metrics, Sample, Turn


@dataclass(frozen=True)
class TrainingBatch:
    """The learner's input for one training step."""

    minibatches: dict[str, list[list[Sample]]]
    """The non-empty minibatches of each policy and critic that has samples, by name."""
    advantages: dict[Turn, float]
    """The mean advantage of each trainable turn of an active role, for the episode store."""
    metrics: Metrics


class BatchBuilder:
    """Runs the algorithm of `credit.method` on the groups of each training step, and adds the teachers' advantages."""

    def __init__(self, config: Config, models: ModelScorer) -> None:
        self._config = config
        self._models = models
        self._algorithm: Algorithm = load_algorithm_class(config.credit.method)(config)

    async def build_training_batch(self, groups: Sequence[Group], step: int) -> TrainingBatch:
        """Compute the advantages of `groups` once, and split their samples into `train.minibatches` minibatches."""
        config = self._config
        minibatch_count = config.train.minibatches
        minibatch_groups = [groups[index::minibatch_count] for index in range(minibatch_count)]
        ordered_groups = [group for minibatch in minibatch_groups for group in minibatch]
        estimates = await self._algorithm.compute_advantages(ordered_groups, self._models)

        active_roles = get_active_roles(config, step)
        policy_names = {role.policy for role in config.roles.values()}
        minibatches: dict[str, list[list[Sample]]] = {}
        for minibatch in minibatch_groups:
            for name, samples in self._algorithm.build_samples(minibatch, estimates).items():
                if name in policy_names:  # A critic trains on every role at every step.
                    samples = [sample for sample in samples if sample.role in active_roles]
                if samples:
                    minibatches.setdefault(name, []).append(samples)

        policy_samples = [
            sample
            for name in minibatches
            if name in policy_names
            for samples in minibatches[name]
            for sample in samples
        ]
        log_ratios = await compute_teacher_log_ratios(policy_samples, config, self._models)
        for name, sample_lists in minibatches.items():
            minibatches[name] = [
                add_teacher_advantages(samples, log_ratios, config.distill.weight) for samples in sample_lists
            ]

        mean_advantages = {
            turn: float(advantages.mean())
            for turn, advantages in estimates.advantages.items()
            if turn.role in active_roles
        }
        return TrainingBatch(minibatches, mean_advantages, estimates.metrics | compute_teacher_metrics(log_ratios))
