"""Log files of actor processes."""

import os
import sys
from pathlib import Path


def redirect_output(log_path: Path | None) -> None:
    """Append the stdout and stderr of this process and its future children to `log_path`.

    Do nothing if `log_path` is None, or if its directory does not exist on this node.
    """
    if log_path is not None and log_path.parent.is_dir():
        with log_path.open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(file.fileno(), stream.fileno())
