"""Bootstrap confidence intervals and pass@k."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLE_COUNT = 2000
SIMULATION_COUNT = 20_000
MULTINOMIAL_VALUE_LIMIT = 256
"""With up to this many distinct values, resamples are always drawn as multinomial counts."""
MULTINOMIAL_BATCH_SIZE = 100


@dataclass(frozen=True)
class ConfidenceInterval:
    """A mean over questions, with its 95% bootstrap confidence interval."""

    mean: float
    low: float
    high: float

    def to_metrics(self, name: str) -> dict[str, float]:
        """Return the metrics `<name>`, `<name>/low` and `<name>/high`."""
        return {name: self.mean, f"{name}/low": self.low, f"{name}/high": self.high}


def compute_mean(values: Iterable[float]) -> float | None:
    """Return the arithmetic mean, or None if `values` is empty."""
    values = list(values)
    return sum(values) / len(values) if values else None


def bootstrap_mean(values: Sequence[float]) -> ConfidenceInterval:
    """Return the mean of `values` with a percentile bootstrap interval, which does not depend on their order."""
    distinct_values, counts = np.unique(values, return_counts=True)
    rng = np.random.default_rng(0)
    sample_size = len(values)
    # With few distinct values, draw how often each occurs. Drawing one count takes as long as drawing ten values.
    if len(distinct_values) <= max(MULTINOMIAL_VALUE_LIMIT, sample_size // 10):
        means = [
            rng.multinomial(sample_size, counts / sample_size, MULTINOMIAL_BATCH_SIZE) @ distinct_values / sample_size
            for _ in range(RESAMPLE_COUNT // MULTINOMIAL_BATCH_SIZE)
        ]
    else:
        sorted_values = distinct_values.repeat(counts)
        means = [sorted_values.take(rng.integers(sample_size, size=sample_size)).mean() for _ in range(RESAMPLE_COUNT)]
    low, high = np.quantile(means, [0.025, 0.975])
    return ConfidenceInterval(math.fsum(values) / sample_size, float(low), float(high))


def bootstrap_paired_difference[K: Hashable](
    before: Mapping[K, float], after: Mapping[K, float]
) -> ConfidenceInterval | None:
    """Return the mean of `after[key] - before[key]` over shared keys with its interval, or None without any."""
    differences = [after[key] - before[key] for key in before.keys() & after.keys()]
    return bootstrap_mean(differences) if differences else None


def estimate_difference_over_seeds(first: np.ndarray, second: np.ndarray) -> ConfidenceInterval:
    """Return mean(second) - mean(first), with a 95% interval for the variation of both the questions and the seeds.

    Each array has the shape [runs, questions], with the same questions. The error is a sum of three means' errors: of
    the paired differences by question, and of each side's runs. Each is its standard error times a Student's t variable
    with n - 1 degrees of freedom. A bootstrap over three seeds would give far too narrow an interval.
    """
    rng = np.random.default_rng(0)
    differences = second.mean(axis=0) - first.mean(axis=0)
    errors = np.zeros(SIMULATION_COUNT)
    for values in (differences, first.mean(axis=1), second.mean(axis=1)):
        if len(values) > 1:
            errors += values.std(ddof=1) / math.sqrt(len(values)) * rng.standard_t(len(values) - 1, SIMULATION_COUNT)
    mean = float(differences.mean())
    half_width = float(np.quantile(np.abs(errors), 0.95))
    return ConfidenceInterval(mean, mean - half_width, mean + half_width)


def compute_pass_at_k(k: int, sample_count: int, pass_count: int) -> float:
    """Return the probability that `k` samples drawn without replacement include one that passes.

    With n = `sample_count` and c = `pass_count`, this is 1 - C(n - c, k) / C(n, k).
    """
    return 1 - math.comb(sample_count - pass_count, k) / math.comb(sample_count, k)
