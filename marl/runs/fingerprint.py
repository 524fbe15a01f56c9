"""The run fingerprint: the settings and data that identify a run, and that cannot change when it resumes."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from marl.config import Config
from marl.config.metadata import Affects, PathKind
from marl.config.paths import map_paths
from marl.config.settings import find_setting
from marl.plugins.workflows import get_built_in_spec

UNSTORED_KEY_PATTERN = re.compile(
    r".*\.(token|([^.]*_)?(api_?key|secret(_key)?|password|(hf|api|auth|access|bearer)_token))", re.IGNORECASE
)
"""The dotted keys that release 0.1.0 left out of a run's settings and of its default directory's hash."""


def compute_run_fingerprint(config: Config, digests: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings that affect the run and differ from their defaults, by dotted key.

    Data, code and endpoints may move: a dataset is identified by its entry in `digests`, a Python file by its base
    name, and an endpoint by its model name.
    """
    settings = config.model_dump(mode="json", exclude_defaults=True)
    settings = map_paths(settings, lambda path: Path(path.value).name, PathKind.FILE_IMPORT)
    for policy in settings.get("policies", {}).values():
        if "endpoint" in policy:
            policy["endpoint"] = True
    fingerprint = select_settings(settings, Affects.RUN, excluded_keys=digests.keys()) | dict(digests)
    if config.credit.balance == "weighted":  # It was the default of every workflow, so directory names omit it.
        del fingerprint["credit.balance"]

    # The hash sorts keys, so the orders that affect training are recorded separately.
    for name in get_built_in_spec(config.workflow).ordered_options:
        option = config.options.get(name)
        if isinstance(option, dict):
            fingerprint[f"order of options.{name}"] = list(option)
    if config.train.take_turns:
        fingerprint["order of roles"] = list(config.roles)
    return fingerprint


def select_settings(settings: dict[str, Any], affects: Affects, excluded_keys: Collection[str] = ()) -> dict[str, Any]:
    """Return the values, by dotted key, of the settings that are annotated with `affects` and are not excluded."""
    selected = {}
    for key, value in flatten_settings(settings):
        setting = find_setting(key)  # None if a tool's name contains a dot
        if setting is None or (affects in setting.affects and setting.key not in excluded_keys):
            selected[key] = value
    return selected


def find_differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the sorted keys whose values differ between two fingerprints. A missing key counts as None."""
    return sorted(key for key in first.keys() | second.keys() if first.get(key) != second.get(key))


def hash_fingerprint(fingerprint: Mapping[str, Any]) -> str:
    """Return the six hexadecimal digits that stand for `fingerprint` in a default directory name."""
    return hashlib.sha256(json.dumps(fingerprint, sort_keys=True).encode()).hexdigest()[:6]


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of a nested mapping."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
