"""Runs one part of a check or a benchmark as a subprocess, with a timeout, a log file and memory sampling."""

import contextlib
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    timeout_seconds: float
    progress_file: Path | None = None
    """A file whose first write marks the end of the part's first step."""
    step_limit: int | None = None
    """The part passes, and is killed, once `progress_file` has this many lines."""
    environment: Mapping[str, str] | None = None


@dataclass(frozen=True)
class PartResult:
    name: str
    status: Literal["pass", "fail", "timeout"]
    elapsed_seconds: float
    peak_host_bytes: int
    """The resident set sizes of the part's processes, summed. Shared pages count once for each process."""
    first_progress_seconds: float | None
    log_path: Path

    def read_last_log_line(self) -> str:
        return (self.log_path.read_text(errors="replace").strip().splitlines() or [""])[-1][:80]


def run_part(part: Part, log_directory: Path) -> PartResult:
    """Run `part` until it exits or times out, then kill every process that it started."""
    log_path = log_directory / f"{part.name}.log"
    start = time.monotonic()
    descendants: set[psutil.Process] = set()
    peak_host_bytes = 0
    first_progress_seconds = None
    has_reached_limit = False
    with log_path.open("w") as log:
        process = psutil.Popen(
            part.command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT, env=part.environment
        )
    try:
        while process.poll() is None and time.monotonic() - start < part.timeout_seconds:
            # Accumulated, since a crashed parent's children are reparented and would keep their GPU memory.
            descendants.update(_list_descendants(process))
            peak_host_bytes = max(peak_host_bytes, sum(map(_get_resident_bytes, [process, *descendants])))
            step_count = _count_lines(part.progress_file)
            if first_progress_seconds is None and step_count:
                first_progress_seconds = time.monotonic() - start
            has_reached_limit = part.step_limit is not None and step_count >= part.step_limit
            if has_reached_limit:
                break
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(POLL_SECONDS)
        exit_code = 0 if has_reached_limit else process.poll()
    finally:
        for remaining in {process, *descendants, *_list_descendants(process)}:
            with contextlib.suppress(psutil.NoSuchProcess):
                remaining.kill()
        process.wait()
    status: Literal["pass", "fail", "timeout"] = "timeout" if exit_code is None else "fail" if exit_code else "pass"
    return PartResult(part.name, status, time.monotonic() - start, peak_host_bytes, first_progress_seconds, log_path)


def _list_descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def _get_resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


def _count_lines(path: Path | None) -> int:
    return path.read_bytes().count(b"\n") if path and path.exists() else 0
