"""Builds an experiment's tables from the summaries of its runs."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from benchmarks.claims.summary import AFTER, BEFORE, TRAINING_REWARD, Summary
from marl.evaluation.statistics import ConfidenceInterval, estimate_difference_over_seeds


def estimate_paired_difference(first: Sequence[float], second: Sequence[float]) -> ConfidenceInterval:
    """Return the mean of second[i] - first[i] over the seeds i, with its 95% Student's t interval."""
    differences = np.subtract(second, first)
    return estimate_difference_over_seeds(np.zeros((1, 1)), differences[:, None])


def format_tables(results: Mapping[str, Sequence[Summary]]) -> str:
    """Return two Markdown tables: the arms' scores against those of the first arm, and their other measurements.

    `results` has each arm's summaries, in the same order of seeds.
    """
    reference_arm, reference_runs = next(iter(results.items()))
    difference = f"Difference from {reference_arm}"
    scores = [["Arm", BEFORE, AFTER, difference, TRAINING_REWARD, difference]]
    all_names = dict.fromkeys(name for runs in results.values() for name in runs[0])
    names = [name for name in all_names if name not in scores[0]]
    measurements = [["Arm", *names]]
    for arm, runs in results.items():
        row = [arm, f"{fmean(run[BEFORE] for run in runs):.3f}"]
        for name in (AFTER, TRAINING_REWARD):
            values = [run[name] for run in runs]
            reference_values = [run[name] for run in reference_runs]
            row += [
                f"{fmean(values):.3f}",
                "" if arm == reference_arm else _format_difference(reference_values, values),
            ]
        scores.append(row)
        means = {name: f"{fmean(run[name] for run in runs):.2f}" for name in runs[0]}
        measurements.append([arm, *(means.get(name, "") for name in names)])
    return f"{_format_markdown_table(scores)}\n{_format_markdown_table(measurements)}"


def _format_difference(first: Sequence[float], second: Sequence[float]) -> str:
    """Format the paired difference. A single seed gives no interval."""
    interval = estimate_paired_difference(first, second)
    bounds = f" ({interval.low:+.3f} to {interval.high:+.3f})" if len(first) > 1 else ""
    return f"{interval.mean:+.3f}{bounds}"


def _format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    return "".join([lines[0], "|---" * len(rows[0]) + "|\n", *lines[1:]])
