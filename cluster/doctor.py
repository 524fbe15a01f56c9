"""The checks of `marl doctor`: whether this machine and a Ray cluster meet the requirements of a run."""

import contextlib
import json
import os
import platform
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import psutil
import ray
from packaging.requirements import Requirement
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.jobs.client import open_jobs_client
from cluster.planning.placement import cpu_has_bfloat16
from cluster.runtime.connection import check_package_shadowing, connect_to_ray, get_total_memory_bytes
from marl.config.resources import ClusterConfig
from marl.errors import UserError
from marl.system.cache import get_cache_directory
from marl.tools.sandbox.bubblewrap import Sandbox

GIB = 2**30
DISTRIBUTION = "marl-agents"
ALWAYS_REPORTED_PACKAGES = ("torch", "transformers", "ray", "vllm")
NODE_TIMEOUT_SECONDS = 30
JOB_TIMEOUT_SECONDS = 180
Severity = Literal["warn", "fail"]


@dataclass(frozen=True)
class Check:
    """The result of one check. The field names are the keys of `marl doctor --json`."""

    name: str
    status: Literal["ok", "warn", "fail"]
    """`fail` would stop a run. `warn` would slow it, or stop only a run that uses the checked feature."""
    found: str
    """What the check observed."""
    mend: str = ""
    """How to fix the problem, if the status is not `ok`."""


def check_machine() -> Iterator[Check]:
    """Yield the checks of this machine, without contacting any other."""
    yield Check("python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield from _check_packages()
    yield from _check_devices()
    yield from _check_memory()
    yield _check_cache()
    yield _check_open_file_limit()
    try:
        Sandbox()
        yield Check("sandbox", "ok", "bubblewrap runs Python")
    except UserError as error:
        yield Check("sandbox", "warn", "unavailable, so no tool or reward can run a model's code", str(error))
    try:
        check_package_shadowing()
        yield Check("folder", "ok", "no file here shadows marl's packages")
    except UserError as error:
        yield Check("folder", "fail", "a file here shadows one of marl's packages", str(error))
    yield _check_token()


def check_cluster(address: str) -> list[Check]:
    """Return the checks of a cluster and its nodes. `address` is a dashboard URL or the head's `host:port`."""
    try:
        if address.startswith(("http://", "https://")):
            return _check_cluster_with_job(address)
        with connect_to_ray(ClusterConfig(address=address), 0):
            return list(_check_nodes())
    except UserError as error:
        hint = "Check the address, and that this machine has the cluster's token."
        return [Check("cluster", "fail", str(error), hint)]


def _check_packages() -> Iterator[Check]:
    """Compare the installed packages with marl's requirements, and list the installed extras."""
    requirements = [Requirement(line) for line in metadata.requires(DISTRIBUTION) or ()]
    yield Check("marl", "ok", metadata.version(DISTRIBUTION))
    core = [requirement for requirement in requirements if _is_required_by(requirement, "")]
    yield from _check_requirements(core, "fail")
    installed_extras = []
    missing_extras = []
    for extra in sorted(set(metadata.metadata(DISTRIBUTION).get_all("Provides-Extra", [])) - {"bench", "dev"}):
        extra_requirements = [
            requirement
            for requirement in requirements
            if _is_required_by(requirement, extra) and requirement not in core
        ]
        if all(_get_installed_version(requirement.name) for requirement in extra_requirements):
            installed_extras.append(extra)
            yield from _check_requirements(extra_requirements, "warn")
        else:
            missing_extras.append(extra)
    summary = f"installed: {', '.join(installed_extras) or 'none'}; not: {', '.join(missing_extras) or 'none'}"
    yield Check("extras", "ok", summary)


def _is_required_by(requirement: Requirement, extra: str) -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})


def _check_requirements(requirements: list[Requirement], severity: Severity) -> Iterator[Check]:
    """Yield a check for each requirement that is unmet or in `ALWAYS_REPORTED_PACKAGES`."""
    for requirement in requirements:
        version = _get_installed_version(requirement.name)
        if not version or not requirement.specifier.contains(version, prereleases=True):
            hint = f"pip install '{requirement.name}{requirement.specifier}'"
            yield Check(requirement.name, severity, version or "not installed", hint)
        elif requirement.name in ALWAYS_REPORTED_PACKAGES:
            yield Check(requirement.name, "ok", version)


