"""The losses, compared with hand-computed values."""

import math

import pytest
import torch

from learners.loss import LossConfig, LossInputs, compute_policy_loss, compute_value_loss
from learners.losses import ppo
from learners.messages import METRIC_NAMES
from marl.config.training import CriticConfig, TrainConfig


def test_policy_loss_and_metrics_match_hand_computed_values():
    inputs = LossInputs(
        policy_logprobs=torch.tensor([0.6, 0.6, 0.1]).log(),
        old_logprobs=torch.tensor([0.4, 0.4, 0.2]).log(),
        rollout_logprobs=torch.tensor([0.4, 0.1, 0.4]).log(),
        reference_logprobs=torch.tensor([0.6, 0.6, 0.2]).log(),
        entropies=torch.ones(3),
        advantages=torch.tensor([1.0, -1, -1]),
        sample_indices=torch.arange(3),
        sequence_ratio_scales=torch.zeros(3),
    )
    output = compute_policy_loss(ppo.compute_loss, inputs, LossConfig.from_train_config(TrainConfig(kl=0.1)))
    assert output.losses.tolist() == pytest.approx([-1.2, 2 * 1.5, 0.5 * 0.8 + 0.1 * (2 - math.log(2) - 1)])
    assert output.metrics["clip_fraction"].tolist() == [True, False, True]
    assert output.metrics["capped_fraction"].tolist() == [False, True, False]
    assert output.metrics["logprob_gap"].tolist() == pytest.approx([0, math.log(4), math.log(2)])
    assert ("targets", "loss", *output.metrics) == METRIC_NAMES


def test_value_loss_matches_hand_computed_values_and_is_symmetric():
    values = torch.tensor([0.1, 0.5, 0, 0])
    returns = torch.tensor([0.5, 0.5, 3, -3])
    losses = compute_value_loss(values, torch.zeros(4), returns, CriticConfig())
    assert losses.tolist() == pytest.approx([0.08, 0.045, 2.5, 2.5])
