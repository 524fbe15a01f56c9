"""Builds the directory that is uploaded with a job: its config, and the user's files that the config names."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from marl.config import Config
from marl.config.metadata import PathKind
from marl.config.paths import DATASET_SECTIONS, list_paths
from marl.config.yaml_format import format_yaml
from marl.data.readers.paths import list_files
from marl.errors import UserError
from marl.runs.code_snapshot import copy_code, copy_module

JOB_CONFIG_FILE = "marl-job.yaml"
MAX_UPLOAD_BYTES = 90 << 20
"""Ray accepts uploads of at most 100 MiB."""


def build_working_directory(config: Config, include: Iterable[str | Path], output_directory: Path) -> None:
    """Write `config`, the files that it names and the paths in `include` to `output_directory`.

    Files with a relative path are copied. An absolute path refers to the cluster's storage, unless it names Python
    code that exists on this machine.
    """
    settings = config.model_dump(mode="json", exclude_defaults=True)
    if not Path(config.run.dir or "").is_absolute():
        raise UserError(
            f"run.dir is {config.run.dir or 'not set'}, but a job needs an absolute path on storage that all nodes "
            "share. Set run.dir to such a path."
        )
    settings.get("cluster", {}).pop("address", None)
    upload_paths = list(include)
    for path in list_paths(settings, PathKind.DATA, PathKind.MODEL):
        if path.section in DATASET_SECTIONS:
            upload_paths += _find_relative_paths(path.value)
    _copy_files(upload_paths, output_directory)
    for path in list_paths(settings, PathKind.MODULE_IMPORT):
        copy_module(path.value.partition(":")[0], output_directory)
    settings = copy_code(
        settings, output_directory / "code", Path("code"), lambda file: not file.is_absolute() or file.exists()
    )
    config_text = format_yaml(settings)
    (output_directory / JOB_CONFIG_FILE).write_text(config_text, encoding="utf-8")


def _find_relative_paths(text: str) -> list[Path]:
    """Return the paths that `text` matches as a relative path or glob pattern."""
    if text.startswith(("/", "~")) or "://" in text or not text.strip("./"):
        return []
    if os.path.exists(text):  # noqa: PTH110  Path.exists raises for a name that is too long.
        return [Path(text)]
    return list_files(Path(), text)


def _copy_files(paths: list[str | Path], output_directory: Path) -> None:
    """Copy files and directories to the same relative paths under `output_directory`.

    Hidden files in a directory are skipped: a .env holds secrets, and Ray would omit the files that a .gitignore names.
    """
    total_bytes = 0
    for path in map(Path, paths):
        if path.is_absolute() or ".." in path.parts or not path.exists():
            raise UserError(
                f"{path} cannot be uploaded: it must be an existing path inside the working directory. "
                "Move it there, or use an absolute path on shared storage."
            )
        files = [path] if path.is_file() else list_files(path, "**")
        for file in files:
            destination = output_directory / file
            if destination.exists():
                continue
            total_bytes += file.stat().st_size
            if total_bytes > MAX_UPLOAD_BYTES:
                raise UserError(
                    f"With {path}, the job's upload exceeds {MAX_UPLOAD_BYTES >> 20} MiB. "
                    "Put it on shared storage and use its absolute path."
                )
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination)
