"""Starts Ray Serve, and deploys and deletes its applications. Each version of the team is one application."""

import asyncio
import contextlib
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve

from cluster.planning.plan import Plan
from cluster.runtime.connection import connect_to_ray, get_cluster_address
from marl.config import Config
from marl.errors import UserError
from serve.deployment.builder import LOGGING_CONFIG, bind_team
from serve.deployment.private_api import disconnect_serve_client


@dataclass(eq=False)
class DeployedVersion:
    """One version of the team, running as a Serve application."""

    version: str
    config: Config
    application_name: str
    handle: Any
    """The handle of the workflow deployment."""
    pending_requests: set[asyncio.Future[None]] = field(default_factory=set)
    """One future for each request in flight, which completes when the request ends."""


class ApplicationManager:
    """Deploys and deletes the Serve applications of one server.

    `wait_poll_interval` is called between status polls. It can raise an exception to abort a deployment.
    """

    def __init__(self, wait_poll_interval: Callable[[], None]) -> None:
        self.application_names: set[str] = set()
        self._wait_poll_interval = wait_poll_interval

    def deploy_version(self, version: str, plan: Plan) -> DeployedVersion:
        """Deploy `plan` and wait until it is running. Raise UserError if it fails or exceeds `cluster.deadline`."""
        self._wait_poll_interval()
        name = f"marl-{uuid.uuid4().hex[:8]}"
        self.application_names.add(name)
        (handle,) = serve.run_many([serve.RunTarget(bind_team(plan), name, None)], wait_for_applications_running=False)
        deadline = time.monotonic() + plan.config.cluster.deadline
        while True:
            status = serve.status().applications[name]
            if status.status == "RUNNING":
                return DeployedVersion(version, plan.config, name, handle)
            if status.status == "DEPLOY_FAILED" or time.monotonic() > deadline:
                self.delete_application(name)
                raise _build_deploy_error(status, plan)
            self._wait_poll_interval()

    def delete_application(self, name: str) -> None:
        # Serve stops waiting after a minute, which large engines can exceed, but finishes deleting in the background.
        with contextlib.suppress(TimeoutError):
            serve.delete(name)
        self.application_names.discard(name)


@contextlib.contextmanager
def start_ray_serve(plan: Plan, wait_poll_interval: Callable[[], None]) -> Iterator[ApplicationManager]:
    """Connect to Ray, start Serve without its proxy, and yield a manager of applications.

    If the cluster outlives the block, the manager's applications are deleted on exit, and Serve is shut down unless
    other applications or proxies use it.
    """
    is_external_cluster = ray.is_initialized() or get_cluster_address(plan.config.cluster)
    manager = ApplicationManager(wait_poll_interval)
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)  # Failures are reported as exceptions or statuses.
    with connect_to_ray(plan.config.cluster, plan.placement.max_gpu_count):
        try:
            serve.start(proxy_location="Disabled", logging_config=LOGGING_CONFIG)
            yield manager
        finally:
            if is_external_cluster:
                for name in list(manager.application_names):
                    manager.delete_application(name)
                status = serve.status()
                if not (status.applications or status.proxies):
                    serve.shutdown()
            else:  # The local Ray is about to be killed, and a signal may have terminated it already.
                disconnect_serve_client()


def count_running_replicas(application_name: str) -> dict[str, int]:
    """Return the number of running replicas of each deployment, or {} if the application does not exist."""
    if not ray.is_initialized():  # `serve.status` would start Ray.
        return {}
    status = serve.status().applications.get(application_name)
    if not status:
        return {}
    return {name: deployment.replica_states.get("RUNNING", 0) for name, deployment in status.deployments.items()}


def _build_deploy_error(status: Any, plan: Plan) -> UserError:
    """Return the error of the first failed deployment in the application's `status`, or else a timeout error."""
    for name, deployment in status.deployments.items():
        if deployment.status == "DEPLOY_FAILED":
            user_errors = re.findall(r"UserError: (.*)", deployment.message)
            if user_errors:
                return UserError(user_errors[-1])
            return UserError(f"The deployment {name} failed to start. {deployment.message.strip()}")
    pending = "; ".join(
        f"{name}. {deployment.message}"
        for name, deployment in status.deployments.items()
        if deployment.status != "HEALTHY"
    )
    return UserError(
        f"Deployments were not ready within cluster.deadline={plan.config.cluster.deadline:g} s: {pending}"
    )
