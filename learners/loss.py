"""The interface of a policy loss, the terms that all policy losses share, and the critic's loss.

`learners/losses/` has the built-in values of `train.loss`. Every tensor has shape [targets].
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from marl.config.training import CriticConfig, TrainConfig
from marl.errors import UserError
from marl.plugins.loader import import_object
from marl.plugins.losses import LOSSES

ROLLOUT_NOISE_THRESHOLD = 1e-4
"""A smaller gap to the rollout's log-probability depends on how the engine batched its requests, so it is treated as 0.
This makes a float32 run exactly reproducible."""
MAX_SEQUENCE_LOG_RATIO = 20
"""Bounds a sequence-level log-ratio, so that its exponential cannot overflow."""


@dataclass(frozen=True)
class LossInputs:
    """The per-target inputs of a policy loss. Only `policy_logprobs` and `entropies` can have gradients."""

    policy_logprobs: Tensor
    """Under the policy's current weights."""
    old_logprobs: Tensor
    """Under the policy's weights at the start of the training step, as computed by the learner."""
    rollout_logprobs: Tensor
    """As reported by the engine that sampled the tokens, whose weights may be stale."""
    reference_logprobs: Tensor | None
    """Under the reference model. None if `train.kl` is 0."""
    entropies: Tensor
    advantages: Tensor
    sample_indices: Tensor
    """The sample of each target. A sample's targets are contiguous."""
    sequence_ratio_scales: Tensor
    """`Sample.sequence_ratio_scale` of each target's sample."""

    def sum_by_sample(self, values: Tensor) -> Tensor:
        """Return, for each target, the sum of `values` over the targets of its sample."""
        segment_ids = functional.pad((self.sample_indices[1:] != self.sample_indices[:-1]).cumsum(0), (1, 0))
        return torch.zeros_like(values).index_add(0, segment_ids, values)[segment_ids]


@dataclass(frozen=True)
class LossConfig:
    """The settings of a policy loss."""

    clip_low: float
    clip_high: float
    importance_cap: float
    importance_floor: float | None
    """None for truncated importance sampling."""
    kl_coefficient: float
    entropy_coefficient: float

    @classmethod
    def from_train_config(cls, train: TrainConfig) -> Self:
        return cls(
            clip_low=train.clip_low,
            clip_high=train.clip_high,
            importance_cap=train.importance_cap,
            importance_floor=train.importance_floor if train.importance == "mask" else None,
            kl_coefficient=train.kl,
            entropy_coefficient=train.entropy,
        )


@dataclass(frozen=True)
class LossOutput:
    """The per-target results of a loss. The learner applies the loss weights and reduces over targets."""

    losses: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """A policy's metric NAME is logged as `ROLE/NAME`, the mean over the role's targets."""


LossFunction = Callable[[LossInputs, LossConfig], LossOutput]
"""A value of `train.loss`. It applies the importance weights. The KL and entropy terms are added to its result."""


def load_loss_function(name: str) -> LossFunction:
    """Import and return the function that `name`, a value of `train.loss`, refers to."""
    return import_object(name, "train.loss", LOSSES)


def validate_loss_function(train: TrainConfig) -> None:
    """Call `train.loss` on made-up inputs, and raise UserError unless it returns a differentiable loss per target."""
    function = load_loss_function(train.loss)
    logprobs = torch.tensor([-0.5, -1.0, -1.5, -2.0, -2.5])
    inputs = LossInputs(
        policy_logprobs=logprobs.clone().requires_grad_(),
        old_logprobs=logprobs,
        rollout_logprobs=logprobs,
        reference_logprobs=logprobs if train.kl else None,
        entropies=torch.ones(5, requires_grad=train.entropy > 0),
        advantages=torch.tensor([1.0, 1, 1, -1, -1]),
        sample_indices=torch.tensor([0, 0, 0, 1, 1]),
        sequence_ratio_scales=torch.zeros(5),
    )
    config = LossConfig.from_train_config(train)
    setting = f"train.loss={train.loss}"
    try:
        inspect.signature(function).bind(inputs, config)
    except TypeError:
        raise UserError(f"{setting} must be a function of (inputs, config).") from None
    output = function(inputs, config)
    if not isinstance(output, LossOutput):
        raise UserError(f"{setting} must return a learners.loss.LossOutput, not {type(output).__name__}.")
    for name, values in [("losses", output.losses), *output.metrics.items()]:
        if not isinstance(values, Tensor) or values.shape != logprobs.shape:
            raise UserError(f"{setting} must return `{name}` as a tensor with one element for each token, unreduced.")
    if reserved_names := output.metrics.keys() & {"targets", "loss"}:
        raise UserError(f"{setting} returns the metric `{min(reserved_names)}`, whose name is reserved. Rename it.")
    if not output.losses.requires_grad:
        raise UserError(f"{setting} has no gradient. Compute the losses from inputs.policy_logprobs.")


