"""The clipped surrogate loss of PPO (arXiv 1707.06347), which GRPO and DAPO also use."""

import torch

from learners.loss import LossConfig, LossInputs, LossOutput, compute_importance_weights, compute_log_ratio


def compute_loss(inputs: LossInputs, config: LossConfig) -> LossOutput:
    """Return -w min(rho A, clip(rho, 1 - clip_low, 1 + clip_high) A), where w is the importance weight."""
    ratio = compute_log_ratio(inputs).exp()
    unclipped_objective = ratio * inputs.advantages
    clipped_objective = ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * inputs.advantages
    losses = -compute_importance_weights(inputs, config) * torch.minimum(unclipped_objective, clipped_objective)
    return LossOutput(losses, {"clip_fraction": clipped_objective < unclipped_objective})
