"""The number of CPU cores available to this process."""

import contextlib
import os
import sys
from pathlib import Path


def get_cpu_count() -> int:
    """Return the number of cores that this process may use, given its CPU affinity and its cgroup quota.

    Ignoring a container's quota would oversubscribe the CPU, so that sandboxed code times out while it waits for one.
    """
    cpu_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpu_count = min(cpu_count, max(1, quota // period))
    return cpu_count
