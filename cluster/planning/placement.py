"""Assigns GPUs, and fractions of their memory, to learner ranks and engines."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

from marl.config import Config
from marl.config.resources import MAX_POOL_SIZE, ClusterConfig, PoolConfig
from marl.errors import UserError
from marl.plugins.workflows import load_workflow_spec

MAX_GPU_MEMORY_FRACTION = 0.9
COLOCATED_ENGINE_MEMORY_FRACTION = 0.32
"""The memory fraction of all engines together on a GPU that also has a learner rank."""
SLEEPING_PROCESS_BYTES = 3 << 29
"""The GPU memory that a sleeping engine or an offloaded rank keeps: its CUDA context, graphs and communicators."""
ASSUMED_GPU_BYTES = 80 << 30
JUDGE_REPLY_TOKENS = 16
"""The judge's load in `_estimate_pool_work`. It gives one short verdict per episode, whatever its max_tokens is."""


@dataclass(frozen=True)
class GpuMemory:
    """The memory of each GPU."""

    device_bytes: int = ASSUMED_GPU_BYTES
    """The total, to which memory fractions refer."""
    usable_fraction: float = 1.0
    """The part that `cluster.gpu_memory` allows."""

    def compute_fraction(self, share: float, sleeping_process_count: int = 0) -> float:
        """Return the fraction of the device that is `share` of the usable memory, less that of sleeping processes."""
        return share * self.usable_fraction - sleeping_process_count * SLEEPING_PROCESS_BYTES / self.device_bytes


ASSUMED_GPU_MEMORY = GpuMemory()


@dataclass(frozen=True)
class GpuAllocation:
    """The GPUs of one process, and the fraction of each GPU's memory that it may use."""

    gpu_indices: tuple[int, ...] = ()
    """Empty on a CPU. The indices only determine which processes share a GPU: Ray selects the physical devices."""
    memory_fraction: float = 0.0
    is_time_shared: bool = False
    """Whether the process has its memory only in its own phase."""


@dataclass(frozen=True)
class Placement:
    """The initial allocations of a run's learner ranks and engines."""

    ranks: list[GpuAllocation]
    engines: dict[str, list[GpuAllocation]]
    """The allocations of each pool's initial replicas, by pool name."""
    max_gpu_count: int = 0
    """The number of GPUs that the run may use. Pools may scale up onto the idle ones."""
    gpu_memory: GpuMemory = ASSUMED_GPU_MEMORY

    @property
    def is_time_shared(self) -> bool:
        return any(allocation.is_time_shared for allocation in self.ranks)

    @property
    def is_colocated(self) -> bool:
        """Whether an engine is on the GPU of a learner rank."""
        return any(self.processes_per_gpu[index] > 1 for allocation in self.ranks for index in allocation.gpu_indices)

    @property
    def processes_per_gpu(self) -> Counter[int]:
        """The number of processes on each GPU in use, by GPU index."""
        allocations = itertools.chain(self.ranks, *self.engines.values())
        return Counter(gpu_index for allocation in allocations for gpu_index in allocation.gpu_indices)

    @property
    def gpu_count(self) -> int:
        """The number of GPUs in use at the start."""
        return len(self.processes_per_gpu)

    def get_engine_allocation(self, pool: str, replica_index: int) -> GpuAllocation:
        """Return the allocation of a replica of `pool`. A replica beyond the initial ones gets dedicated GPUs."""
        allocations = self.engines[pool]
        if replica_index < len(allocations) or not self.gpu_count:
            return allocations[replica_index % len(allocations)]
        gpu_indices = range(self.gpu_count, self.gpu_count + len(allocations[0].gpu_indices))
        return GpuAllocation(tuple(gpu_indices), self.gpu_memory.compute_fraction(MAX_GPU_MEMORY_FRACTION))

    def format_summary(self) -> str:
        """Return one line that lists the devices of the learner and of each pool."""
        summaries = []
        if self.ranks:
            summaries.append(f"learner: {self._format_allocations(self.ranks)}")
        for pool, allocations in self.engines.items():
            summaries.append(f"{pool}: {self._format_allocations(allocations)}")
        if self.is_time_shared:
            summaries.append("time-shared")
        return "; ".join(summaries) or "no engines"

    def _format_allocations(self, allocations: list[GpuAllocation]) -> str:
        if not self.gpu_count:
            return f"{len(allocations)} on CPU"
        return ", ".join(
            f"GPU {'+'.join(map(str, allocation.gpu_indices))} ({allocation.memory_fraction:.0%})"
            for allocation in allocations
        )


def compute_placement(
    config: Config,
    available_gpu_count: int,
    training: bool,
    has_engines: bool = True,
    gpu_memory: GpuMemory = ASSUMED_GPU_MEMORY,
    is_time_shared: bool = False,
) -> Placement:
    """Assign the first GPUs to learner ranks and the rest to engines, which share the ranks' GPUs if none remain.

    With `is_time_shared`, the ranks and the engines are both spread over all GPUs.
    """
    gpu_count = available_gpu_count if config.cluster.gpus is None else config.cluster.gpus
    if gpu_count > available_gpu_count:
        raise UserError(
            f"cluster.gpus={gpu_count} exceeds the {available_gpu_count} available GPUs. Lower it or add GPUs."
        )
    pools = _get_pools(config) if has_engines else {}
    default_rank_count = gpu_count // 2 if has_engines and not is_time_shared else gpu_count
    rank_count = _count_ranks(config, default_rank_count) if training else 0
    if 0 < gpu_count < rank_count:
        setting = "ranks" if config.learner.ranks else "sequence_parallel"
        raise UserError(
            f"learner.{setting}={rank_count} exceeds the {gpu_count} available GPUs. "
            "Each rank needs one GPU, so lower it."
        )
    first_engine_index = 0 if is_time_shared else rank_count
    engine_gpu_count = gpu_count - first_engine_index
    replica_counts = _allocate_replicas(pools, _estimate_pool_work(config), engine_gpu_count)
    parallel_sizes = {name: pool.tensor_parallel for name, pool in pools.items() if pool.tensor_parallel > 1}
    if parallel_sizes and is_time_shared:
        raise UserError(
            f"With pools.{min(parallel_sizes)}.tensor_parallel, engines need their GPUs exclusively. "
            "Remove it, or cluster.time_sharing=true."
        )
    parallel_gpu_count = sum(size * replica_counts[name] for name, size in parallel_sizes.items())
    max_parallel_gpu_count = engine_gpu_count
    if not training and len(parallel_sizes) < len(pools):  # The other pools need a GPU, and have no rank's to share.
        max_parallel_gpu_count -= 1
    if parallel_sizes and parallel_gpu_count > max_parallel_gpu_count:
        raise UserError(
            f"With pools.{min(parallel_sizes)}.tensor_parallel, engines need {parallel_gpu_count} GPUs exclusively, "
            f"but {max(0, engine_gpu_count)} are available for all engines. Lower tensor_parallel or learner.ranks."
        )
    if not gpu_count:
        allocation = GpuAllocation(is_time_shared=is_time_shared)
        engines = {name: [allocation] * count for name, count in replica_counts.items()}
        return Placement([allocation] * rank_count, engines)
    first_parallel_index = gpu_count - parallel_gpu_count
    engine_gpus = _assign_engine_gpus(replica_counts, parallel_sizes, first_engine_index, first_parallel_index)
    return _allocate_gpu_memory(engine_gpus, rank_count, gpu_count, gpu_memory, is_time_shared)


def measure_gpu_memory(config: ClusterConfig) -> GpuMemory:
    """Return `cluster.gpu_memory`, which defaults to the size of the driver's first GPU and limits a larger one."""
    import torch

    driver_bytes = torch.cuda.get_device_properties(0).total_memory if torch.cuda.device_count() else 0
    if not config.gpu_memory:
        return GpuMemory(driver_bytes or ASSUMED_GPU_BYTES)
    usable_bytes = int(config.gpu_memory * 2**30)
    device_bytes = max(driver_bytes, usable_bytes)  # A cluster's GPUs may be larger than the driver's.
    return GpuMemory(device_bytes, usable_bytes / device_bytes)


