"""Actor creation on a local Ray with three logical GPUs. Ray only counts GPUs, so they need not exist."""

import asyncio
import os
from contextlib import closing

import pytest
import ray

from cluster.planning.placement import GpuAllocation, compute_placement
from cluster.runtime.connection import connect_to_ray
from cluster.runtime.failures import format_actor_failure
from cluster.runtime.launcher import NODE_ROLES, ActorLauncher, build_actor_environment
from marl import UserError
from marl.config import load_config
from marl.config.resources import ClusterConfig

CLUSTER_CONFIG = ClusterConfig(deadline=1)
PLACEMENT = compute_placement(load_config("mars-qwen3-1.7b", ["pools.system2.tensor_parallel=2"]), 3, training=True)


def define_actor_classes():
    """Return the test actors. Local classes are pickled by value, so the actors do not import this module."""

    class DeviceReporter:
        def __init__(self, log_path):
            pass

        def get_visible_devices(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    class BrokenActor(DeviceReporter):
        def __init__(self, log_path):
            raise ImportError("No module named 'absent'")

    return DeviceReporter, BrokenActor


DeviceReporter, BrokenActor = define_actor_classes()


@pytest.fixture(scope="module")
def launcher(environment):
    """A launcher that has reserved all three GPUs."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with connect_to_ray(CLUSTER_CONFIG, 3), closing(ActorLauncher(CLUSTER_CONFIG, PLACEMENT, 0, None)) as launcher:
            assert all(group.wait(60) for group in launcher._groups)
            yield launcher


def test_the_drivers_environment_overrides_an_actors_defaults(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    environment = build_actor_environment(3, has_gpu=False, extra_defaults={"GOMP_SPINCOUNT": "7"})
    names = ("TOKENIZERS_PARALLELISM", "GOMP_SPINCOUNT", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
    assert [environment[name] for name in names] == ["true", "7", "3", ""]
    assert "CUDA_VISIBLE_DEVICES" not in build_actor_environment(1, has_gpu=True)


def test_each_actor_gets_the_gpus_of_its_allocation(launcher):
    allocations = [*PLACEMENT.ranks, *PLACEMENT.engines["system1"], *PLACEMENT.engines["system2"], GpuAllocation()]
    actors = [
        launcher.create_actor(DeviceReporter, "a-0", role, allocation)
        for role, allocation in zip(NODE_ROLES, allocations, strict=True)
    ]
    devices = ray.get([actor.handle.get_visible_devices.remote() for actor in actors])
    rank_device, colocated_device, parallel_devices, cpu_actor_devices = devices
    assert {rank_device, *parallel_devices.split(",")} == {"0", "1", "2"}
    assert colocated_device == rank_device
    assert cpu_actor_devices == ""


def test_a_constructors_error_is_the_failure_reason(launcher):
    with pytest.raises(ray.exceptions.ActorDiedError) as raised:
        ray.get(launcher.create_actor(BrokenActor, "b-0", "tools").handle.get_visible_devices.remote())
    assert format_actor_failure(raised.value, 0) == "The actor failed to start: ImportError: No module named 'absent'"


def test_a_local_ray_uses_the_loopback_address(launcher):
    assert ray.util.get_node_ip_address() == "127.0.0.1"


def test_a_run_without_free_gpus_times_out_and_removes_its_placement_group(launcher):
    placement = compute_placement(load_config("mars-qwen3-1.7b"), 1, training=True)
    second_launcher = ActorLauncher(CLUSTER_CONFIG, placement, 0, None)
    with pytest.raises(UserError, match=r"for 1 GPU \(0 free"), closing(second_launcher):
        asyncio.run(second_launcher.wait_for_resources())
    states = sorted(group["state"] for group in ray.util.placement_group_table().values())
    assert states == ["CREATED", "CREATED", "REMOVED"]
