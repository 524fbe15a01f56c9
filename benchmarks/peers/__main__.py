"""Times GRPO steps of marl, verl and TRL on the same prompts, one trainer after another. Needs the `bench` extra."""

import argparse
import json
import math
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.harness import GPU, Row, create_temporary_directory, log_row, parse_arguments, print_report
from benchmarks.peers.job import Workload
from benchmarks.peers.runner import build_environment, measure_trainer
from benchmarks.peers.trainers import MARL_WARM_UP_STEPS, Trainer, list_learners, list_step_trainers
from benchmarks.peers.workloads import RANDOM_WORKLOADS, create_workload

OPTIONS = {
    "workload": {"choices": [*RANDOM_WORKLOADS, "nq"], "help": "by default `long` on a GPU or with --smoke, else `nq`"},
    "learners": {"action": "store_true", "help": "time only learner steps, against TRL's AsyncGRPOTrainer"},
    "only": {"default": "", "help": "a regular expression for the trainers to run, such as 'marl|verl, tuned$'"},
    "minutes": {"type": float, "default": 8.5 if GPU else math.inf, "help": "the time limit of the whole command"},
    "out": {"type": Path, "default": Path("runs/peers"), "help": "the directory for results.jsonl and the logs"},
    "verl-path": {"type": Path, "help": "a directory with verl and its dependencies, which only verl imports from"},
}
MAX_TRAINER_SHARE = 0.45
"""The largest fraction of the time limit that one trainer may take, so that one that hangs leaves time for others."""
MIN_TRAINER_SECONDS = 30
"""No trainer is started with less time left."""
SPARE_STEP_COUNT = 2
"""Batches after the timed ones, for the trainers that sample ahead."""


def iter_rows(
    trainers: Sequence[Trainer], workload: Workload, arguments: argparse.Namespace, cache_directory: Path
) -> Iterator[Row]:
    """Yield a row for each of `trainers`. The compiler caches start empty, so the first trainer starts cold."""
    limit_seconds = 60 * arguments.minutes
    deadline = psutil.Process().create_time() + limit_seconds
    for trainer in trainers:
        remaining_seconds = deadline - time.time()
        if remaining_seconds < MIN_TRAINER_SECONDS:
            yield {"trainer": trainer.name, "result": "no time left"}
            continue
        timeout_seconds = min(remaining_seconds, MAX_TRAINER_SHARE * limit_seconds)
        environment = build_environment(cache_directory, arguments.verl_path if trainer.family == "verl" else None)
        yield measure_trainer(trainer, workload, arguments.repeats, timeout_seconds, environment, arguments.out)


def compare_with_marl(rows: Sequence[Row], marl_name: str) -> Row:
    """Add each row's step time relative to that of `marl_name`, and return the ratio and name of the fastest peer."""
    timed_rows = [row for row in rows if "seconds" in row]
    marl_seconds = next((row["seconds"] for row in timed_rows if row["trainer"] == marl_name), None)
    if marl_seconds is None:
        return {"speedup": None}
    for row in timed_rows:
        row["times_marl"] = row["seconds"] / marl_seconds
    peer_rows = [row for row in timed_rows if not row["trainer"].startswith("marl")]
    best_row = min(peer_rows, key=lambda row: row["seconds"], default={})
    return {"speedup": best_row.get("times_marl"), "against": best_row.get("trainer")}


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=4, **OPTIONS)  # An even number: slow and quick steps can alternate.
    name = arguments.workload or ("long" if GPU or arguments.smoke else "nq")
    step_count = MARL_WARM_UP_STEPS + arguments.repeats + SPARE_STEP_COUNT
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = []
    with create_temporary_directory() as directory:
        workload = create_workload(name, step_count, arguments.smoke, arguments.nq, directory / "model")
        trainers = list_learners() if arguments.learners else list_step_trainers(workload)
        selected = [trainer for trainer in trainers if re.search(arguments.only, trainer.name)]
        if not selected:
            sys.exit(f"--only={arguments.only} matches none of: {'; '.join(trainer.name for trainer in trainers)}.")
        for row in iter_rows(selected, workload, arguments, directory / "caches"):
            rows.append(log_row(row))
            with (arguments.out / "results.jsonl").open("a") as file:
                file.write(json.dumps({"workload": name} | row) + "\n")
    summary = compare_with_marl(rows, trainers[0].name)
    title = f"Seconds per {'learner' if arguments.learners else 'GRPO'} step, workload {name}"
    print_report(title, rows, arguments.json, **summary)


if __name__ == "__main__":
    main()
