"""The records that the driver and the learner ranks exchange."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from marl.config.training import CriticConfig, TrainConfig
from marl.models.peft_format import AdapterSpec
from marl.records import FloatArray

if TYPE_CHECKING:  # It imports torch, which the batch actor does not need.
    from marl.models.dimensions import ModelDimensions

DEFAULT_PACK_TOKENS = {False: 2048, True: 16384}
"""The default of `learner.pack_tokens`, keyed by whether the learner has a GPU."""
TEACHER_PREFIX = "teacher:"
"""Followed by its model, the name of a teacher. The colon keeps it apart from the names of policies."""
METRIC_NAMES = ("targets", "loss", "entropy", "logprob_gap", "clip_fraction", "capped_fraction", "kl", "moved")
"""The metrics that are logged for every trained role, even in a step in which no policy has samples."""


@dataclass(frozen=True)
class LearnerSpec:
    """One policy, critic or teacher.

    A rank's specs have the same `dtype`, `pack_tokens`, `memory_fraction` and `sequence_parallel`.
    """

    model: str
    """A local model directory. On the driver it is a key of `Plan.models`, which `LearnerActor` resolves."""
    dtype: str
    train: TrainConfig
    roles: tuple[str, ...]
    pack_tokens: int
    memory_fraction: float = 0.0
    """The fraction of its GPU's memory that the rank may use, or 0 on a CPU."""
    adapter: AdapterSpec | None = None
    critic: CriticConfig | None = None
    kl_reward: bool = False
    """Whether `ppo.kl_reward` needs this policy's log-ratios to its reference model."""
    seed: int = 0
    is_teacher: bool = False
    """Whether the model is frozen and only scores tokens. It then has no `Learner`."""
    has_engines: bool = True
    """Whether engines sample from the policy, so that its weights must be published after each step."""
    sequence_parallel: int = 1
    """The number of consecutive ranks that share each pack. `pack_tokens` counts the tokens of all of them."""

    @property
    def trains_full_model(self) -> bool:
        return not (self.adapter or self.critic or self.is_teacher)

    @property
    def needs_base_model(self) -> bool:
        """Whether a frozen copy of the model is loaded, as a backbone, a teacher or the reference model."""
        return not self.trains_full_model or self.train.kl > 0 or self.kl_reward


@dataclass
class StepStats:
    """One rank's statistics for one training step of one policy or critic."""

    metric_sums: dict[str, np.ndarray] = field(default_factory=dict)
    """For each metric, its sum over the rank's targets, with shape [roles]. Empty if there was no minibatch."""
    grad_norms: list[float] = field(default_factory=list)
    """The gradient norm of each optimizer step, before clipping. A step with a non-finite norm was skipped."""
    gated_step_count: int = 0
    """The number of optimizer steps that `train.kl_gate` skipped."""
    blocked_seconds: float = 0.0
    """The time spent waiting for the previous weight update to be published."""


@dataclass(frozen=True)
class ModelMetadata:
    """The properties of a model that the driver needs. Only the ranks load the model itself."""

    dimensions: "ModelDimensions"
    shapes: dict[str, tuple[int, ...]]
    """The shape of each trained tensor."""
    shares_prefixes: bool


@dataclass(frozen=True)
class WeightUpdate:
    """Weights in Ray's object store, which frees them when the driver drops this record."""

    buckets: dict[str, list[Any]]
    """For each policy, object references to lists of `WeightDelta`."""
    nbytes: int


@dataclass(frozen=True)
class WeightSnapshot:
    """The data for initializing and verifying an engine, all from one version of the weights."""

    weights_step: int
    """The number of training steps that these weights have completed."""
    probe_logprobs: dict[str, FloatArray]
    """For each policy, the log-probabilities of its probe tokens."""
    full_weights: WeightUpdate | None
