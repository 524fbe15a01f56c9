"""Runs MARS on a random model as a part of a check."""

import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.processes import Part, PartResult
from benchmarks.gpu_check.report import run_side_by_side
from benchmarks.harness import GPU
from marl.records import Metrics
from marl.runs.run_directory import RunDirectory

REHEARSAL_SETTINGS = {"train.questions": 2, "train.episodes": 2}


def build_model_part(corpus: str, model_directory: Path, shape: str, timeout_seconds: float) -> Part:
    """Return the part that saves a random model of `shape`, which is a key of `benchmarks.gpu_check.model.SHAPES`."""
    command = [sys.executable, "-m", "benchmarks.gpu_check.model", corpus, str(model_directory), f"--shape={shape}"]
    return Part(f"build-{model_directory.name}", command, timeout_seconds)


def build_mars_command(
    recipe: str, corpus: str, model_directory: Path, settings: Mapping[str, Any], overrides: Sequence[str]
) -> list[str]:
    """Return `marl train` on `recipe`, with `settings` and then the command line's `overrides`.

    A random model cannot call tools or answer, so its turns are prefilled and its reward is a hash.
    """
    settings = {
        "model": model_directory,
        "data.train": corpus,
        "search.corpus": corpus,
        "data.eval_limit": 0,
        "options.prefill": json.dumps(["Search:", "Search:", "Answer:"]),
        "reward": "benchmarks.rewards:compute_hash_reward",
        "cluster.gpus": int(GPU),
        **settings,
    }
    arguments = [f"{key}={value}" for key, value in settings.items()]
    return [sys.executable, "-m", "marl", "train", recipe, *arguments, *overrides]


def run_mars(
    name: str,
    command: Sequence[str],
    timeout_seconds: float,
    run_directory: Path,
    output_directory: Path,
    step_limit: int | None = None,
) -> tuple[PartResult, list[Metrics]]:
    """Run `command`, or only its first `step_limit` steps, and return its result and the metrics of each step.

    Its logs, its metrics and the GPU's usage are kept in `output_directory`, in files that start with `name`.
    """
    command = [*command, f"run.dir={run_directory}"]
    part = Part(name, command, timeout_seconds, run_directory / "metrics.jsonl", step_limit)
    try:
        (result,) = run_side_by_side([part], output_directory / f"{name}-gpu.csv")
    finally:
        for path in [*run_directory.glob("logs/*"), *run_directory.glob("metrics.jsonl")]:
            shutil.copy(path, output_directory / f"{name}-{path.name}")
    return result, RunDirectory(run_directory).read_metrics()
