"""Find the run directory that a training command refers to."""

import contextlib
import glob
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from marl.config import Config
from marl.config.metadata import PathKind
from marl.config.paths import list_paths
from marl.errors import UserError
from marl.runs.fingerprint import UNSTORED_KEY_PATTERN, flatten_settings, hash_fingerprint
from marl.runs.run_directory import RunDirectory

FORMER_DEFAULTS = {"reward": "f1", "credit.balance": "weighted"}
"""The defaults that have changed since runs were first stored."""


def select_run(config: Config, recipe_name: str, fingerprint: Mapping[str, Any]) -> tuple[RunDirectory, dict[str, Any]]:
    """Return the run directory for `config`, and the former defaults that replace its settings in that run.

    `config` must be as it was loaded, because this reads which settings were set explicitly.
    """
    selection = _select_by_fingerprint(config, recipe_name, fingerprint)
    has_local_model = any(Path(path.value).is_absolute() for path in list_paths(fingerprint, PathKind.MODEL))
    if config.run.dir or selection[0].exists() or not has_local_model:
        return selection
    # The name of a run depends on the paths that its models had when it was created.
    for run in list_candidate_runs(config, recipe_name):
        with contextlib.suppress(UserError):  # Another run's damage must not stop this one.
            records = run.read_model_records()
            original_paths = {key: records[key]["path"] for key in run.find_same_models(config) if key in fingerprint}
            original_selection = _select_by_fingerprint(config, recipe_name, {**fingerprint, **original_paths})
            if original_selection[0].path == run.path:
                return original_selection
    return selection


def _select_by_fingerprint(
    config: Config, recipe_name: str, fingerprint: Mapping[str, Any]
) -> tuple[RunDirectory, dict[str, Any]]:
    """Do the same as `select_run`, for a run whose models have not moved.

    A fingerprint excludes default values, so the directory name of a run that was stored with a former default omits
    that setting. The command that started the run still finds it, and resumes it with that value.
    """
    explicit_settings = dict(flatten_settings(config.model_dump(exclude_unset=True)))
    if isinstance(config.reward, dict):
        explicit_settings["reward"] = config.reward
    keys = [key for key, value in FORMER_DEFAULTS.items() if explicit_settings.get(key, value) == value]
    for key_count in range(len(keys), 0, -1):
        for former_keys in itertools.combinations(keys, key_count):
            former_fingerprint = {key: value for key, value in fingerprint.items() if key not in former_keys}
            run = _get_run_directory(config, recipe_name, former_fingerprint)
            former_settings = {key: FORMER_DEFAULTS[key] for key in former_keys}
            if run.exists() and run.has_progress():
                stored_settings = dict(flatten_settings(run.read_settings()))
                if former_settings.items() <= stored_settings.items():
                    return run, former_settings
    return _get_run_directory(config, recipe_name, fingerprint), {}


def list_candidate_runs(config: Config, recipe_name: str) -> list[RunDirectory]:
    """Return the existing runs among which `select_run` selects, whatever the fingerprint."""
    paths = [config.run.dir] if config.run.dir else Path("runs").glob(f"{glob.escape(recipe_name)}-*")
    return [run for run in map(RunDirectory, paths) if run.exists()]


def _get_run_directory(config: Config, recipe_name: str, fingerprint: Mapping[str, Any]) -> RunDirectory:
    hashed_settings = {key: value for key, value in fingerprint.items() if not UNSTORED_KEY_PATTERN.fullmatch(key)}
    return RunDirectory(config.run.dir or f"runs/{recipe_name}-{hash_fingerprint(hashed_settings)}")
