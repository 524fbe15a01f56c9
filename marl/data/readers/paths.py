"""Resolution of paths and globs to local files."""

import glob
import re
from pathlib import Path

from marl.errors import UserError

_WILDCARD_PATTERN = re.compile(r"[*?[]")


def expand_glob(path: Path) -> list[Path]:
    """Return the files that the glob `path` matches, or `[path]` if it exists or has no wildcard.

    Raise UserError if a glob matches no file.
    """
    if path.exists() or not _WILDCARD_PATTERN.search(str(path)):
        return [path]
    root = find_existing_ancestor(path)
    if files := list_files(root, str(path.relative_to(root))):
        return files
    raise UserError(f"{path}: no file matches this glob")


def list_files(directory: Path, pattern: str) -> list[Path]:
    """Return the files under `directory` that match the glob `pattern`, sorted by name, without hidden files."""
    names = sorted(glob.glob(pattern, root_dir=directory, recursive=True))  # noqa: PTH207
    return [directory / name for name in names if (directory / name).is_file()]


def find_existing_ancestor(path: Path) -> Path:
    """Return the deepest existing directory among `path` and its parents.

    Globs are matched relative to this directory, so that brackets in its name are not treated as wildcards.
    """
    return next(directory for directory in (path, *path.parents) if directory.is_dir())
