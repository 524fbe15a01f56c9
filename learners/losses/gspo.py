"""Group Sequence Policy Optimization (arXiv 2507.18071): PPO with one probability ratio for each sequence."""

import dataclasses

import torch

from learners.loss import LossConfig, LossInputs, LossOutput
from learners.losses import ppo


def compute_loss(inputs: LossInputs, config: LossConfig) -> LossOutput:
    """Return PPO's loss with rho = exp(mean ln rho_t), where the mean is over the targets of the sample."""
    target_counts = inputs.sum_by_sample(torch.ones_like(inputs.old_logprobs))
    return ppo.compute_loss(dataclasses.replace(inputs, sequence_ratio_scales=1 / target_counts), config)
