"""The teacher's advantage, alone and beside a reward."""

import asyncio
import dataclasses

import numpy as np
import pytest

from marl.algorithms.batch_builder import BatchBuilder
from marl.algorithms.distillation import compute_teacher_log_ratios
from marl.algorithms.ppo import make_scoring_sample
from marl.config import load_config
from marl.config.validation import validate_training_config
from marl.errors import UserError
from tests.scripted import make_group


class ConstantTeachers:
    """Gives every token the log-probability -3 under the teacher `large`, and -1.5 under any other."""

    async def compute_teacher_logprobs(self, teacher, samples):
        assert not any(sample.routed_experts for sample in samples)
        return [np.full(len(sample.targets), -3 if teacher == "large" else -1.5, np.float32) for sample in samples]


def build_batch(rewards, *overrides):
    """Return each role's sample advantages, and the metrics. The student's log-probabilities are all -1."""
    config = load_config({"model": "unused"}, overrides)
    group = make_group(rewards, [1] * len(rewards))
    batch = asyncio.run(BatchBuilder(config, ConstantTeachers()).build_training_batch([group], 1))
    [samples] = batch.minibatches["default"]
    advantages = {}
    for sample in samples:
        advantages.setdefault(sample.role, []).append(sample.advantages.mean())
    return advantages, batch.metrics


def test_distillation_alone_ignores_the_reward_and_trains_only_students():
    advantages, metrics = build_batch([1, 0], "credit.method=distill", "distill.teacher.system1=large")
    assert advantages == {"system1": [-2, -2]}
    assert metrics == {"teacher_kl": 2, "system1/teacher_kl": 2}


def test_each_roles_teacher_is_added_to_the_advantage_of_the_reward():
    teachers = "distill.teacher={system1: large, system2: small}"
    advantages, _ = build_batch([1, 0], teachers, "distill.weight=0.5", "credit.method=rloo")
    assert advantages == {"system1": [1 - 1, -1 - 1], "system2": [1 - 0.25, -1 - 0.25]}


def test_group_with_equal_rewards_still_learns_from_the_teacher():
    advantages, _ = build_batch([1, 1], "distill.teacher=large")
    assert advantages == {"system1": [-2, -2], "system2": [-2, -2]}


def test_the_teacher_does_not_receive_the_students_routing():
    config = load_config({"model": "unused"}, ["distill.teacher=large"])
    sample = make_scoring_sample("system1", np.arange(2), np.arange(1))
    sample = dataclasses.replace(sample, routed_experts=(np.ones((2, 1, 2), np.uint8),))
    log_ratios = asyncio.run(compute_teacher_log_ratios([sample], config, ConstantTeachers()))
    assert log_ratios[sample].tolist() == [-3]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["credit.method=distill"], "needs a teacher for the role system1"),
        (["credit.method=distill", "distill.teacher.system1=a", "policies.system2.lora=2"], "for the role system2"),
        (["distill.teacher.system3=a"], "does not name a trained role"),
        (["distill.weight=2"], "no effect without a teacher"),
    ],
)
def test_teacher_settings_without_effect_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        validate_training_config(load_config({"model": "unused"}, overrides))
