"""A Ray cluster of several nodes on this machine, with token authentication, the Jobs API and Ray's own autoscaler."""

import contextlib
import functools
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import httpx
import psutil
from ray._private import parameter
from ray._private.parameter import RayParams
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

HEAD_ID = "f" * 51 + "00000"
OBJECT_STORE_BYTES = 100 << 20
NODE_TYPES = {
    "ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0},
    "learner": {"resources": {"CPU": 1, "marl_learner": 1}, "max_workers": 2},
    "engine": {"resources": {"CPU": 1, "marl_engine": 1}, "max_workers": 4},
}
HEAD_ROLES = {"marl_worker": 4, "marl_tools": 4}


class IsolatedNodeProvider(FakeMultiNodeProvider):
    """Starts Ray's fake nodes, each with its own directory for a job's files, as real nodes have."""

    def _create_node_with_resources_and_labels(self, *arguments):
        files = f"files-{secrets.token_hex(4)}"
        make_params = functools.partial(RayParams, runtime_env_dir_name=files, include_log_monitor=False)
        with self.lock, mock.patch.object(parameter, "RayParams", make_params):
            super()._create_node_with_resources_and_labels(*arguments)


@dataclass
class LocalCluster:
    address: str
    """The URL of the Jobs API."""
    metrics_url: str
    token: str
    directory: Path
    head: psutil.Process
    gcs_address: str

    def get_driver_environment(self):
        """Return the environment of a driver that runs on the head."""
        return os.environ | _build_environment(self.directory, self.token) | {"RAY_ADDRESS": self.gcs_address}

    def find_raylets(self, role):
        """Return the raylet processes of the nodes that offer the resource `marl_ROLE`."""
        raylets = []
        for process in self.head.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name() == "raylet" and f"marl_{role}" in " ".join(process.cmdline()):
                    raylets.append(process)
        return raylets

    def accepts_jobs(self):
        with contextlib.suppress(httpx.TransportError):
            return self.send_request(f"{self.address}/api/jobs/").is_success

    def send_request(self, url):
        return httpx.get(url, headers={"Authorization": f"Bearer {self.token}"}, trust_env=False, timeout=30)


def wait_until(condition, timeout_seconds=180, interval_seconds=0.25):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition did not hold within {timeout_seconds} s."
        time.sleep(interval_seconds)
    return result


@contextlib.contextmanager
def start_cluster(node_types=NODE_TYPES, extra_variables=()):
    # Not under pytest's temporary directory, which is too deep for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="nodes-", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        token = secrets.token_hex(32)
        gcs, jobs, metrics, client = _find_free_ports(4)
        # Where this file is missing, Ray's API server asks cloud metadata services which cloud it is in.
        config = directory / "ray_bootstrap_config.yaml"
        config.write_text(json.dumps(_build_autoscaling_config(gcs, node_types)))
        options = {"port": gcs, "dashboard-port": jobs, "metrics-export-port": metrics, "temp-dir": directory / "ray"}
        options |= {"dashboard-agent-listen-port": 0, "ray-client-server-port": client, "autoscaling-config": config}
        options |= {"num-cpus": 8, "resources": json.dumps(HEAD_ROLES), "object-store-memory": OBJECT_STORE_BYTES}
        options |= {"node-ip-address": "127.0.0.1", "min-worker-port": 0, "max-worker-port": 0}
        programs = Path(sys.executable).parent
        command = [
            programs / "ray",
            "start",
            "--head",
            "--block",
            *(f"--{key}={value}" for key, value in options.items()),
        ]
        variables = (
            os.environ | _build_environment(directory, token) | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        )
        variables.update(extra_variables)
        with (directory / "head.log").open("w") as log:
            head = psutil.Popen(command, env=variables, cwd=directory, stdout=log, stderr=subprocess.STDOUT)
        urls = f"http://127.0.0.1:{jobs}", f"http://127.0.0.1:{metrics}/metrics"
        cluster = LocalCluster(*urls, token, directory, head, f"127.0.0.1:{gcs}")
        try:
            wait_until(lambda: cluster.accepts_jobs() or head.poll() is not None, 90)
            assert head.poll() is None, (directory / "head.log").read_text()
            yield cluster
        finally:
            _kill_cluster(head, directory)


def _build_autoscaling_config(gcs, node_types):
    provider = {"type": "external", "module": f"{__name__}.IsolatedNodeProvider"}
    provider |= {"gcs_address": f"127.0.0.1:{gcs}", "head_node_id": HEAD_ID}
    provider |= dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True)
    types = {
        name: node_type
        | {"node_config": {}, "resources": node_type["resources"] | {"object_store_memory": OBJECT_STORE_BYTES}}
        for name, node_type in node_types.items()
    }
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    return {f"{name}_commands": [] for name in commands} | {
        "cluster_name": "tests",
        "provider": provider | {"launch_multiple": True},
        "available_node_types": types,
        "head_node_type": "ray.head.default",
        "max_workers": 8,
        "upscaling_speed": 8,
        "idle_timeout_minutes": 0.15,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }


def _build_environment(directory, token):
    return {
        "HOME": str(directory),
        "RAY_TMPDIR": str(directory),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray would swap 127.0.0.1 for the machine's own address
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_health_check_period_ms": "1000",
        "RAY_metrics_report_interval_ms": "2000",
    }


def _find_free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _kill_cluster(head, directory):
    """Kill the head's descendants and the orphans of killed nodes, which are identified by HOME=`directory`."""
    started = [head, *head.children(recursive=True)] if head.poll() is None else []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == str(directory):
                started.append(process)
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    head.wait()
