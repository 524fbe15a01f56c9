"""Serve a team over HTTP, and serve the run viewer."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marl.api.loading import find_export, find_run, load_trained_config, open_inference_plan
from marl.config import Config, Overrides, Source
from marl.errors import UserError
from marl.plugins.workflows import get_built_in_spec
from marl.reporting.console import Console
from marl.runs.export_directory import MANIFEST_NAME

if TYPE_CHECKING:
    from cluster.planning.plan import Plan
    from serve.server import Server, VersionCandidate
    from serve.viewer.server import Viewer

EXPORT_VARIABLE = "MARL_EXPORT"


def serve(
    source: Source,
    *overrides: Overrides,
    host: str = "127.0.0.1",
    port: int = 8000,
    follow: bool = False,
    quiet: bool = False,
) -> "Server":
    """Serve a run's latest checkpoint, an export, or a recipe's untrained team, and return when the server is ready.

    The server is a context manager with the attribute `url` and the methods `roll_out`, `wait` and `close`. Port 0
    selects a free port. With `follow`, each new checkpoint is deployed.
    """
    load_trained_config(source, overrides)  # Report invalid settings before Ray is imported.

    from cluster.runtime.connection import check_package_shadowing

    check_package_shadowing("serve")

    from serve.server import Server

    server = Server(source, lambda path: _build_candidate(path, overrides, quiet), host, port, Console(quiet))
    if follow:
        server.start_source_polling()
    return server


def application(arguments: dict[str, Any]) -> Any:
    """Build the Ray Serve application for a Serve config file.

    `arguments` has the keys `export`, which defaults to $MARL_EXPORT, and `overrides`.
    """
    from serve.api.middleware import read_api_key
    from serve.ingress import bind_ingress

    if unknown_keys := arguments.keys() - {"export", "overrides"}:
        raise UserError(f"The application's args are export and overrides, not {min(unknown_keys)}.")
    source = arguments.get("export") or os.environ.get(EXPORT_VARIABLE)
    if not (source and find_export(source)):
        raise UserError(
            f"Set args.export or {EXPORT_VARIABLE} to a directory that `marl export` wrote, not {source!r}."
        )
    read_api_key(required=True)
    overrides = arguments.get("overrides") or []
    if not isinstance(overrides, list):
        overrides = [overrides]
    candidate = _build_candidate(source, tuple(overrides), quiet=True)
    with candidate.open_plan() as plan:
        return bind_ingress(candidate.version, plan)


def view(*runs: str | Path, port: int | None = None) -> "Viewer":
    """Serve a web page for runs or evaluations at the result's `url`, until its `close()` or the end of the process.

    The call does not block, so a notebook can train meanwhile. `port` defaults to the first free port from 8300.
    """
    from serve.viewer.server import Viewer

    return Viewer(runs, port)


def _build_candidate(source: Source, overrides: tuple[Overrides, ...], quiet: bool) -> "VersionCandidate":
    """Describe the version that `source` currently refers to, without loading it."""
    from serve.server import VersionCandidate

    if export := find_export(source):
        version = f"{export.path.name}@{export.read_step()}"
        source = export.path
        marker_file = export.path / MANIFEST_NAME
    elif run := find_run(source):
        checkpoint = run.get_latest_checkpoint()
        version = f"{run.path.name}@{checkpoint.read_state()['step']}"
        source = checkpoint.path
        marker_file = checkpoint.path / "state.json"
    else:
        version = "untrained"
        marker_file = Path() if isinstance(source, Mapping) else Path(source)

    @contextlib.contextmanager
    def open_plan() -> Iterator["Plan"]:
        config, run = load_trained_config(source, overrides)
        with open_inference_plan(_remove_scoring(config), run, ([], []), quiet) as plan:
            yield plan

    signature = (repr(source), marker_file.is_file() and marker_file.stat().st_mtime_ns)
    return VersionCandidate(version, signature, open_plan)


def _remove_scoring(config: Config) -> Config:
    """Return `config` without its rewards, and without the judge role unless the workflow or refinement may use it.

    Served episodes are not scored, so a judge needs no engines or API key, and a grader needs no sandbox.
    """
    workflow_roles = get_built_in_spec(config.workflow).roles or config.roles
    roles = {
        name: role.model_copy(update={"reward": None})
        for name, role in config.roles.items()
        if name != config.judge.role or name in workflow_roles or name == config.refine.role
    }
    policy_names = {role.policy for role in roles.values()}
    policies = {name: policy for name, policy in config.policies.items() if name in policy_names}
    return config.model_copy(update={"reward": "f1", "roles": roles, "policies": policies})
