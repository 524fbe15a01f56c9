"""The directory of the files that marl can rebuild."""

import os
from collections.abc import Callable
from pathlib import Path

from marl.errors import UserError
from marl.system.atomic_write import write_text_atomically


def get_cache_directory() -> Path:
    """Return the directory of indexes and generated datasets: `MARL_CACHE`, or ~/.cache/marl by default."""
    return Path(os.environ.get("MARL_CACHE") or "~/.cache/marl").expanduser().resolve()


def ensure_cache_file(name: str, generate_text: Callable[[], str]) -> Path:
    """Return the path of the file `name` in the cache, after writing `generate_text()` to it if it is missing."""
    path = get_cache_directory() / name
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text_atomically(path, generate_text())
        except OSError as error:
            raise UserError(
                f"cannot write in {path.parent} ({error.strerror}); set MARL_CACHE to a writable directory"
            ) from None
    return path
