"""Measures the CPU time of this process and of its descendants, such as Ray's actors."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

POLL_SECONDS = 0.2
"""A process that exits loses at most this much of its time. Ray's workers are not counted in their parent's times."""


def measure_cpu_seconds(function: Callable[[], Any]) -> float:
    """Return the CPU time that this process and its descendants use during one call of `function`."""
    initial_seconds = _read_descendant_seconds()
    latest_seconds = dict(initial_seconds)
    has_returned = threading.Event()

    def poll_descendants() -> float:
        while not has_returned.wait(POLL_SECONDS):
            latest_seconds.update(_read_descendant_seconds())
        return time.thread_time()

    start = time.process_time()
    with ThreadPoolExecutor(1) as thread:
        polling_seconds = thread.submit(poll_descendants)
        try:
            function()
        finally:
            has_returned.set()
    own_seconds = time.process_time() - start - polling_seconds.result()
    latest_seconds.update(_read_descendant_seconds())
    return own_seconds + sum(latest_seconds.values()) - sum(initial_seconds.values())


def _read_descendant_seconds() -> dict[psutil.Process, float]:
    seconds = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds[process] = times.user + times.system
    return seconds
