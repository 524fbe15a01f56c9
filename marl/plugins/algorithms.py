"""The registry of the algorithms that `credit.method` selects.

Algorithms depend on the config, and validating a config needs their requirements, so they are imported by path.
"""

import functools
from dataclasses import dataclass
from typing import Any

from marl.plugins.loader import import_object

ALGORITHMS = {
    "grpo": "marl.algorithms.grpo:Grpo",
    "dr_grpo": "marl.algorithms.dr_grpo:DrGrpo",
    "rloo": "marl.algorithms.rloo:Rloo",
    "marft": "marl.algorithms.marft:Marft",
    "ippo": "marl.algorithms.ippo:Ippo",
    "distill": "marl.algorithms.distillation:Distill",
}
CUSTOM_ALGORITHM = "marl.algorithms.custom:CustomAdvantages"
"""The algorithm of any other value, which is the import path of a user's advantage function."""


@dataclass(frozen=True)
class AlgorithmRequirements:
    """What an algorithm needs from the rest of the run. Other modules read this instead of `credit.method`."""

    needs_critic: bool = False
    needs_critic_per_role: bool = False
    """Whether each role has a separate critic, regardless of `critic.per_role`."""
    needs_group_variance: bool = False
    """Whether advantages are relative to the group, so that a group with equal rewards has no gradient."""
    needs_teacher: bool = False
    """Whether distillation is the only signal, so that every trained policy needs a teacher."""
    supports_kl_reward: bool = False
    """Whether `ppo.kl_reward` applies. If it does and is positive, the learner loads a reference model."""


@functools.cache
def load_algorithm_class(method: str) -> Any:
    """Import and return the `Algorithm` class of a value of `credit.method`. No user's code is executed."""
    return import_object(ALGORITHMS.get(method, CUSTOM_ALGORITHM), "credit.method")
