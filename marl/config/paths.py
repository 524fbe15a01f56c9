"""Find and rewrite the paths in a mapping of settings."""

import glob
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.config.metadata import PathKind
from marl.config.settings import find_setting

FILE_IMPORT_PATTERN = re.compile(r"(.+\.py):\w+")
MODULE_IMPORT_PATTERN = re.compile(r"[A-Za-z_]\w*(\.\w+)*:[A-Za-z_]\w*")
DATASET_SECTIONS = ("data", "search")
"""The sections whose paths name datasets, corpora and the files that search them."""


@dataclass(frozen=True)
class ConfigPath:
    """One path in the settings."""

    key: str
    """The dotted key of the value. For a path that is itself a mapping key, the key of that mapping."""
    kind: PathKind
    value: str

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]


def map_paths(settings: Mapping[str, Any], transform: Callable[[ConfigPath], str], *kinds: PathKind) -> dict[str, Any]:
    """Return a copy of `settings` with each path of the given `kinds` replaced by `transform(path)`.

    Without `kinds`, every path is replaced. `settings` is a dumped `Config` or an unvalidated mapping, whose keys may
    be dotted. Paths are visited in the order of the mapping.
    """

    def visit_string(text: Any, key: str, declared_kind: PathKind | None) -> Any:
        kind = _classify_string(text, declared_kind) if isinstance(text, str) else None
        if kind is None or (kinds and kind not in kinds):
            return text
        return transform(ConfigPath(key, kind, text))

    def visit(value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            prefix = f"{key}." if key else ""
            return {visit_string(name, key, None): visit(item, f"{prefix}{name}") for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item, key) for item in value]
        setting = find_setting(key)
        return visit_string(value, key, setting.path_kind if setting else None)

    return dict(visit(settings, ""))


def list_paths(settings: Mapping[str, Any], *kinds: PathKind) -> list[ConfigPath]:
    """Return the paths of the given `kinds` in `settings`, or all of its paths without `kinds`."""
    paths = []

    def record_path(path: ConfigPath) -> str:
        paths.append(path)
        return path.value

    map_paths(settings, record_path, *kinds)
    return paths


def resolve_relative_paths(settings: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return `settings` with `directory` prepended to each path that matches a file in it."""

    def resolve(path: ConfigPath) -> str:
        filename = path.value.rpartition(":")[0] if path.kind is PathKind.FILE_IMPORT else path.value
        return str(directory / path.value) if has_matching_file(directory, filename) else path.value

    return map_paths(settings, resolve, PathKind.MODEL, PathKind.DATA, PathKind.FILE_IMPORT)


def has_matching_file(directory: Path, name: str) -> bool:
    """Return whether `name`, taken literally or as a glob, matches an entry of `directory`."""
    patterns = (glob.escape(name), name)
    return any(glob.glob(pattern, root_dir=directory, recursive=True) for pattern in patterns)  # noqa: PTH207


def _classify_string(text: str, declared_kind: PathKind | None) -> PathKind | None:
    """Return the kind of path that `text` is, or None if it is not a path."""
    if not text:
        return None
    if FILE_IMPORT_PATTERN.fullmatch(text):
        return PathKind.FILE_IMPORT
    if declared_kind:  # A model name such as `qwen3:latest` has the syntax of a module import.
        return declared_kind
    return PathKind.MODULE_IMPORT if MODULE_IMPORT_PATTERN.fullmatch(text) else None
