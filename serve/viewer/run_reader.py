"""Reads a run or evaluation directory for the viewer, while another process may be writing to it."""

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from tokenizers import Tokenizer

from marl.config.credentials import replace_credentials
from marl.errors import UserError
from marl.evaluation.prediction_store import EvaluationDirectory
from marl.runs.run_directory import RunDirectory
from marl.runs.status import read_status
from serve.viewer.episode_index import EpisodeIndex
from serve.viewer.metrics_reader import MetricsReader

VIEWED_ENTRIES = (
    "run.json",
    "evaluation.json",
    "config.yaml",
    "status.json",
    "metrics.jsonl",
    "episodes",
    "evaluations",
)
"""The entries of the directory that must not be symlinks to a path outside it."""


class RunReader:
    """Reads one directory, and no file outside it. Raises UserError if it is neither a run nor an evaluation."""

    def __init__(self, run: RunDirectory, name: str) -> None:
        self.path = run.path
        self.name = name
        self.metrics = MetricsReader(self.path / "metrics.jsonl")
        self._run = run
        self._episode_indexes: dict[str, EpisodeIndex] = {}
        self._tokenizers: dict[str, Tokenizer] = {}
        self.validate_symlinks()
        # These reads validate the directory before the server starts.
        evaluation = EvaluationDirectory(self.path)
        if evaluation.exists():
            evaluation.read_fingerprint()
        else:
            run.read_settings()

    def validate_symlinks(self) -> None:
        """Raise UserError if one of VIEWED_ENTRIES resolves to a path outside the directory."""
        for name in VIEWED_ENTRIES:
            path = self.path / name
            if not self._contains_path(path):
                raise UserError(f"{path} is a symlink to a path outside the run directory. Replace it with a copy.")

    def read_summary(self) -> dict[str, Any]:
        """Return the run's roles, splits, state and progress. Its `version` changes whenever there is new data."""
        self.validate_symlinks()
        settings = self.read_settings()
        indexes = self.get_episode_indexes()
        data_paths = [self.metrics.path, self.path / "config.yaml", *(index.directory for index in indexes.values())]
        stats = [path.stat() for path in data_paths if path.exists()]
        version = str([(stat.st_mtime_ns, stat.st_size) for stat in stats])
        summary = {"roles": list(settings["roles"]), "splits": list(indexes), "version": version}
        if not self._run.exists():
            return summary | {"state": "evaluation"}
        status = read_status(self._run)
        progress = {"step": self.metrics.read_last_step(), "steps": settings["train"]["steps"]}
        return summary | progress | {"state": status["state"], "error": status.get("error")}

    def read_settings(self) -> dict[str, Any]:
        """Return the contents of config.yaml. The result is cached, so do not modify it."""
        path = self.path / "config.yaml"
        with contextlib.suppress(yaml.YAMLError, KeyError, TypeError, ValueError):
            settings = _parse_yaml(path.read_bytes())
            if settings["roles"]:
                return settings
        raise UserError(f"{path} is invalid: it must be a YAML mapping with a non-empty `roles` section.")

    def get_episode_indexes(self) -> dict[str, EpisodeIndex]:
        """Return the index of each split, by name.

        A run has the splits `train` and `eval`, and `evaluations/NAME` for each output directory of `marl eval` inside
        it. An evaluation directory has only the split `evaluation`.
        """
        episodes_directory = self.path / "episodes"
        if self._run.exists():
            locations = {split: (episodes_directory, f"{split}-") for split in ("train", "eval")}
            for directory in sorted(self.path.glob("evaluations/*/episodes")):
                if self._contains_path(directory):
                    locations[f"evaluations/{directory.parent.name}"] = (directory, "")
        else:
            locations = {"evaluation": (episodes_directory, "")}
        return {
            split: self._episode_indexes.setdefault(split, EpisodeIndex(directory, prefix))
            for split, (directory, prefix) in locations.items()
        }

    def load_tokenizer(self, role: str) -> Tokenizer | None:
        """Return the tokenizer of the policy of `role`, or None if no checkpoint contains it yet."""
        policy = self.read_settings()["roles"].get(role, {}).get("policy", "")
        if policy in self._tokenizers:
            return self._tokenizers[policy]
        checkpoints = self._run.list_checkpoints()
        if checkpoints:
            path = checkpoints[-1].get_model_directory(policy) / "tokenizer.json"
            if self._contains_path(path) and path.is_file():
                self._tokenizers[policy] = Tokenizer.from_buffer(path.read_bytes())
        return self._tokenizers.get(policy)

    def _contains_path(self, path: Path) -> bool:
        """Return whether `path`, with its symlinks resolved, is inside the directory."""
        return path.resolve().is_relative_to(self.path)


def open_run_readers(paths: Sequence[str | Path]) -> dict[str, RunReader]:
    """Return a reader for each directory, by name. Directories with equal names are named by their relative paths."""
    runs = {run.path: run for run in map(RunDirectory, paths)}
    if not runs:
        raise UserError("No run was given. Pass at least one run or evaluation directory.")
    common_parent = os.path.commonpath([path.parent for path in runs])
    name_counts = Counter(path.name for path in runs)
    readers = {}
    for path, run in runs.items():
        name = path.name if name_counts[path.name] == 1 else path.relative_to(common_parent).as_posix()
        readers[name] = RunReader(run, name)
    return readers


@functools.lru_cache(256)
def _parse_yaml(content: bytes) -> dict[str, Any]:
    return replace_credentials(yaml.safe_load(content), quiet=True)
