"""CISPO (arXiv 2506.13585): the ratio is clipped as a constant weight, so a clipped token still has a gradient."""

from learners.loss import LossConfig, LossInputs, LossOutput, compute_importance_weights, compute_log_ratio


def compute_loss(inputs: LossInputs, config: LossConfig) -> LossOutput:
    """Return -w stopgrad(clip(rho, 1 - clip_low, 1 + clip_high)) A ln p, where w is the importance weight."""
    ratio = compute_log_ratio(inputs).detach().exp()
    clipped_ratio = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    losses = -compute_importance_weights(inputs, config) * clipped_ratio * inputs.advantages * inputs.policy_logprobs
    return LossOutput(losses, {"clip_fraction": clipped_ratio != ratio})
