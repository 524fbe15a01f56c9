"""Trains every arm on every seed, and rewrites the tables as seeds finish. The same command resumes."""

import argparse
import functools
import itertools
import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.claims.experiments import EXPERIMENTS
from benchmarks.claims.report import format_tables
from benchmarks.claims.runner import SeedResults, run_pilot, run_seed
from benchmarks.claims.warm_start import EXAMPLE_COUNT, create_warm_model
from marl.system.atomic_write import write_text_atomically


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="settings for every arm")
    parser.add_argument("--out", type=Path, default=Path("runs/claims"))
    parser.add_argument("--seeds", type=int, default=8, help="the number of seeds, from 0")
    parser.add_argument("--jobs", type=int, default=2, help="the number of concurrent seeds; each needs a core")
    parser.add_argument("--examples", type=int, default=EXAMPLE_COUNT, help="the number of demonstrated questions")
    parser.add_argument("--pilot", action="store_true", help="only check that each task can be learned")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.jobs, arguments.examples) < 1:
        parser.error("--seeds, --jobs and --examples must be at least 1")
    output_directory = arguments.out.resolve()
    model = create_warm_model(output_directory / "warm-start", arguments.examples)
    if arguments.pilot:
        run_pilot(model, output_directory / "pilot", arguments.overrides)
        return
    run_arms = functools.partial(run_seed, model, output_directory, arguments.overrides)
    results: list[SeedResults] = []
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as executor:
        # A queued seed would start even after an interrupt, so no more seeds are submitted than can run.
        for seeds in itertools.batched(range(arguments.seeds), arguments.jobs):
            results += executor.map(run_arms, seeds)
            write_text_atomically(output_directory / "claims.json", json.dumps(results, indent=1) + "\n")
            write_text_atomically(output_directory / "claims.md", format_report(results))
    print(format_report(results))


def format_report(results: Sequence[SeedResults]) -> str:
    """Return the tables of each experiment over the seeds in `results`."""
    sections = []
    for experiment in EXPERIMENTS:
        tables = format_tables({arm: [seed_results[arm] for seed_results in results] for arm in experiment.arms})
        sections.append(f"## The {experiment.name} task, seeds 0 to {len(results) - 1}\n\n{tables}")
    return "\n".join(sections)


if __name__ == "__main__":
    main()
