"""Communication with a running driver through two files in the run directory: `status.json` and `scale.json`."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from marl.errors import UserError
from marl.runs.run_directory import RunDirectory
from marl.system.atomic_write import write_text_atomically

STATUS_FILE_NAME = "status.json"
SCALE_FILE_NAME = "scale.json"
HEARTBEAT_SECONDS = 10
"""A driver writes its status this often even if nothing has changed."""
HEARTBEAT_TIMEOUT_SECONDS = 60
"""A driver counts as lost after this long without a status update. On another machine, its PID cannot be checked."""


def write_status(run: RunDirectory, state: str, **details: Any) -> None:
    """Write `state` and `details` to `status.json`, with the current time and this process's host and PID."""
    status = {"state": state, "time": time.time(), "host": socket.gethostname(), "pid": os.getpid(), **details}
    with contextlib.suppress(OSError):  # A full disk is reported when data that matters cannot be saved.
        write_text_atomically(run.path / STATUS_FILE_NAME, json.dumps(status))


@contextlib.contextmanager
def track_status(run: RunDirectory) -> Iterator[None]:
    """Write the state `running` on entry, and `finished`, `failed` or `stopped` on exit."""
    write_status(run, "running")
    try:
        yield
    except Exception as error:
        write_status(run, "failed", error=str(error) if isinstance(error, UserError) else type(error).__name__)
        raise
    except BaseException:
        write_status(run, "stopped")
        raise
    write_status(run, "finished")


def read_status(run: RunDirectory) -> dict[str, Any]:
    """Return the driver's latest status.

    Its `state` is `running`, `finished`, `stopped`, `failed`, or `lost` if the driver exited without updating it.
    """
    status = _read_optional_json(run.path / STATUS_FILE_NAME) or {"state": "lost"}
    if status["state"] == "running":
        has_exited = status["host"] == socket.gethostname() and not psutil.pid_exists(status["pid"])
        if has_exited or time.time() - status["time"] > HEARTBEAT_TIMEOUT_SECONDS:
            return {"state": "lost"}
    return status


def read_pool_size_overrides(run: RunDirectory) -> dict[str, int]:
    """Return the replica counts that `marl scale` has set, by pool name. They persist across restarts."""
    return _read_optional_json(run.path / SCALE_FILE_NAME)


def write_pool_size_override(run: RunDirectory, pool: str, size: int | None) -> None:
    """Set the replica count of `pool`, or remove its override if `size` is None."""
    sizes = read_pool_size_overrides(run) | {pool: size}
    overrides = {name: replica_count for name, replica_count in sizes.items() if replica_count}
    write_text_atomically(run.path / SCALE_FILE_NAME, json.dumps(overrides))


def _read_optional_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file cannot be opened."""
    try:
        return json.loads(path.read_bytes())
    except OSError:
        return {}
