"""Measures time-sharing on one GPU, with MARS on random models. Each check ends within --seconds.

`speed` runs the one-GPU recipe at its full size, time-shared and then with a fixed split.
`memory` runs the recipes for a 24 GiB GPU, while another process occupies the rest of the GPU's memory.
"""

import argparse
import contextlib
import json
import re
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.mars import REHEARSAL_SETTINGS, build_mars_command, build_model_part, run_mars
from benchmarks.gpu_check.report import build_part_row, build_step_row, read_peak_gpu_gib, run_side_by_side
from benchmarks.harness import GPU, Row, create_temporary_directory, print_report

MEMORY_CAP_GIB = 24
BUILD_TIMEOUT_SECONDS = 120
COLD_START_WEIGHT = 1.3
"""The share of the time that the first run gets, relative to a later one, which finds compiled kernels in the cache."""


@dataclass(frozen=True)
class Case:
    """One training run."""

    name: str
    recipe: str
    shape: str
    settings: dict[str, Any]


CAPPED_SETTINGS = {"cluster.gpu_memory": MEMORY_CAP_GIB, "train.questions": 8}
CHECKS = {
    "speed": [
        Case("time-shared", "mars-qwen3-1.7b", "1.7b", {"cluster.time_sharing": "true"}),
        Case("fixed-split", "mars-qwen3-1.7b", "1.7b", {"cluster.time_sharing": "false"}),
    ],
    "memory": [
        Case("full-0.6b", "mars-qwen3-0.6b", "0.6b", CAPPED_SETTINGS),
        Case("lora-4b", "mars-qwen3-4b-lora", "4b", CAPPED_SETTINGS),
    ],
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--data", default="encyclopedia", help="a file of questions with passages")
    parser.add_argument("--out", type=Path, default=Path("runs/time-sharing"), help="the directory for the results")
    parser.add_argument("--only", default="", help="a regular expression for the runs, such as 'fixed-split'")
    parser.add_argument("--steps", type=int, default=3, help="the training steps of each run")
    parser.add_argument("--seconds", type=float, default=510, help="the time limit of the whole check")
    parser.add_argument("--rehearse", action="store_true", help="run on a CPU, with a tiny model")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of every run")
    return parser.parse_args()


@contextlib.contextmanager
def limit_free_gpu_memory(free_gib: float) -> Iterator[float]:
    """Occupy all but `free_gib` of the GPU's memory during the block, and yield the GiB that are then in use."""
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    reservation = torch.empty(max(0, free_bytes - int(free_gib * 2**30)), dtype=torch.uint8, device="cuda")
    try:
        yield (total_bytes - torch.cuda.mem_get_info()[0]) / 2**30
    finally:
        del reservation
        torch.cuda.empty_cache()


def run_case(case: Case, arguments: argparse.Namespace, model_directory: Path, timeout_seconds: float) -> Row:
    """Train for `--steps` or until the timeout, print the finished steps, and return the run's summary."""
    settings = {"train.steps": arguments.steps} | case.settings
    if arguments.rehearse:  # On a CPU, time-sharing is never selected automatically.
        settings = {"cluster.time_sharing": "true"} | settings | REHEARSAL_SETTINGS
    command = build_mars_command(case.recipe, arguments.data, model_directory, settings, arguments.set)
    memory_gib = settings.get("cluster.gpu_memory")
    with limit_free_gpu_memory(memory_gib) if GPU and memory_gib else contextlib.nullcontext(0) as occupied_gib:
        run_directory = model_directory.with_name(case.name)
        result, steps = run_mars(case.name, command, timeout_seconds, run_directory, arguments.out, arguments.steps)
    step_rows = [build_step_row(step) for step in steps]
    print_report(f"{case.name}: steps, in seconds", step_rows, as_json=False)
    peak_gib = read_peak_gpu_gib(arguments.out / f"{case.name}-gpu.csv")
    return build_part_row(result, peak_gib and peak_gib - occupied_gib, steps) | {
        "steps": len(steps),
        "seconds_per_step": statistics.mean(row["seconds"] for row in step_rows) if steps else None,
    }


def compute_speedup(rows: Sequence[Row]) -> float | None:
    """Return the fixed split's mean step time over that of time-sharing, or None unless both runs finished.

    A step also samples for the next one, so only a whole run's mean counts each episode exactly once.
    """
    seconds = {row["part"]: row["seconds_per_step"] for row in rows if row["result"] == "pass"}
    if not seconds.keys() >= {"time-shared", "fixed-split"}:
        return None
    return seconds["fixed-split"] / seconds["time-shared"]


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    if arguments.rehearse == GPU:
        sys.exit("--rehearse is for machines without a GPU." if GPU else "torch finds no GPU. See --rehearse.")
    cases = [case for case in CHECKS[arguments.check] if re.search(arguments.only, case.name)]
    if not cases:
        names = " and ".join(case.name for case in CHECKS[arguments.check])
        sys.exit(f"--only={arguments.only} matches no run. The runs are {names}.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    with create_temporary_directory() as directory:
        shapes = ["tiny" if arguments.rehearse else case.shape for case in cases]
        parts = [
            build_model_part(arguments.data, directory / shape, shape, BUILD_TIMEOUT_SECONDS) for shape in {*shapes}
        ]
        for result in run_side_by_side(parts, arguments.out / "build-gpu.csv"):
            if result.status != "pass":
                sys.exit(f"{result.name} ended with the status {result.status}. See {result.log_path}.")
        for index, (case, shape) in enumerate(zip(cases, shapes, strict=True)):
            weight = 1 if index else COLD_START_WEIGHT
            timeout_seconds = (deadline - time.monotonic()) * weight / (weight + len(cases) - index - 1)
            rows.append(run_case(case, arguments, directory / shape, timeout_seconds))
            (arguments.out / f"{arguments.check}.json").write_text(json.dumps(rows))
    summary = {"speedup": compute_speedup(rows)} if arguments.check == "speed" else {"memory_cap_GiB": MEMORY_CAP_GIB}
    print_report("Rehearsal" if arguments.rehearse else "Time-sharing", rows, False, **summary, logs=arguments.out)
    sys.exit(0 if all(row["result"] == "pass" for row in rows) else 1)


if __name__ == "__main__":
    main()
