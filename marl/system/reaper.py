"""A process that kills sessions and deletes directories when its parent exits, even if SIGKILL ended the parent.

It runs this file as a script, so the file imports only the standard library.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Self

POLL_SECONDS = 0.02
KILL_TIMEOUT_SECONDS = 5


class Reaper:
    """A context manager that cleans up what was added to it, when the block or this process ends."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # A signal to this process's group must not reach it.
        )

    def add_session(self, session_id: int) -> None:
        """Kill every process of the session at the end. This requires Linux."""
        self._send_line(json.dumps({"session": session_id}))

    def add_directory(self, path: Path) -> None:
        """Delete `path` at the end, if it exists then."""
        self._send_line(json.dumps({"directory": str(path)}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._send_line("")  # Closing the pipe is not enough if a forked child of this process has inherited it.
        self._process.communicate()

    def _send_line(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())


def run_reaper() -> None:
    """Read requests from stdin until an empty line or the end of the file, and then carry them out."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    requests = [json.loads(line) for line in iter(lambda: sys.stdin.readline().strip(), "")]
    session_ids = {request["session"] for request in requests if "session" in request}
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    # A process may fork before it is killed, so this repeats until none is left.
    while session_ids and _kill_sessions(session_ids) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    for request in requests:
        if "directory" in request:
            shutil.rmtree(request["directory"], ignore_errors=True)


def _kill_sessions(session_ids: set[int]) -> int:
    """Send SIGKILL to each live process in the sessions, and return their number."""
    killed_count = 0
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):  # The process has exited.
            state, _, _, session_id, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
            if int(session_id) in session_ids and state != b"Z":
                os.kill(int(path.name), signal.SIGKILL)
                killed_count += 1
    return killed_count


if __name__ == "__main__":
    run_reaper()
