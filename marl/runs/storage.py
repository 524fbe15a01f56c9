"""File operations shared by run, evaluation and export directories. docs/formats.md describes their formats."""

import contextlib
import errno
import fcntl
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import yaml

from marl.config import Config
from marl.config.credentials import mark_stored_credentials, replace_credentials
from marl.config.yaml_format import format_yaml
from marl.errors import UserError
from marl.runs.tool_caching import fill_tool_caching
from marl.system.atomic_write import TEMPORARY_SUFFIX, write_text_atomically

LOCK_FILE_NAME = ".lock"
SETTINGS_FILE_NAME = "config.yaml"


def read_manifest(path: Path, description: str, format_version: int, *required_keys: str) -> dict[str, Any]:
    """Read the JSON or YAML file that identifies a directory. Raise `UserError` if it is missing or invalid.

    The format version is checked before `required_keys`, since other versions may have other keys.

    Args:
        description: What the directory should be, for the error message, such as "an export".
        format_version: The latest version. Every version from 1 to it is accepted.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        content = path.read_bytes()
        manifest = json.loads(content) if path.suffix == ".json" else yaml.safe_load(content)
        stored_version = manifest["format"]
        if not 1 <= stored_version <= format_version:
            hint = "Upgrade marl" if stored_version > format_version else "Use the release that wrote it"
            raise UserError(
                f"{path.parent} has format {stored_version}, but this release reads format {format_version}. {hint}."
            )
        if manifest.keys() >= set(required_keys):
            return manifest
    raise UserError(f"{path.parent} is not {description}: its {path.name} is missing or invalid. Check the path.")


def write_manifest(path: Path, manifest: dict[str, Any]) -> None:
    """Write `manifest` atomically as JSON."""
    write_text_atomically(path, json.dumps(manifest, indent=2) + "\n")


def read_settings(directory: Path) -> dict[str, Any]:
    """Return the content of `config.yaml` in `directory`. Raise `UserError` if it is missing or invalid."""
    path = directory / SETTINGS_FILE_NAME
    with contextlib.suppress(OSError, yaml.YAMLError):
        settings = yaml.safe_load(path.read_bytes())
        if isinstance(settings, dict):
            return mark_stored_credentials(fill_tool_caching(settings, default=True))
    raise UserError(f"{path} is missing or is not a YAML mapping of settings. Restore the file that marl wrote.")


def write_settings(directory: Path, config: Config) -> None:
    """Write `config` to `config.yaml` in `directory`. Only a directory that already has settings keeps a credential."""
    settings = config.model_dump(mode="json")
    if not (directory / SETTINGS_FILE_NAME).exists():
        settings = replace_credentials(settings)
    write_yaml(directory / SETTINGS_FILE_NAME, fill_tool_caching(settings, default=False))


def write_yaml(path: Path, content: dict[str, Any]) -> None:
    """Write `content` atomically as YAML, preserving its key order."""
    write_text_atomically(path, format_yaml(content))


def read_json_lines[T](path: Path, parse_row: Callable[[Any], T]) -> Iterator[T]:
    """Yield `parse_row` of each line of a JSON Lines file, ignoring an incomplete last line."""
    for line_number, line in enumerate(_read_complete_lines(path), 1):
        try:
            yield parse_row(json.loads(line))
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path}, line {line_number}, is not a valid record. Remove that line.") from None


def truncate_lines(path: Path, line_count: int | None = None) -> None:
    """Truncate `path` after `line_count` lines, or by default after its last complete line. Create it if missing."""
    with path.open("ab") as file:
        file.truncate(sum(len(line) + 1 for line in _read_complete_lines(path)[:line_count]))


def list_paths_by_step(directory: Path, name_pattern: re.Pattern[str]) -> dict[Path, int]:
    """Return the step, which is group 1 of `name_pattern`, of each matching entry of `directory`, in ascending order.

    Other entries, such as a user's copy of a checkpoint, are ignored.
    """
    steps = {path: int(match[1]) for path in directory.glob("*") if (match := name_pattern.fullmatch(path.name))}
    return dict(sorted(steps.items(), key=lambda item: item[1]))


def is_empty_directory(path: Path) -> bool:
    """Return whether `path` is missing, or contains only the lock and temporary files that a killed process leaves."""
    if path.is_file():
        return False
    return all(entry.name == LOCK_FILE_NAME or entry.suffix == TEMPORARY_SUFFIX for entry in path.glob("*"))


@contextlib.contextmanager
def acquire_directory(directory: Path, validate_contents: Callable[[], object]) -> Iterator[None]:
    """Validate and lock `directory` for the duration of the block, and report a full disk as a `UserError`.

    Args:
        validate_contents: Raises if the directory must not be used. It is called before locking, so that no lock file
            is created in an unrelated directory, and again afterward, since another process may have written to it.
    """
    validate_contents()
    with translate_disk_full_error(directory), _acquire_lock(directory):
        validate_contents()
        yield


def _acquire_lock(directory: Path) -> IO[bytes]:
    """Create and lock `directory` until the returned file is closed. Raise `UserError` if it is already locked."""
    with translate_write_error(directory):
        directory.mkdir(parents=True, exist_ok=True)
        lock_file = (directory / LOCK_FILE_NAME).open("ab")
    try:
        # Not `filelock`: its fallback is a marker file, which a killed process would leave behind.
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock_file.close()
        raise UserError(f"{directory} is in use by another process. Stop it, or choose another directory.") from None
    except OSError:  # The file system does not support locks.
        pass
    return lock_file


@contextlib.contextmanager
def translate_write_error(path: Path) -> Iterator[None]:
    """Convert any `OSError` in the block to a `UserError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}.") from None


@contextlib.contextmanager
def translate_disk_full_error(directory: Path) -> Iterator[None]:
    """Convert a full disk, an exceeded quota or an exceeded file size limit in the block to a `UserError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(f"The disk of {directory} is full. Free some space, and run the same command again.") from None


def _read_complete_lines(path: Path) -> list[bytes]:
    """Return the newline-terminated lines of `path` without their newlines, or none if the file is missing."""
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []
