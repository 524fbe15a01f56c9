"""Finds a run's files after its project or its models have moved. The stored settings have absolute paths."""

import hashlib
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from marl.config.metadata import PathKind
from marl.config.paths import ConfigPath, has_matching_file, list_paths, map_paths
from marl.models.hub import IGNORE_PATTERNS, find_local_copy

SAMPLE_COUNT = 256
SAMPLE_BYTES = 4096


class ModelRecord(TypedDict):
    """What run.json stores about a setting that names a model or an adapter."""

    path: str
    """The directory or the Hub id when the run was created, on which the run's default name depends."""
    digest: NotRequired[str | None]


def relocate_paths(settings: dict[str, Any], run_path: Path) -> dict[str, Any]:
    """Return a run's stored `settings`, with each path that has moved together with the run replaced.

    Such a path is in the run directory, or it no longer exists and is found at the same position relative to the run.
    """
    original_run_path = Path((settings.get("run") or {}).get("dir") or run_path)
    if original_run_path == run_path:
        return settings
    moves = list(zip((original_run_path, *original_run_path.parents), (run_path, *run_path.parents), strict=False))

    def relocate(path: ConfigPath) -> str:
        is_import = path.kind is PathKind.FILE_IMPORT
        name, separator, object_name = path.value.rpartition(":") if is_import else (path.value, "", "")
        original = Path(name)
        if not original.is_absolute() or (_exists(original) and not original.is_relative_to(original_run_path)):
            return path.value
        candidates = (new / original.relative_to(old) for old, new in moves if original.is_relative_to(old))
        return f"{next(filter(_exists, candidates), original)}{separator}{object_name}"

    return map_paths(settings, relocate, PathKind.MODEL, PathKind.DATA, PathKind.FILE_IMPORT)


def list_model_records(settings: dict[str, Any]) -> dict[str, ModelRecord]:
    """Return a record without a digest for each model in stored `settings`, by dotted key."""
    return {path.key: {"path": path.value} for path in list_paths(settings, PathKind.MODEL)}


def update_model_records(records: dict[str, ModelRecord], settings: dict[str, Any]) -> dict[str, ModelRecord]:
    """Return a record for each model in `settings`, which keeps the values that `records` has."""
    updated_records: dict[str, ModelRecord] = {}
    for key, current in list_model_records(settings).items():
        record = records.get(key, current)
        digest = record.get("digest") or compute_model_digest(current["path"])
        updated_records[key] = {"path": record["path"], "digest": digest}
    return updated_records


def find_same_models(
    records: dict[str, ModelRecord], stored_settings: dict[str, Any], settings: dict[str, Any]
) -> dict[str, str]:
    """Return, by dotted key, the paths in `settings` that name the same model as the run's, wherever it is."""
    stored_names = {key: record["path"] for key, record in list_model_records(stored_settings).items()}

    def is_same_model(key: str, name: str) -> bool:
        if _normalize_name(name) == stored_names[key]:
            return True
        if digest := records[key].get("digest"):
            return compute_model_digest(name) == digest
        # Release 0.1.0 stored no digest.
        directory, stored_path = Path(_normalize_name(name)), Path(stored_names[key])
        has_moved = stored_path.is_absolute() and not stored_path.exists()
        return has_moved and directory.is_dir() and directory.name == stored_path.name

    paths = [path for path in list_paths(settings, PathKind.MODEL) if path.key in stored_names]
    return {path.key: path.value for path in paths if is_same_model(path.key, path.value)}


def find_replaced_model(
    records: dict[str, ModelRecord], stored_settings: dict[str, Any], names: Iterable[str]
) -> ConfigPath | None:
    """Return a stored model that is one of `names`, and whose weights differ from its record, or else None."""
    checked_names = set(map(_normalize_name, names))
    for path in list_paths(stored_settings, PathKind.MODEL):
        recorded_digest = records[path.key].get("digest") if path.key in records else None
        is_checked = recorded_digest and _normalize_name(path.value) in checked_names
        if is_checked and compute_model_digest(path.value) not in (None, recorded_digest):
            return path
    return None


def compute_model_digest(name: str) -> str | None:
    """Return a digest of evenly spaced samples of the weights of the model `name`, or None if none are on disk.

    Hashing a large model in full would take minutes, and training changes nearly every sample.
    """
    directory = find_local_copy(name)
    paths = sorted(filter(Path.is_file, directory.glob("*.safetensors"))) if directory else []
    # Another program may add the files that `download_model` skips to the same snapshot in the Hub cache.
    paths = [path for path in paths if not any(fnmatch(path.name, pattern) for pattern in IGNORE_PATTERNS)]
    hasher = hashlib.blake2b(digest_size=8)
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLE_COUNT)):
                file.seek(offset)
                hasher.update(file.read(SAMPLE_BYTES))
    return hasher.hexdigest() if paths else None


def _normalize_name(name: str) -> str:
    """Return the absolute path of the directory `name`, or else `name`, which is a Hub id or a missing directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def _exists(pattern: Path) -> bool:
    return has_matching_file(Path(pattern.anchor), str(pattern))
