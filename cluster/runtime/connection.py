"""Connects to a Ray cluster, or starts a local one for the duration of a command.

Only this module and `actors.worker_signals` use private parts of Ray Core, so review them when Ray is upgraded.
"""

import contextlib
import functools
import gc
import logging
import os
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import psutil
import ray
import yaml
from ray._common.utils import get_system_memory
from ray._private import auto_init_hook, parameter, services

from actors.worker_signals import STOP_SIGNALS, build_hook_environment
from marl.config.resources import ClusterConfig
from marl.errors import UserError
from marl.reporting.console import logger
from marl.system.reaper import Reaper

RAY_LOGGING_OPTIONS = {"log_to_driver": False, "logging_level": logging.ERROR}
LAUNCHER_CONFIG = "~/ray_bootstrap_config.yaml"
LOCAL_RAY_ENVIRONMENT = {
    # Ray has no public option for either. It would listen on every interface, and even without a dashboard it would
    # start a process that only reports usage, and that queries cloud metadata services.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Each actor has its own runtime environment, so prestarted workers would never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
JOB_CLIENT_LOGGERS = (
    "ray.dashboard.modules.dashboard_sdk",
    "ray.dashboard.modules.job.sdk",
    "ray._private.runtime_env.packaging",
)


def count_gpus(config: ClusterConfig, default_request: int) -> int:
    """Return the GPUs that a run can plan for, including those that an autoscaler will add for it.

    `default_request` applies if `cluster.gpus` is not set, and all of the cluster's GPUs are yet to be added.
    """
    if config.gpus is not None and (config.gpus == 0 or config.node_roles):
        return config.gpus
    is_remote = get_cluster_address(config) is not None
    if not (ray.is_initialized() or is_remote):
        import torch

        return torch.cuda.device_count()
    with connect_to_ray(config, 0):
        resources = ray.cluster_resources()
    live_count = int(resources.get("GPU", 0))
    max_count = int(read_autoscaler_limits().get("GPU", 0)) if is_remote else 0
    if config.gpus is not None:
        return max(live_count, max_count)
    if live_count or max_count or not is_remote:
        return live_count or min(default_request, max_count)
    hint = "Set cluster.gpus=N and cluster.node_roles=true to wait for an autoscaler's GPU nodes, or cluster.gpus=0"
    if not resources.get("CPU"):
        raise UserError(f"cluster.gpus is not set, and the cluster has no GPU or CPU resources. {hint} for CPUs.")
    logger.warning(
        "cluster.gpus is not set and the cluster has no GPU, so this runs on CPUs. %s to hide this warning.", hint
    )
    return 0


def read_autoscaler_limits() -> dict[str, float]:
    """Return the total of each resource that the VM launcher's autoscaler can provide, or {} on any other cluster.

    Ray has no API for node types that have no node yet. `ray up` leaves them in a file on the head, where jobs run.
    """
    try:
        launcher_config = yaml.safe_load(Path(LAUNCHER_CONFIG).expanduser().read_bytes())
    except FileNotFoundError:
        return {}
    limits: dict[str, float] = defaultdict(float)
    for name, node_type in launcher_config["available_node_types"].items():
        node_count = node_type.get("max_workers", 0)
        if name == launcher_config["head_node_type"]:  # `ray up` has filled in max_workers, which excludes the head.
            node_count += 1
        for resource, amount in node_type.get("resources", {}).items():
            limits[resource] += node_count * amount
    return {resource: amount for resource, amount in limits.items() if amount}


def get_cluster_address(config: ClusterConfig) -> str | None:
    """Return the address from `cluster.address` or RAY_ADDRESS, or None if the command should start a local Ray."""
    address = config.address or os.environ.get("RAY_ADDRESS")
    if address and "://" in address:  # The driver must run on a node of the cluster.
        raise UserError(
            f"{'cluster.address' if config.address else 'RAY_ADDRESS'} is a URL, which only marl submit can use. "
            "Set cluster.address to the head's host:port, to `auto` on one of its nodes, or to `local`."
        )
    return None if address == "local" else address


def get_total_memory_bytes() -> int:
    """Return this machine's memory as Ray measures it, which respects a container's limit."""
    return int(get_system_memory())


def silence_job_client_logs() -> None:
    """Suppress the informational messages of Ray's job submission client."""
    for name in JOB_CLIENT_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)


