"""The loss of `marl sft`. It is no value of `train.loss`, because it ignores the advantages."""

from learners.loss import LossConfig, LossInputs, LossOutput


def compute_loss(inputs: LossInputs, config: LossConfig) -> LossOutput:
    """Return -ln p for each target."""
    losses = -inputs.policy_logprobs
    return LossOutput(losses, {"cross_entropy": losses.detach()})
