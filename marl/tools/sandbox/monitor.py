"""Collects a sandboxed program's output, and enforces its limits on time, output and total memory."""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from dataclasses import dataclass

import psutil

MEMORY_POLL_SECONDS = 0.1
"""Memory is polled because a cgroup, which the kernel would enforce, needs privileges that most clusters withhold."""


@dataclass(frozen=True)
class ExecutionResult:
    """The output and exit status of one sandboxed program."""

    output: str
    """Standard output, followed by standard error if the program failed."""
    exit_code: int
    timed_out: bool
    output_limit_exceeded: bool = False
    memory_limit_exceeded: bool = False


def monitor_process(
    process: subprocess.Popen[bytes], timeout_seconds: float, max_output_bytes: int, max_memory_bytes: int
) -> ExecutionResult:
    """Read the output of `process` until its pipes close, and kill it if it exceeds a limit.

    bubblewrap keeps the pipes open until it exits, and the program's child processes are killed when it does.
    """
    assert process.stdout and process.stderr
    stdout = bytearray()
    stderr = bytearray()
    deadline = time.monotonic() + timeout_seconds
    next_poll_time = time.monotonic() + MEMORY_POLL_SECONDS
    timed_out = output_limit_exceeded = memory_limit_exceeded = is_killed = False
    with selectors.PollSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ, stdout)
        selector.register(process.stderr, selectors.EVENT_READ, stderr)
        while selector.get_map():
            for pipe, _ in selector.select(None if is_killed else min(deadline, next_poll_time) - time.monotonic()):
                if chunk := os.read(pipe.fd, 2**16):
                    pipe.data.extend(chunk)
                else:
                    selector.unregister(pipe.fd)
            if selector.get_map() and not is_killed:
                timed_out = time.monotonic() >= deadline
                output_limit_exceeded = len(stdout) + len(stderr) > max_output_bytes
                if time.monotonic() >= next_poll_time:
                    memory_limit_exceeded = _exceeds_memory_limit(process.pid, max_memory_bytes)
                    next_poll_time = time.monotonic() + MEMORY_POLL_SECONDS
                if timed_out or output_limit_exceeded or memory_limit_exceeded:
                    os.killpg(process.pid, signal.SIGKILL)
                    is_killed = True
    process.wait()
    exit_code = -signal.SIGKILL.value if is_killed else process.returncode
    output = stdout + stderr if exit_code else stdout
    text = output[:max_output_bytes].decode(errors="replace")
    return ExecutionResult(text, exit_code, timed_out, output_limit_exceeded, memory_limit_exceeded)


def _exceeds_memory_limit(process_id: int, max_bytes: int) -> bool:
    """Return whether the descendants of `process_id` together hold more than `max_bytes`, sharing counted once."""
    sizes = {}
    for process in psutil.Process(process_id).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes[process] = process.memory_info().rss
    if sum(sizes.values()) <= max_bytes:
        return False
    for process in sizes:  # The proportional size is slower to read, and a process may forbid reading it.
        with contextlib.suppress(psutil.Error):
            sizes[process] = process.memory_full_info().pss
    return sum(sizes.values()) > max_bytes
