"""Runs one trainer in a subprocess until it has finished the timed steps, and summarizes them."""

import os
import re
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.processes import Part, run_part
from benchmarks.harness import GPU, Row, create_temporary_directory, summarize_timings
from benchmarks.peers.job import Job, Workload
from benchmarks.peers.trainers import MARL_WARM_UP_STEPS, Trainer

TRAINER_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "VLLM_HOST_IP": "127.0.0.1",  # Otherwise vLLM finds its address by opening a socket to a public DNS server.
    "PYTHONUNBUFFERED": "1",
}
"""Set when a trainer's process starts, and so before it imports a library that would send telemetry."""
COMPILER_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")
METRIC_NAMES = {
    "seconds": ("seconds", "timing_s/step"),
    "prompt_tokens": ("prompt_tokens", "agent/prompt_tokens", "prompt_length/mean"),
    "reply_tokens": ("reply_tokens", "agent/reply_tokens", "response_length/mean"),
    "learner_seconds": ("time/learn", "timing_s/update_actor"),
    "paused_seconds": ("time/paused", "timing_s/update_weights"),
    "switch_seconds": ("time/switch",),
    "grad_norm": ("grad_norm", "actor/grad_norm"),
}
"""Each column's names in the trainers' metrics."""


def build_environment(cache_directory: Path, import_directory: Path | None) -> dict[str, str]:
    """Return a trainer's environment, with its compiler caches in `cache_directory`."""
    environment = os.environ | TRAINER_ENVIRONMENT
    environment |= {name: str(cache_directory / name) for name in COMPILER_CACHE_VARIABLES}
    environment.pop("TOKENIZERS_PARALLELISM", None)  # Each trainer has its own default.
    if import_directory:
        import_paths = [str(import_directory.resolve()), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    return environment


def measure_trainer(
    trainer: Trainer,
    workload: Workload,
    repeats: int,
    timeout_seconds: float,
    environment: Mapping[str, str],
    log_directory: Path,
) -> Row:
    """Time `repeats` steps of `trainer` after its warm-up. If it fails or times out, its finished steps still count.

    The trainer is killed after those steps, so each of them overlaps the sampling of later ones as in a long run.
    """
    step_count = trainer.warm_up_steps + repeats
    with create_temporary_directory() as directory:
        first_step = MARL_WARM_UP_STEPS - trainer.warm_up_steps
        job = Job(workload, trainer.settings, first_step, int(GPU), str(directory / "run"))
        job.metrics_path.parent.mkdir()
        job.save(directory / "job.json")
        part = Part(
            re.sub(r"\W+", "-", f"{workload.name} {trainer.name}"),
            [sys.executable, "-m", f"benchmarks.peers.{trainer.module}", str(directory / "job.json")],
            timeout_seconds,
            job.metrics_path,
            step_count,
            environment,
        )
        result = run_part(part, log_directory)
        steps = job.read_metrics()[trainer.warm_up_steps : step_count]
    row = {"trainer": trainer.name, "result": result.status, "first_step": result.first_progress_seconds}
    if result.status == "fail":
        row["error"] = result.read_last_log_line()
    return row | summarize_steps([step.get("data", step) for step in steps])  # verl nests its metrics.


def summarize_steps(steps: list[dict[str, Any]]) -> Row:
    """Return the number of `steps`, and the mean of each column of `METRIC_NAMES` that they have."""
    row: Row = {"steps": len(steps)}
    for column, names in METRIC_NAMES.items():
        values = [step[name] for step in steps for name in names if step.get(name) is not None]
        if values:
            row |= summarize_timings(values) if column == "seconds" else {column: statistics.mean(values)}
    return row
