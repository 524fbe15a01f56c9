"""Command-line options, timers and report tables that the benchmarks share."""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich import box
from rich.console import Console
from rich.table import Table

from cluster.planning.placement import cpu_has_bfloat16
from cluster.runtime.launcher import DEFAULT_ACTOR_ENVIRONMENT

GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if GPU or cpu_has_bfloat16() else "float32"
Row = dict[str, Any]


def parse_arguments(description: str | None, repeats: int, **extra_options: str | Row) -> argparse.Namespace:
    """Parse the common options and `extra_options`, each given by its help text or by `add_argument`'s keywords.

    It first re-executes the process with the allocator settings of marl's actors, so that baselines have them too.
    """
    # A baseline is one process, whose threads gain by spinning.
    missing = {
        name: value for name, value in DEFAULT_ACTOR_ENVIRONMENT.items() if name not in (*os.environ, "GOMP_SPINCOUNT")
    }
    if missing:
        os.execve(sys.executable, sys.orig_argv, os.environ | missing)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="end with a line of JSON that holds `speedup`")
    parser.add_argument("--repeats", type=int, default=repeats, help="timed repeats, after a warm-up")
    parser.add_argument("--smoke", action="store_true", help="a tiny random model: checks the code, measures nothing")
    parser.add_argument(
        "--nq", type=Path, default=Path("../shared/data/nq/nq-open-oracle.jsonl.gz"), help="questions with passages"
    )
    for name, option in extra_options.items():
        parser.add_argument(f"--{name}", **({"help": option} if isinstance(option, str) else option))
    return parser.parse_args()


@contextlib.contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="marl-benchmark-") as directory:
        yield Path(directory)


@contextlib.contextmanager
def init_single_rank() -> Iterator[None]:
    """Initialize a torch.distributed process group of one rank for the duration of the block."""
    dist.init_process_group("cpu:gloo,cuda:nccl" if GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def read_clock() -> float:
    """Return a monotonic time in seconds, after any queued GPU work has finished."""
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function: Callable[[], Any]) -> float:
    """Return the time that one call of `function` takes."""
    start = read_clock()
    function()
    return read_clock() - start


def summarize_timings(times: Sequence[float]) -> Row:
    """Return the mean, minimum and maximum of `times`, as columns of a report."""
    return {"seconds": statistics.mean(times), "min": min(times), "max": max(times)}


def log_row(row: Row) -> Row:
    """Print `row` to standard error at once, so that a command that fails or is stopped later keeps it. Return it."""
    print(json.dumps(row), file=sys.stderr, flush=True)
    return row


def print_report(title: str, rows: Sequence[Row], as_json: bool, **summary: Any) -> None:
    """Print `rows` as a table, then `summary`. With `as_json`, also print both as one line of JSON."""
    hardware = torch.cuda.get_device_name() if GPU else f"{os.cpu_count()} CPU cores"
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(*(name.replace("_", " ") for name in columns), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(_format_cell(row.get(name)) for name in columns))
    console = Console(width=180, markup=False, highlight=False)
    console.print(f"{title} ({hardware}, {DTYPE}, torch {torch.__version__})", table)
    console.print(", ".join(f"{name.replace('_', ' ')}: {_format_cell(value)}" for name, value in summary.items()))
    if as_json:
        print(json.dumps({**summary, "hardware": hardware, "rows": rows}))


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)
