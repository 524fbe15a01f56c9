"""A pod's preStop hook: `drain.py PID`, where PID is the container's first process.

Kubernetes signals only that process, Ray, which would kill the driver and the learner before they save a checkpoint.
This hook sends SIGTERM to the driver, and blocks until its actors exit or the grace period ends.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

RAY_SYSTEM_PROCESSES = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent")


def drain_container(root: psutil.Process) -> None:
    """Send SIGTERM to each training driver under `root`, and wait until no driver or actor is left."""
    for process, words in _iter_command_lines(root):
        if _is_driver(words):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
    while any(_is_driver(words) or _is_actor(words) for _, words in _iter_command_lines(root)):
        time.sleep(0.2)


def _iter_command_lines(root: psutil.Process) -> Iterator[tuple[psutil.Process, list[str]]]:
    for child in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            yield child, child.cmdline()


def _is_driver(words: list[str]) -> bool:
    return any(Path(first).name == "marl" and second == "train" for first, second in itertools.pairwise(words))


def _is_actor(words: list[str]) -> bool:
    return bool(words) and words[0].startswith("ray::") and not words[0].startswith(RAY_SYSTEM_PROCESSES)


if __name__ == "__main__":
    drain_container(psutil.Process(int(sys.argv[1])))
