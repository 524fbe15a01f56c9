"""On-policy distillation: a frozen teacher scores each token that the student has sampled.

    A_t = A + distill.weight (ln p_teacher(t) - ln p_student(t))

A is the advantage from `credit.method`. The mean of the negated log-ratio estimates the reverse KL divergence per
token, KL(student, teacher). Both probabilities are at the turn's temperature, so the optimum is the teacher at any
temperature. The student's is the one that the engine reported, which saves a forward pass.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from marl.algorithms.base import AdvantageEstimates, ModelScorer
from marl.algorithms.group_relative import GroupRelativeAlgorithm, RoleRewards
from marl.algorithms.normalization import RealArray
from marl.algorithms.ppo import make_scoring_sample
from marl.config import Config
from marl.plugins.algorithms import AlgorithmRequirements
from marl.records import FloatArray, Group, Metrics, Sample


class Distill(GroupRelativeAlgorithm):
    """The `Algorithm` of `credit.method=distill`. It ignores the reward, which leaves only the teacher's term."""

    requirements = AlgorithmRequirements(needs_teacher=True)

    def estimate_advantages(self, role_rewards: RoleRewards) -> RealArray:
        return np.zeros_like(role_rewards.rewards)

    def build_samples(self, groups: Sequence[Group], estimates: AdvantageEstimates) -> dict[str, list[Sample]]:
        """Return the samples of the roles that have a teacher, by policy name."""
        teachers = self._config.role_teachers
        return {
            name: [sample for sample in samples if sample.role in teachers]
            for name, samples in super().build_samples(groups, estimates).items()
        }


async def compute_teacher_log_ratios(
    samples: Sequence[Sample], config: Config, models: ModelScorer
) -> dict[Sample, FloatArray]:
    """Return ln p_teacher - ln p_student for each target of the samples whose role has a teacher."""
    teachers = config.role_teachers
    log_ratios = {}
    for teacher in dict.fromkeys(teachers.values()):
        if teacher_samples := [sample for sample in samples if teachers.get(sample.role) == teacher]:
            # The routing is the student's. A teacher has other experts, and chooses its own.
            unrouted_samples = [dataclasses.replace(sample, routed_experts=()) for sample in teacher_samples]
            teacher_logprobs = await models.compute_teacher_logprobs(teacher, unrouted_samples)
            for sample, logprobs in zip(teacher_samples, teacher_logprobs, strict=True):
                log_ratios[sample] = logprobs - sample.logprobs
    return log_ratios


def add_teacher_advantages(
    samples: Sequence[Sample], log_ratios: Mapping[Sample, FloatArray], weight: float
) -> list[Sample]:
    """Return `samples`, with `weight` times the log-ratios added to the advantages of those that have log-ratios."""
    return [
        dataclasses.replace(sample, advantages=sample.advantages + weight * log_ratios[sample])
        if sample in log_ratios
        else sample
        for sample in samples
    ]


def compute_teacher_metrics(log_ratios: Mapping[Sample, FloatArray]) -> Metrics:
    """Return `teacher_kl` and `ROLE/teacher_kl`: the mean KL divergence to the teacher per token."""
    arrays_by_name = defaultdict(list)
    for sample, log_ratio in log_ratios.items():
        arrays_by_name["teacher_kl"].append(log_ratio)
        arrays_by_name[f"{sample.role}/teacher_kl"].append(log_ratio)
    means = {name: -float(np.concatenate(arrays).mean()) for name, arrays in arrays_by_name.items()}
    return {name: mean if np.isfinite(mean) else None for name, mean in means.items()}


async def evaluate_teacher_kl(groups: Sequence[Group], config: Config, models: ModelScorer) -> Metrics:
    """Return the teacher metrics of an evaluation. Greedy turns are no samples of the student, so they are omitted."""
    teachers = config.role_teachers
    turns = [turn for group in groups for episode in group.scored_episodes for turn in episode.turns]
    samples = [
        dataclasses.replace(
            make_scoring_sample(turn.role, turn.prompt, turn.tokens, turn.temperature), logprobs=turn.logprobs
        )
        for turn in turns
        if turn.trainable and turn.role in teachers
    ]
    metrics = compute_teacher_metrics(await compute_teacher_log_ratios(samples, config, models))
    return {f"eval/{name}": value for name, value in metrics.items()}
