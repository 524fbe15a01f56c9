"""The interface that every value of `credit.method` implements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from marl.algorithms.normalization import RealArray
from marl.config import Config
from marl.plugins.algorithms import AlgorithmRequirements
from marl.records import FloatArray, Group, IntArray, Metrics, Sample, Turn


class ModelScorer(Protocol):
    """Forward passes of the learner's models, at the weights from the start of the training step.

    An algorithm runs without an event loop, so it may await nothing but these methods, one at a time.
    """

    async def compute_values(self, critic_name: str, samples: Sequence[Sample]) -> list[FloatArray]:
        """Return, for each sample, the critic's value of the context before each target."""

    async def compute_reference_log_ratios(self, policy_name: str, samples: Sequence[Sample]) -> list[FloatArray]:
        """Return, for each sample, each target's log-probability under the policy minus that under its reference."""

    async def compute_teacher_logprobs(self, teacher: str, samples: Sequence[Sample]) -> list[FloatArray]:
        """Return, for each sample, each target's log-probability under `teacher`, a model in `distill.teacher`."""

    def encode_critic_prompt(self, turn: Turn) -> IntArray:
        """Return the turn's prompt as token ids of the critic's tokenizer."""


@dataclass(frozen=True, eq=False)
class CriticTarget:
    """The critic's training data for one turn."""

    scoring_sample: Sample
    """The critic's input. `values` and `returns` have one element for each of its targets."""
    values: RealArray
    returns: RealArray


@dataclass(frozen=True)
class AdvantageEstimates:
    """The advantages of one training step."""

    advantages: Mapping[Turn, RealArray] = field(default_factory=dict)
    """For each trainable turn: one element for the whole reply, or one for each token."""
    critic_targets: Mapping[Turn, CriticTarget] = field(default_factory=dict)
    """Empty if the algorithm has no critic."""
    metrics: Metrics = field(default_factory=dict)


class Algorithm(Protocol):
    """A credit assignment method. `marl.plugins.algorithms.ALGORITHMS` lists the implementations."""

    requirements: ClassVar[AlgorithmRequirements]

    def __init__(self, config: Config) -> None: ...

    async def compute_advantages(self, groups: Sequence[Group], models: ModelScorer) -> AdvantageEstimates:
        """Return the advantages of `groups`. Called once in each training step, with all of the step's groups."""

    def build_samples(self, groups: Sequence[Group], estimates: AdvantageEstimates) -> dict[str, list[Sample]]:
        """Return the weighted samples of one minibatch of `groups`, by policy or critic name."""


def group_samples_by_policy(samples: Sequence[Sample], config: Config) -> dict[str, list[Sample]]:
    """Return the samples of the trained roles by policy name, in their original order."""
    role_policies = {role: config.roles[role].policy for role in config.trained_roles}
    return {
        policy_name: [sample for sample in samples if role_policies.get(sample.role) == policy_name]
        for policy_name in dict.fromkeys(role_policies.values())
    }
