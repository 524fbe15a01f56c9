"""Measures the CPU time of features through each interface, on an input and on one ten times as large."""

import contextlib
import gc
import io
import itertools
import re
import statistics
import sys

from benchmarks.features import data, rollouts, scoring, training
from benchmarks.features.cpu_clock import measure_cpu_seconds
from benchmarks.features.feature import Feature
from benchmarks.harness import Row, create_temporary_directory, log_row, parse_arguments, print_report
from cluster.runtime.connection import start_local_ray

FEATURES = [*data.FEATURES, *scoring.FEATURES, *rollouts.FEATURES, *training.FEATURES]


def measure_feature(feature: Feature, repeats: int, smoke: bool) -> Row:
    """Return the mean CPU seconds of each of the feature's interfaces at both sizes, or with `smoke` at the first."""
    row: Row = {"feature": feature.name, "input": f"{feature.size:,} {feature.unit}"}
    if feature.context is not start_local_ray:  # A warm-up imports modules, which new actors would import again.
        measure_interfaces(feature, feature.size // 2)
    for suffix, factor in [("", 1)] if smoke else [("", 1), (" x10", 10)]:
        results = [measure_interfaces(feature, factor * feature.size) for _ in range(repeats)]
        row |= {name + suffix: statistics.mean(result[name] for result in results) for name in results[0]}
    return row


def measure_interfaces(feature: Feature, size: int) -> dict[str, float]:
    with create_temporary_directory() as directory, contextlib.redirect_stderr(io.StringIO()):
        return {interface: measure_cpu_seconds(call) for interface, call in feature.prepare(directory, size).items()}


def main() -> None:
    only = {"default": "", "help": "a regular expression for the features to time, such as 'score|compare'"}
    arguments = parse_arguments(__doc__, repeats=1, only=only)
    selected = [feature for feature in FEATURES if re.search(arguments.only, feature.name)]
    if not selected:
        sys.exit(f"--only={arguments.only} matches none of: {'; '.join(feature.name for feature in FEATURES)}.")
    gc.freeze()  # The collector would otherwise traverse torch's objects, which most commands never import.
    rows = []
    for context, features in itertools.groupby(selected, lambda feature: feature.context):
        with context():
            rows += [log_row(measure_feature(feature, arguments.repeats, arguments.smoke)) for feature in features]
    print_report("CPU seconds", rows, arguments.json, speedup=None)


if __name__ == "__main__":
    main()