def count_unshared_gpus(config: Config, training: bool, has_engines: bool = True) -> int:
    """Return the GPUs with which every pool has its minimum size, and no rank or engine shares a GPU."""
    if not has_engines:
        return _count_ranks(config, 1)
    pools = _get_pools(config).values()
    engine_gpu_count = sum((pool.replicas or pool.min or 1) * pool.tensor_parallel for pool in pools)
    rank_count = _count_ranks(config, engine_gpu_count) if training else 0
    return engine_gpu_count + rank_count


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Without them bfloat16 is emulated, and slower than float32."""
    import torch

    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _assign_engine_gpus(
    replica_counts: dict[str, int], parallel_sizes: dict[str, int], first_index: int, first_parallel_index: int
) -> dict[str, list[tuple[int, ...]]]:
    """Return the GPU indices of each replica, by pool name.

    The tensor-parallel pools in `parallel_sizes` get dedicated GPUs from `first_parallel_index` on. The other pools
    take the GPUs from `first_index` up to those in round-robin order, or the ranks' GPUs if there are none between.
    """
    is_colocated = first_parallel_index == first_index
    dedicated_indices = itertools.count(first_parallel_index)
    shared_indices = itertools.cycle(range(0 if is_colocated else first_index, first_parallel_index))
    engine_gpus = {}
    for pool, replica_count in replica_counts.items():
        indices = dedicated_indices if pool in parallel_sizes else shared_indices
        gpus_per_replica = parallel_sizes.get(pool, 1)
        engine_gpus[pool] = [tuple(itertools.islice(indices, gpus_per_replica)) for _ in range(replica_count)]
    return engine_gpus


def _allocate_gpu_memory(
    engine_gpus: dict[str, list[tuple[int, ...]]],
    rank_count: int,
    gpu_count: int,
    memory: GpuMemory,
    is_time_shared: bool,
) -> Placement:
    """Divide each GPU's memory between its learner rank, if it has one, and its engines."""
    engines_per_gpu = Counter(gpu_indices[0] for replicas in engine_gpus.values() for gpu_indices in replicas)

    def allocate_engine(gpu_indices: tuple[int, ...]) -> GpuAllocation:
        engine_count = engines_per_gpu[gpu_indices[0]]
        if gpu_indices[0] >= rank_count:
            return GpuAllocation(gpu_indices, memory.compute_fraction(MAX_GPU_MEMORY_FRACTION) / engine_count)
        if is_time_shared:
            total_fraction = memory.compute_fraction(MAX_GPU_MEMORY_FRACTION, sleeping_process_count=1)
        else:
            total_fraction = memory.compute_fraction(COLOCATED_ENGINE_MEMORY_FRACTION)
        return GpuAllocation(gpu_indices, total_fraction / engine_count, is_time_shared)

    def allocate_rank(gpu_index: int) -> GpuAllocation:
        engine_count = engines_per_gpu[gpu_index]
        if engine_count and not is_time_shared:
            fraction = memory.compute_fraction(MAX_GPU_MEMORY_FRACTION - COLOCATED_ENGINE_MEMORY_FRACTION)
        else:
            fraction = memory.compute_fraction(MAX_GPU_MEMORY_FRACTION, sleeping_process_count=engine_count)
        if fraction <= 0:
            raise UserError(f"{engine_count} engines leave no memory for the learner on their GPU. Use fewer replicas.")
        return GpuAllocation((gpu_index,), fraction, is_time_shared)

    return Placement(
        ranks=[allocate_rank(gpu_index) for gpu_index in range(rank_count)],
        engines={pool: list(map(allocate_engine, replicas)) for pool, replicas in engine_gpus.items()},
        max_gpu_count=gpu_count,
        gpu_memory=memory,
    )


def _count_ranks(config: Config, default_count: int) -> int:
    """Return `learner.ranks`, or else `default_count` rounded down to whole sequence groups, and at least one group."""
    group_size = config.learner.sequence_parallel
    return config.learner.ranks or group_size * max(1, default_count // group_size)


def _get_pools(config: Config) -> dict[str, PoolConfig]:
    return {name: config.pools.get(name, PoolConfig()) for name in config.role_pools.values()}


def _estimate_pool_work(config: Config) -> dict[str, float]:
    """Estimate each pool's relative load: the reply tokens of its roles, for one turn of the workflow."""
    estimate_calls = load_workflow_spec(config.workflow).estimate_calls_per_turn
    calls_per_turn = estimate_calls(config.options) if estimate_calls else {}
    work: dict[str, float] = defaultdict(float)
    for role, pool in config.role_pools.items():
        reply_tokens: float = config.roles[role].max_tokens
        if role == config.judge.role:
            reply_tokens = min(reply_tokens, JUDGE_REPLY_TOKENS)
        else:
            reply_tokens *= calls_per_turn.get(role, 1)
        work[pool] += reply_tokens
    return work


def _allocate_replicas(pools: dict[str, PoolConfig], work: dict[str, float], gpu_count: int) -> dict[str, int]:
    """Start each pool at its minimum, then add replicas to the pool with the most `work` per GPU while GPUs remain."""
    replicas = {name: pool.replicas or pool.min or 1 for name, pool in pools.items()}
    while True:
        gpus_by_pool = {name: replicas[name] * pool.tensor_parallel for name, pool in pools.items()}
        free_count = gpu_count - sum(gpus_by_pool.values())
        work_per_gpu = {
            name: work[name] / gpus_by_pool[name]
            for name, pool in pools.items()
            if replicas[name] < (pool.replicas or pool.max or MAX_POOL_SIZE) and pool.tensor_parallel <= free_count
        }
        if not work_per_gpu:
            return replicas
        replicas[max(work_per_gpu, key=work_per_gpu.__getitem__)] += 1