def _get_installed_version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _check_devices() -> Iterator[Check]:
    """Check the GPUs and the support for bfloat16."""
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Check("gpus", "fail", f"torch cannot be imported: {error}", "Reinstall torch.")
        return
    driver = _query_driver_version()
    if not torch.cuda.is_available():
        if driver:
            hint = "Check CUDA_VISIBLE_DEVICES, and that torch is built for a CUDA version that the driver supports."
            yield Check("gpus", "warn", f"driver {driver}, but torch {torch.__version__} finds no GPU", hint)
        else:
            yield Check("gpus", "ok", "none, so runs on this machine use the CPU")
        yield Check("bf16", "ok", "in the CPU" if cpu_has_bfloat16() else "none: float32")
        return
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    detail = f"{len(gpus)} x {gpus[0].name}, {gpus[0].total_memory / GIB:.0f} GiB, driver {driver or 'unknown'}"
    has_vllm = bool(_get_installed_version("vllm"))
    yield _build_check("gpus", has_vllm, "fail", detail, "vLLM is not installed. Install marl's `gpu` extra.")
    major, minor = min((gpu.major, gpu.minor) for gpu in gpus)
    yield _build_check("bf16", major >= 8, "warn", f"compute capability {major}.{minor}", "Set dtype=float32.")


def _query_driver_version() -> str | None:
    """Return the version of the NVIDIA driver, or None if nvidia-smi reports none."""
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.split()[0]
    return None


def _check_memory() -> Iterator[Check]:
    total_bytes = get_total_memory_bytes()
    free_bytes = min(total_bytes, psutil.virtual_memory().available)
    detail = f"{free_bytes / GIB:.1f} of {total_bytes / GIB:.1f} GiB free"
    yield _build_check("memory", free_bytes >= 4 * GIB, "warn", detail, "Even a small model needs 4 GiB. Free memory.")
    if Path("/dev/shm").is_dir():
        shared_bytes = shutil.disk_usage("/dev/shm").free
        is_sufficient = shared_bytes >= min(0.3 * free_bytes, 200 * GIB)
        hint = "Weights pass through Ray's object store, which needs 30% of memory here. In Docker, raise --shm-size."
        yield _build_check("/dev/shm", is_sufficient, "warn", f"{shared_bytes / GIB:.1f} GiB free", hint)


def _check_open_file_limit() -> Check:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # Ray raises the soft limit to the hard limit.
    is_sufficient = hard_limit == resource.RLIM_INFINITY or hard_limit >= 8192
    hint = "Raise the hard limit (ulimit -Hn) to 65536."
    return _build_check("open files", is_sufficient, "warn", f"up to {hard_limit}", hint)


def _check_cache() -> Check:
    """Check that the cache directory, or its nearest existing parent, is writable and has free space."""
    cache_directory = get_cache_directory()
    try:
        existing_directory = next(path for path in (cache_directory, *cache_directory.parents) if path.exists())
        tempfile.TemporaryFile(dir=existing_directory).close()
    except OSError as error:
        detail = f"cannot write to {cache_directory}: {error.strerror}"
        return Check("cache", "fail", detail, "Set MARL_CACHE to a writable directory.")
    free_bytes = shutil.disk_usage(existing_directory).free
    detail = f"{free_bytes / GIB:.0f} GiB free at {cache_directory}"
    hint = "Passage indexes are stored here. Free disk space, or set MARL_CACHE to another directory."
    return _build_check("cache", free_bytes >= 10 * GIB, "warn", detail, hint)


