"""Quantities that depend on the training step: learning rates, and which roles are trained. Steps count from 1."""

import math

from marl.config import Config
from marl.config.training import TrainConfig


def compute_learning_rate(config: TrainConfig, step: int, peak_lr: float | None = None) -> float:
    """Return the learning rate of `step`. `peak_lr` defaults to `train.lr`.

    A decaying schedule reaches 0 one step after `train.steps`, so the last step still updates the weights.
    """
    if peak_lr is None:
        peak_lr = config.lr
    if step <= config.warmup:
        return peak_lr * step / config.warmup
    progress = (step - 1 - config.warmup) / (config.steps - config.warmup)
    factors = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return peak_lr * factors[config.schedule]


def compute_learning_rates(config: Config, step: int) -> dict[str, float]:
    """Return the learning rate of each policy and critic at `step`, by name."""
    peak_lrs = {name: policy.lr for name, policy in config.local_policies.items()}
    peak_lrs |= {config.get_critic_name(role): config.critic.lr for role in config.trained_roles}
    return {name: compute_learning_rate(config.train, step, peak_lr) for name, peak_lr in peak_lrs.items()}


def get_active_roles(config: Config, step: int) -> tuple[str, ...]:
    """Return the roles that are trained at `step`: none during `critic.warmup`, one with `train.take_turns`, or all."""
    warmup_steps = config.critic.warmup if config.algorithm_requirements.needs_critic else 0
    completed_policy_steps = step - 1 - warmup_steps
    if completed_policy_steps < 0:
        return ()
    roles = config.trained_roles
    steps_per_role = config.train.take_turns
    if not steps_per_role:
        return roles
    return (roles[completed_policy_steps // steps_per_role % len(roles)],)
