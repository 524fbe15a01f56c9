"""Samples the GPU's memory while parts run, and summarizes their results as table rows."""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_check.processes import Part, PartResult, run_part
from benchmarks.harness import GPU, Row
from marl.records import Metrics

CORES_PER_PART = 2
STEP_COLUMNS = {
    "step": "step",
    "seconds": "seconds",
    "rollout_wait": "time/wait",
    "switch": "time/switch",
    "pack": "time/pack",
    "learn": "time/learn",
    "weight_sync": "time/sync",
    "paused": "time/paused",
    "sampled_tokens": "tokens/sampled",
    "learned_tokens": "tokens/learned",
    "mfu": "mfu",
    "logprob_gap": "logprob_gap",
}


@contextlib.contextmanager
def record_gpu_usage(path: Path) -> Iterator[None]:
    """Write each GPU's used memory in MiB and its utilization in percent to the CSV file `path`, twice a second."""
    query = ["--query-gpu=memory.used,utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=500"]
    with path.open("w") as file, subprocess.Popen(["nvidia-smi", *query], stdout=file) as process:
        try:
            yield
        finally:
            process.terminate()


def run_side_by_side(parts: Sequence[Part], usage_path: Path) -> list[PartResult]:
    """Run `parts` concurrently, as far as there are cores, and record the GPU's usage in `usage_path`."""
    concurrency = max(1, len(os.sched_getaffinity(0)) // CORES_PER_PART)
    with record_gpu_usage(usage_path) if GPU else contextlib.nullcontext(), ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(functools.partial(run_part, log_directory=usage_path.parent), parts))


def read_peak_gpu_gib(path: Path) -> float | None:
    """Return the highest memory use that `record_gpu_usage` wrote to `path`, or None without samples."""
    samples_mib = re.findall(r"(?m)^(\d+),", path.read_text()) if path.exists() else []
    return max((int(sample) / 1024 for sample in samples_mib), default=None)


def build_part_row(result: PartResult, peak_gpu_gib: float | None, steps: Sequence[Metrics] = ()) -> Row:
    """Summarize a part. Its start-up is the time from its launch until its first step began."""
    row = {
        "part": result.name,
        "result": result.status,
        "seconds": result.elapsed_seconds,
        "start-up": None,
        "peak_host_GiB": result.peak_host_bytes / 2**30,
        "peak_GPU_GiB": peak_gpu_gib,
        "last_log_line": result.read_last_log_line(),
    }
    if steps and result.first_progress_seconds is not None:
        row["start-up"] = result.first_progress_seconds - steps[0]["seconds"]
    return row


def build_step_row(metrics: Mapping[str, float | None]) -> Row:
    return {column: metrics.get(name) for column, name in STEP_COLUMNS.items()}