def _check_token() -> Check:
    """Check Ray's authentication token, searching its sources in the same order as Ray."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return Check("token", "warn", "off, so whoever reaches a cluster can run code on it", "Unset RAY_AUTH_MODE.")
    if os.environ.get("RAY_AUTH_TOKEN"):
        return Check("token", "ok", "in RAY_AUTH_TOKEN")
    configured_path = os.environ.get("RAY_AUTH_TOKEN_PATH")
    path = Path(configured_path or Path.home() / ".ray" / "auth_token")
    if os.access(path, os.R_OK) and path.is_file() and path.stat().st_size:
        is_private = not path.stat().st_mode & 0o077
        return _build_check("token", is_private, "warn", f"in {path}", "Other users can read it. Run chmod 600 on it.")
    if configured_path:
        return Check("token", "fail", f"{path} is empty or cannot be read", "Correct or unset RAY_AUTH_TOKEN_PATH.")
    return Check("token", "ok", "none yet: a local run creates one, and a cluster's goes in RAY_AUTH_TOKEN")


def _check_nodes() -> Iterator[Check]:
    """Check the connected cluster by running one task on each live node."""

    # Nested, so that it is pickled by value and also runs on a node without marl.
    def get_versions() -> dict[str, str]:
        versions = {}
        for package in (DISTRIBUTION, "vllm"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return versions

    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpu_count = ray.cluster_resources().get("GPU", 0)
    free_gpu_count = ray.available_resources().get("GPU", 0)
    yield Check("cluster", "ok", f"nodes: {len(nodes)}; GPUs: {gpu_count:g}, of which {free_gpu_count:g} are free")
    remote_function = ray.remote(num_cpus=0, max_retries=0)(get_versions)
    references = [
        remote_function.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote()
        for node in nodes
    ]
    ray.wait(references, num_returns=len(references), timeout=NODE_TIMEOUT_SECONDS)
    for node, reference in zip(nodes, references, strict=True):
        try:
            yield _check_node(node, ray.get(reference, timeout=1))
        except ray.exceptions.RayError as error:
            ray.cancel(reference)
            detail = f"{node['NodeManagerAddress']} ran no task ({type(error).__name__})"
            yield Check("node", "fail", detail, "See Ray's logs on that node.")


def _check_node(node: dict[str, Any], versions: dict[str, str]) -> Check:
    """Check that a node has this machine's version of marl, and vLLM if it may run engines on GPUs."""
    resources = node["Resources"]
    node_version = versions.get(DISTRIBUTION)
    local_version = _get_installed_version(DISTRIBUTION)
    items = [f"marl {node_version}" if node_version else "no marl"]
    items += [f"{resources[name]:g} {name}" for name in sorted(resources) if name.startswith(("CPU", "GPU", "marl_"))]
    detail = f"{node['NodeManagerAddress']}: {', '.join(items)}"
    if node_version != local_version:
        return Check("node", "fail", detail, f"Install marl {local_version} on it.")
    needs_vllm = resources.get("GPU") and ("marl_engine" in resources or "marl_learner" not in resources)
    is_ok = "vllm" in versions or not needs_vllm
    return _build_check("node", is_ok, "fail", detail, "Install marl's `gpu` extra on it.")


def _check_cluster_with_job(url: str) -> list[Check]:
    """Run `marl doctor` on the head as a job, since a dashboard accepts only jobs, and return its cluster checks."""
    with open_jobs_client(url) as client:
        job_id = client.submit_job(entrypoint="marl doctor --json --address auto")
        deadline = time.monotonic() + JOB_TIMEOUT_SECONDS
        while not client.get_job_status(job_id).is_terminal():
            if time.monotonic() > deadline:
                client.stop_job(job_id)
                detail = f"a job did not finish in {JOB_TIMEOUT_SECONDS} s"
                return [Check("cluster", "fail", detail, f"See `ray job logs {job_id}`.")]
            time.sleep(0.5)
        lines = client.get_job_logs(job_id).splitlines()
    checks = [Check(**json.loads(line)) for line in lines if line.startswith('{"name": ')]
    head_version = next((check.found for check in checks if check.name == "marl"), None)
    if not head_version:
        return [Check("cluster", "fail", f"marl does not run on the head: {''.join(lines[-1:])}", "Install it there.")]
    local_version = _get_installed_version(DISTRIBUTION)
    hint = f"This machine has {local_version}. Install the same version on both."
    head_check = _build_check("head", head_version == local_version, "warn", f"marl {head_version}", hint)
    return [head_check, *(check for check in checks if check.name in ("cluster", "node"))]


def _build_check(name: str, is_ok: bool, severity: Severity, detail: str, hint: str) -> Check:
    """Return a passed check if `is_ok`, and otherwise one with `severity` and `hint`."""
    return Check(name, "ok", detail) if is_ok else Check(name, severity, detail, hint)
