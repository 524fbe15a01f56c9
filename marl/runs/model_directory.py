"""The temporary directory into which `eval`, `ask` and `serve` export a checkpoint's weights."""

import contextlib
import fcntl
import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from marl.system.reaper import Reaper


@contextlib.contextmanager
def open_model_directory(run_path: Path) -> Iterator[Path]:
    """Yield a new directory, which is deleted when the block or this process ends.

    If every process of a command was killed at once, the next command on that host deletes its directory.
    """
    # The run directory is preferred, because it is on storage that every node can read.
    parent_directory = run_path if os.access(run_path, os.W_OK) else Path(tempfile.gettempdir())
    prefix = f".model-{socket.gethostname()}@"  # Some file systems lock only within one host.
    for path in parent_directory.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError):
            if any(path.iterdir()):  # An empty one may not have been locked yet.
                with _lock_directory(path):
                    shutil.rmtree(path)
    with contextlib.ExitStack() as stack:
        reaper = stack.enter_context(Reaper())
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=prefix, dir=parent_directory)))
        reaper.add_directory(path)
        with contextlib.suppress(OSError):  # The file system does not support locks.
            stack.enter_context(_lock_directory(path))
        yield path


@contextlib.contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    """Lock `path` during the block. Raise OSError if it is already locked."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
