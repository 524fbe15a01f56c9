"""Schedules for the number of attempts in each MARINE round."""

import math

from marl.config.refine import RefineConfig


def compute_logarithmic_batch_size(round_number: int, p: float, delta: float) -> int:
    """Return M_k = max(2, ceil(ln(pi^2 k^2 / (6 delta)) / -ln(1 - p))) for round k = `round_number`, counted from 1.

    If each attempt improves the reference with probability `p`, round k fails to improve it with probability at most
    6 delta / (pi^2 k^2). These probabilities sum to `delta`.
    """
    return max(2, math.ceil(math.log(math.pi**2 * round_number**2 / (6 * delta)) / -math.log1p(-p)))


def compute_batch_size(config: RefineConfig, round_number: int) -> int:
    """Return the number of attempts in round `round_number`, counted from 1, under `config.schedule`."""
    if config.schedule == "fixed":
        return config.batch
    return compute_logarithmic_batch_size(round_number, config.p, config.delta)
