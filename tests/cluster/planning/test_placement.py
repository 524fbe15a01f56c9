"""The assignment of GPUs to learner ranks and engines."""

from collections import Counter
from types import SimpleNamespace

import pytest

from cluster.planning.placement import GpuMemory, compute_placement, measure_gpu_memory
from marl import UserError
from marl.config import load_config
from marl.config.resources import ClusterConfig


def build_placement(gpu_count, *overrides):
    return compute_placement(load_config("mars-qwen3-1.7b", overrides), gpu_count, training=True)


@pytest.mark.parametrize(
    ("gpu_count", "ranks", "system1", "system2"),
    [(1, [0], [0], [0]), (2, [0], [1], [1]), (8, [0, 1, 2, 3], [4, 5], [6, 7])],
)
def test_the_available_gpus_are_split_between_ranks_and_pools(gpu_count, ranks, system1, system2):
    placement = build_placement(gpu_count)
    gpu_indices = [
        [gpu_index for allocation in allocations for gpu_index in allocation.gpu_indices]
        for allocations in (placement.ranks, *placement.engines.values())
    ]
    assert gpu_indices == [ranks, system1, system2]
    assert placement.gpu_count == gpu_count


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {"system1": 2, "system2": 1, "judge": 1}),
        (["options.max_bins=1"], {"system1": 1, "system2": 2, "judge": 1}),
        (["cluster.gpus=32"], {"system1": 8, "system2": 7, "judge": 1}),
        (["pools.judge.min=2"], {"system1": 1, "system2": 1, "judge": 2}),
    ],
)
def test_pools_are_sized_by_expected_work(overrides, expected):
    placement = compute_placement(load_config("mars-qwen3-8b", overrides), 32, training=True)
    assert {pool: len(allocations) for pool, allocations in placement.engines.items()} == expected


@pytest.mark.parametrize("gpu_count", range(1, 9))
@pytest.mark.parametrize(
    "override",
    ["seed=0", "pools.system2.max=1", "pools.system1.replicas=3", "roles.system1.pool=system2", "learner.ranks=1"],
)
def test_no_gpus_memory_is_oversubscribed(gpu_count, override):
    placement = build_placement(gpu_count, override)
    memory_fractions = Counter()
    for allocations in (placement.ranks, *placement.engines.values()):
        for allocation in allocations:
            memory_fractions.update(dict.fromkeys(allocation.gpu_indices, allocation.memory_fraction))
    assert max(memory_fractions.values()) <= 0.9 + 1e-9


def test_pool_limits_bound_the_replicas_and_idle_gpus_stay_available():
    placement = build_placement(8, "pools.system1.min=1", "pools.system1.max=2", "pools.system2.max=1")
    assert [len(allocations) for allocations in placement.engines.values()] == [2, 1]
    assert (placement.gpu_count, placement.max_gpu_count) == (7, 8)


@pytest.mark.parametrize("override", ["cluster.gpus=3", "learner.ranks=3"])
def test_a_request_for_more_gpus_than_exist_is_rejected(override):
    with pytest.raises(UserError, match=f"{override} exceeds the 2 available GPUs"):
        build_placement(2, override)


def test_a_tensor_parallel_engine_has_dedicated_gpus():
    override = "pools.system2.tensor_parallel=2"
    placement = build_placement(8, override)
    assert placement.format_summary().endswith("system1: GPU 4 (90%), GPU 5 (90%); system2: GPU 6+7 (90%)")
    assert placement.get_engine_allocation("system2", 1).gpu_indices == (8, 9)
    assert build_placement(4, override).format_summary().endswith("GPU 0 (32%); system2: GPU 2+3 (90%)")
    for gpu_count in (0, 2):
        with pytest.raises(UserError, match="tensor_parallel, engines need 2 GPUs"):
            build_placement(gpu_count, override)


def test_time_sharing_gives_each_phase_all_eight_gpus():
    placement = compute_placement(load_config("mars-qwen3-8b"), 8, training=True, is_time_shared=True)
    engines = [allocation for allocations in placement.engines.values() for allocation in allocations]
    for allocations in (placement.ranks, engines):
        assert sorted(allocation.gpu_indices for allocation in allocations) == [(index,) for index in range(8)]
        assert all(allocation.is_time_shared and allocation.memory_fraction > 0.85 for allocation in allocations)
    assert not placement.get_engine_allocation("judge", 1).is_time_shared


def test_each_phase_leaves_room_for_the_sleeping_processes_within_a_memory_cap():
    memory = GpuMemory(device_bytes=96 << 30, usable_fraction=0.25)
    placement = compute_placement(load_config("mars-qwen3-1.7b"), 1, True, gpu_memory=memory, is_time_shared=True)
    assert 96 * placement.ranks[0].memory_fraction == pytest.approx(0.9 * 24 - 2 * 1.5)
    assert 96 * placement.engines["system1"][0].memory_fraction == pytest.approx((0.9 * 24 - 1.5) / 2)


@pytest.mark.parametrize(
    ("driver_gib", "configured_gib", "expected"),
    [
        (0, None, GpuMemory(80 << 30)),
        (0, 24, GpuMemory(24 << 30)),
        (24, None, GpuMemory(24 << 30)),
        (24, 80, GpuMemory(80 << 30)),
        (96, 24, GpuMemory(96 << 30, usable_fraction=0.25)),
    ],
)
def test_gpu_memory_setting_overrides_the_size_of_the_drivers_gpu(monkeypatch, driver_gib, configured_gib, expected):
    properties = SimpleNamespace(total_memory=driver_gib << 30)
    monkeypatch.setattr("torch.cuda.device_count", lambda: int(driver_gib > 0))
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda index: properties)
    assert measure_gpu_memory(ClusterConfig(gpu_memory=configured_gib)) == expected


def test_tensor_parallel_engines_cannot_be_time_shared():
    config = load_config("mars-qwen3-1.7b", ["pools.system2.tensor_parallel=2"])
    with pytest.raises(UserError, match="tensor_parallel, engines need their GPUs exclusively"):
        compute_placement(config, 8, training=True, is_time_shared=True)