def compute_policy_loss(loss_function: LossFunction, inputs: LossInputs, config: LossConfig) -> LossOutput:
    """Return each target's loss, plus the KL penalty and minus the entropy bonus, with the common metrics added."""
    output = loss_function(inputs, config)
    if inputs.reference_logprobs is None:
        reference_kl = torch.zeros_like(inputs.old_logprobs)
    else:
        reference_kl = estimate_kl(inputs.reference_logprobs - inputs.policy_logprobs)
    with torch.no_grad():
        metrics = {
            "entropy": inputs.entropies,
            "logprob_gap": (inputs.old_logprobs - inputs.rollout_logprobs).abs(),
            "clip_fraction": torch.zeros_like(inputs.old_logprobs),
            "capped_fraction": _is_outside_band(_compute_rollout_ratio(inputs), config),
            "kl": reference_kl,
            "moved": estimate_kl(compute_log_ratio(inputs)),
        }
    losses = output.losses + config.kl_coefficient * reference_kl - config.entropy_coefficient * inputs.entropies
    return LossOutput(losses, metrics | output.metrics)


def compute_log_ratio(inputs: LossInputs) -> Tensor:
    """Return ln rho, the log-ratio of the current policy to the old one.

    It is the token's log-ratio or, where `sequence_ratio_scales` is not 0, that scale times the sum over its sample. In
    both cases the gradient is that of the token's log-ratio, so a sample's tokens add up to the gradient of the sum.
    """
    token_log_ratio = inputs.policy_logprobs - inputs.old_logprobs
    sequence_log_ratio = inputs.sum_by_sample(token_log_ratio.detach()) * inputs.sequence_ratio_scales
    sequence_log_ratio = sequence_log_ratio.clamp(-MAX_SEQUENCE_LOG_RATIO, MAX_SEQUENCE_LOG_RATIO)
    straight_through = sequence_log_ratio + token_log_ratio - token_log_ratio.detach()
    return torch.where(inputs.sequence_ratio_scales != 0, straight_through, token_log_ratio)


def compute_importance_weights(inputs: LossInputs, config: LossConfig) -> Tensor:
    """Return each token's correction for the ratio w of the old policy to the rollout engine.

    Truncated importance sampling gives min(w, cap). Masked importance sampling gives w in [floor, cap], and 0 outside.
    """
    ratio = _compute_rollout_ratio(inputs)
    if config.importance_floor is None:
        return ratio.clamp(max=config.importance_cap)
    return ratio.masked_fill(_is_outside_band(ratio, config), 0)


def estimate_kl(log_ratio: Tensor) -> Tensor:
    """Return exp(d) - d - 1 for d = `log_ratio` = ln q - ln p: a non-negative estimate of KL(p, q) on samples of p."""
    return log_ratio.expm1() - log_ratio


def compute_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, config: CriticConfig) -> Tensor:
    """Return the clipped value loss max(H(V - R), H(V_old + clip(V - V_old) - R)), where H is the Huber loss."""
    clipped_values = old_values + (values - old_values).clamp(-config.clip, config.clip)
    unclipped_losses = functional.huber_loss(values, returns, reduction="none", delta=config.huber)
    clipped_losses = functional.huber_loss(clipped_values, returns, reduction="none", delta=config.huber)
    return torch.maximum(unclipped_losses, clipped_losses)


def _compute_rollout_ratio(inputs: LossInputs) -> Tensor:
    log_ratio = inputs.old_logprobs - inputs.rollout_logprobs
    return (log_ratio * (log_ratio.abs() > ROLLOUT_NOISE_THRESHOLD)).exp()


def _is_outside_band(rollout_ratio: Tensor, config: LossConfig) -> Tensor:
    return (rollout_ratio > config.importance_cap) | (rollout_ratio < (config.importance_floor or 0))
