"""Submit training jobs, report the status of runs, and resize their pools."""

import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marl.config import Overrides, Source, load_config
from marl.config.resources import MAX_POOL_SIZE
from marl.errors import UserError
from marl.runs.run_directory import RunDirectory
from marl.runs.status import read_pool_size_overrides, read_status, write_pool_size_override

if TYPE_CHECKING:
    from cluster.jobs.client import Job


def submit(
    recipe: Source,
    *overrides: Overrides,
    address: str | None = None,
    secrets: Iterable[str] = (),
    include: Iterable[str | Path] = (),
) -> "Job":
    """Start training as a Ray job, and return without waiting for it.

    `secrets` names the environment variables to pass to the job, and `include` the additional paths to upload.
    """
    config = load_config(recipe, overrides)

    from cluster.jobs import client

    return client.submit_job(config, client.resolve_jobs_address(address), secrets, include)


def job(id: str, address: str | None = None) -> "Job":
    """Return a handle to the submitted job `id`, which has the methods `wait` and `stop`."""
    from cluster.jobs import client

    return client.Job(id, client.resolve_jobs_address(address))


def jobs(address: str | None = None) -> list[dict[str, Any]]:
    """Return the `id`, `state` and `run` of each job that was submitted to a cluster, oldest first."""
    from cluster.jobs import client

    return client.list_jobs(client.resolve_jobs_address(address))


def status(run: str | Path, address: str | None = None) -> dict[str, Any]:
    """Return the state and the progress of a run and, while it is running, its processes.

    With `address`, `run` is a path on that cluster.
    """
    if address:
        return _run_on_cluster(address, "status", "--json", "--", str(run))
    directory = RunDirectory(run)
    total_steps = directory.read_settings()["train"]["steps"]
    last_step_metrics = next((row for row in reversed(directory.read_metrics()) if "reward" in row), {})
    return {
        "run": str(directory.path),
        "pools": {},
        "ranks": [],
        **read_status(directory),
        "step": last_step_metrics.get("step", 0),
        "steps": total_steps,
        "checkpoint": directory.get_checkpoint_step(),
        "reward": last_step_metrics.get("reward"),
        "fixed": read_pool_size_overrides(directory),
    }


def scale(run: str | Path, pool: str, size: int | None, address: str | None = None) -> dict[str, int]:
    """Fix the number of replicas of `pool` at `size`, also across restarts, or resume autoscaling if `size` is None.

    Return the sizes of all pools that have a fixed size. With `address`, `run` is a path on that cluster.
    """
    if size is not None and not 1 <= size <= MAX_POOL_SIZE:
        raise UserError(f"The pool size must be from 1 to {MAX_POOL_SIZE}, not {size}.")
    if address:
        return _run_on_cluster(address, "scale", "--json", "--", str(run), pool, str(size or "auto"))

    from marl.rollout.tool_setup import needs_tool_workers

    directory = RunDirectory(run)
    config = load_config(directory.read_settings())
    pool_names = [*dict.fromkeys(config.role_pools.values()), "rollout"]
    if needs_tool_workers(config):
        pool_names.append("tools")
    if pool not in pool_names:
        raise UserError(f"The run has no pool {pool}. Its pools are {', '.join(pool_names)}.")
    write_pool_size_override(directory, pool, size)
    return read_pool_size_overrides(directory)


def _run_on_cluster(address: str, *arguments: str) -> dict[str, Any]:
    """Run a `marl` command on the cluster at `address`, and return its JSON output."""
    from cluster.jobs import client

    output = client.run_remote_command(client.resolve_jobs_address(address), shlex.join(arguments))
    return dict(json.loads(output))
