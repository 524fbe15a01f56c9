"""Reduces a CPU engine's threads while other processes use the cores."""

import os
import time

import psutil
import torch

MAX_LIMITED_TOKENS = 256
"""The operations of a larger forward pass are long enough to lose little to a preempted thread."""
MEASUREMENT_SECONDS = 0.25
MIN_AVAILABLE_FRACTION = 0.75
"""The engine halves its threads if fewer cores than this fraction of them are left by other processes."""


class ThreadLimiter:
    """Chooses the thread count of each forward pass, from the recent CPU time of all other processes.

    A small pass is hundreds of short parallel operations. With more threads than free cores, each of them waits for a
    thread that is not running.
    """

    def __init__(self) -> None:
        self._max_thread_count = torch.get_num_threads()
        self._is_contended = False
        self._start_time = time.monotonic()
        self._start_other_seconds = _read_other_cpu_seconds()

    def set_thread_count(self, token_count: int) -> None:
        """Set torch's thread count for a pass of `token_count` tokens. Call it in the thread that runs the model."""
        if time.monotonic() - self._start_time >= MEASUREMENT_SECONDS:
            self._measure_contention()
        is_limited = self._is_contended and token_count <= MAX_LIMITED_TOKENS
        thread_count = max(1, self._max_thread_count // 2) if is_limited else self._max_thread_count
        if thread_count != torch.get_num_threads():  # Setting it also clears oneDNN's kernel cache.
            torch.set_num_threads(thread_count)

    def _measure_contention(self) -> None:
        end_time = time.monotonic()
        other_seconds = _read_other_cpu_seconds()
        busy_core_count = (other_seconds - self._start_other_seconds) / (end_time - self._start_time)
        available_core_count = (os.cpu_count() or 1) - busy_core_count
        self._is_contended = available_core_count < MIN_AVAILABLE_FRACTION * self._max_thread_count
        self._start_time = end_time
        self._start_other_seconds = other_seconds


def _read_other_cpu_seconds() -> float:
    """Return the CPU time that the machine has spent on anything but this process."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system - time.process_time()
