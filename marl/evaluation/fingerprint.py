"""The evaluation fingerprint: everything that a prediction depends on, so that a stale one is never reused."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from marl import rewards, workflows
from marl.config import Config
from marl.config.credentials import replace_credentials
from marl.config.metadata import Affects, PathKind
from marl.config.paths import map_paths
from marl.models.hub import find_model
from marl.plugins.loader import make_absolute
from marl.runs.code_fingerprint import compute_code_fingerprint
from marl.runs.fingerprint import select_settings
from marl.runs.run_directory import RunDirectory
from marl.text.unicode import replace_surrogates


def compute_evaluation_fingerprint(config: Config, run: RunDirectory | None) -> dict[str, Any]:
    """Return the settings that affect predictions, by dotted key, with digests of the `weights` and the `code`."""
    settings = replace_credentials(config.model_dump(mode="json"), quiet=True)
    settings = map_paths(settings, lambda path: make_absolute(path.value), PathKind.FILE_IMPORT)
    if config.refine.method == "none":
        settings["refine"] = {}
    code_digest = _compute_code_digest(config)
    weights_digest = compute_weights_digest(config, run)
    return select_settings(settings, Affects.PREDICTIONS) | {"weights": weights_digest, "code": code_digest}


def compute_weights_digest(config: Config, run: RunDirectory | None) -> str:
    """Return a digest of the files of the team's models and adapters, and of the latest checkpoint of `run`.

    It covers the files' names, sizes and modification times, because hashing a large model would take minutes.
    """
    policies = [policy for policy in map(config.get_policy, config.roles) if not policy.endpoint]
    # A checkpoint holds all weights of a fully trained policy, so its initial model is irrelevant.
    model_names = {str(policy.model) for policy in policies if policy.is_adapter or not (run and policy.is_trainable)}
    paths = []
    for name in sorted(model_names):
        paths += sorted(Path(find_model(name).directory).iterdir())
    for policy in policies:
        if policy.adapter:
            paths += sorted(Path(policy.adapter).glob("*"))
    if run:
        paths += sorted(run.get_latest_checkpoint().path.rglob("*"))
    files = [path for path in paths if path.is_file()]
    return _hash_lines(f"{file.name} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in files)


def _compute_code_digest(config: Config) -> str:
    """Return a digest of the user's code that affects predictions, and of the built-in rewards and workflows."""
    user_digests = select_settings(compute_code_fingerprint(config), Affects.PREDICTIONS)
    files = [file for package in (rewards, workflows) for file in sorted(Path(package.__path__[0]).rglob("*.py"))]
    return _hash_lines([repr(sorted(user_digests.items())), *(file.read_bytes().hex() for file in files)])


def _hash_lines(lines: Iterable[str]) -> str:
    return hashlib.blake2b(replace_surrogates("\n".join(lines)).encode(), digest_size=8).hexdigest()