@contextlib.contextmanager
def start_local_ray(gpu_count: int = 0) -> Iterator[None]:
    """Run a single-node Ray during the block. It contacts no other host, and all of its processes end with it."""
    # Otherwise a Ray call from a library's thread after the shutdown would start another Ray with default settings.
    auto_init_hook.enable_auto_connect = False
    with Reaper() as reaper:
        existing_children = set(psutil.Process().children())
        daemons = None
        try:
            with _patch_ray_startup(), _isolate_daemons(reaper):
                ray.init("local", num_gpus=gpu_count, include_dashboard=False, **RAY_LOGGING_OPTIONS)
            # Listed now, so that processes that the caller starts during the block are not killed.
            daemons = set(psutil.Process().children()) - existing_children
            yield
        finally:
            _shut_down_ray(daemons or set(psutil.Process().children()) - existing_children)


@contextlib.contextmanager
def connect_to_ray(config: ClusterConfig, gpu_count: int) -> Iterator[None]:
    """Connect to the configured cluster during the block, or start a local Ray with `gpu_count` GPUs.

    A connection that already exists is used and left open.
    """
    check_package_shadowing()
    with contextlib.ExitStack() as stack:
        # At the default threshold, the driver's garbage collection repeatedly scans the objects of its libraries.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)
        if not ray.is_initialized():
            # Otherwise Ray prints a paragraph to stdout for each process that dies, which duplicates marl's message.
            stack.enter_context(mock.patch("ray._private.worker._worker_logs_enabled", False))
            address = get_cluster_address(config)
            stack.enter_context(_connect_to_address(address) if address else start_local_ray(gpu_count))
        yield


def check_package_shadowing(*extra_packages: str) -> None:
    """Raise UserError if a module in the working directory has the name of one of marl's packages.

    Ray puts the driver's working directory first on every worker's import path.
    """
    if Path("marl", "records.py").exists():  # This is marl's source tree.
        return
    for package in ("marl", "actors", "learners", *extra_packages):
        for path in (Path(f"{package}.py"), Path(package, "__init__.py")):
            if path.exists():
                raise UserError(
                    f"{path} in the working directory would shadow marl's package `{package}` in Ray workers. "
                    "Rename it."
                )


@contextlib.contextmanager
def _patch_ray_startup() -> Iterator[None]:
    """Make `ray.init` listen on the loopback interface only, and start only the daemons that a local run needs."""
    # A local run needs no autoscaler or log forwarding, and a second Ray would wait 3 s for the default agent port.
    create_parameters = functools.partial(
        parameter.RayParams, no_monitor=True, include_log_monitor=False, dashboard_agent_listen_port=0
    )
    with (
        mock.patch.dict(os.environ, LOCAL_RAY_ENVIRONMENT),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch.object(parameter, "RayParams", create_parameters),
    ):
        yield


@contextlib.contextmanager
def _isolate_daemons(reaper: Reaper) -> Iterator[None]:
    """Make the processes of a Ray that starts during the block survive `STOP_SIGNALS`, and end with this process.

    They must keep running until the checkpoint is saved. Outside Linux, Ray relies on SIGTERM to stop them.
    """
    if sys.platform != "linux":
        yield
        return

    class Daemon(subprocess.Popen[bytes]):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Its descendants inherit the mask.
            try:
                keywords["start_new_session"] = True
                initialize: Any = super().__init__
                initialize(*arguments, **keywords)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            reaper.add_session(self.pid)

        def terminate(self) -> None:
            self.kill()

    with mock.patch.object(services, "ConsolePopen", Daemon), mock.patch.dict(os.environ, build_hook_environment()):
        yield


def _shut_down_ray(daemons: set[psutil.Process]) -> None:
    """Shut Ray down, and kill `daemons` and their descendants, which would otherwise outlive the command."""
    processes = []
    for daemon in daemons:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes += [daemon, *daemon.children(recursive=True)]
    ray.shutdown()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def _connect_to_address(address: str) -> Iterator[None]:
    try:
        try:
            url = urlsplit(f"//{address}")
            if url.port:  # Test the port first, because Ray would retry for minutes.
                socket.create_connection((url.hostname, url.port), timeout=10).close()
            ray.init(address, **RAY_LOGGING_OPTIONS)
        except (OSError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            reason = " ".join(str(error).split())
            raise UserError(f"Cannot reach the Ray cluster at {address} (check cluster.address): {reason}") from None
        yield
    finally:
        ray.shutdown()
