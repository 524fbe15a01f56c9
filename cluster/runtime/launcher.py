"""Reserves a run's resources on the Ray cluster, and creates its actors on them."""

import asyncio
import os
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from actors.threads import get_node_core_counts
from cluster.planning.placement import GpuAllocation, Placement
from cluster.runtime.connection import get_cluster_address, read_autoscaler_limits
from marl.config.resources import ClusterConfig
from marl.errors import UserError
from marl.system.cpu import get_cpu_count

NODE_ROLES = ("learner", "engine", "worker", "tools")
"""If any node offers the resource `marl_ROLE`, actors of that role run only on such nodes."""
NO_GPUS = GpuAllocation()
SHARED_GPU_DEMAND = 0.01
"""What an actor requests of a reserved GPU, so that several actors fit in its bundle."""
DEFAULT_ACTOR_ENVIRONMENT = {
    # Processes share the cores, and a spinning OpenMP thread can occupy the core of the thread that it waits for.
    "GOMP_SPINCOUNT": "500",
    # Otherwise glibc returns every large tensor to the kernel, and the next one causes a page fault for each page.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "TOKENIZERS_PARALLELISM": "false",
    "VLLM_NO_USAGE_STATS": "1",
}
SYNCHRONOUS_ACTOR_ENVIRONMENT = {"GOMP_SPINCOUNT": "10000"}
"""For an actor that computes only while the others wait, and so competes with none for cores."""


def build_actor_environment(
    thread_count: int, has_gpu: bool, extra_defaults: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Return the environment variables of a Ray actor or a Ray Serve replica.

    `extra_defaults` overrides `DEFAULT_ACTOR_ENVIRONMENT`, and the driver's environment overrides both.
    """
    defaults = {**DEFAULT_ACTOR_ENVIRONMENT, **(extra_defaults or {})}
    environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
    environment["OMP_NUM_THREADS"] = str(thread_count)
    if not has_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


@dataclass(eq=False)
class ActorRecord:
    """A Ray actor that the launcher has created."""

    name: str
    handle: Any
    allocation: GpuAllocation
    demand: dict[str, float]
    """The Ray resources that it requests."""


@dataclass
class Bundle:
    """One bundle of a placement group. `node_id` is set once the group is placed."""

    group: PlacementGroup
    index: int
    node_id: str = ""


class ActorLauncher:
    """Owns a run's placement groups and actors. `close` releases all of them."""

    def __init__(
        self, config: ClusterConfig, placement: Placement, cpu_process_count: int, log_directory: Path | None
    ) -> None:
        """Request the resources of `placement`. `cpu_process_count` is the initial number of actors without a GPU."""
        self.config = config
        self.log_directory = log_directory
        self._placement = placement
        self._is_remote = get_cluster_address(config) is not None
        # Actors reserve a core each only if all of them fit. Otherwise some would never be scheduled.
        self._reserves_cores = self._is_remote and ray.available_resources().get("CPU", 0) >= cpu_process_count
        resource_names = set(ray.cluster_resources())
        if self._is_remote and placement.gpu_count:  # A run on CPUs must not make the autoscaler start GPU nodes.
            resource_names |= read_autoscaler_limits().keys()
        self._node_roles = {role for role in NODE_ROLES if config.node_roles or f"marl_{role}" in resource_names}
        self._actors: set[ActorRecord] = set()
        self._groups: list[PlacementGroup] = []
        self._demands = self._compute_reserved_demands()
        self._bundles: dict[int, Bundle] = {}
        """Both are keyed by GPU index, or by rank on CPUs."""
        # Ray places a group's largest bundles first, so a tensor-parallel engine would split the ranks of its group.
        multi_gpu_keys = [key for key, demand in self._demands.items() if demand.get("GPU", 0) > 1]
        self._create_group([key for key, demand in self._demands.items() if demand and key not in multi_gpu_keys])
        self._create_group(multi_gpu_keys)

    async def wait_for_resources(self) -> None:
        """Wait for the reserved resources, and assign them to the ranks in node order. Call before `create_actor`."""
        deadline = time.monotonic() + self.config.deadline
        for group in self._groups:
            while not await asyncio.to_thread(group.wait, 1):  # Ray rounds the timeout down to whole seconds.
                if time.monotonic() > deadline:
                    total_demand = sum(map(Counter, self._demands.values()), Counter())
                    raise self.build_resource_timeout_error("The run", total_demand)
        self._sort_bundles_by_node()

    def get_rank_node_ids(self) -> list[str | None]:
        """Return each rank's node id, or None for a rank that reserves nothing and so may run on any node."""
        ranks = range(len(self._placement.ranks))
        return [self._bundles[rank].node_id if rank in self._bundles else None for rank in ranks]

    def count_cores(self, node_id: str | None) -> int:
        """Return the cores of a node, or of the smallest node if `node_id` is None."""
        core_counts = get_node_core_counts()
        driver_core_count = get_cpu_count()
        core_count = core_counts.get(node_id or "") or min(core_counts.values(), default=driver_core_count)
        # Only a Ray that this process started inherits its CPU affinity and quota.
        return core_count if self._is_remote else min(core_count, driver_core_count)

    def create_actor(
        self,
        actor_class: type,
        name: str,
        role: str,
        allocation: GpuAllocation = NO_GPUS,
        thread_count: int = 1,
        is_scale_up: bool = False,
        is_synchronous: bool = False,
        **options: Any,
    ) -> ActorRecord:
        """Create an actor, and pass the path of its log file to its constructor.

        The `name` of a learner must end in `-RANK`. With `is_scale_up` the actor is additional to the plan, and on a
        remote cluster it always reserves a resource, so that Ray's autoscaler sees the demand. With `is_synchronous`
        it computes only while the other actors wait. `options` go to `ray.remote`.
        """
        gpu_count = len(allocation.gpu_indices)
        demand = self._compute_demand(role, gpu_count, is_scale_up)
        key = int(name.rpartition("-")[2]) if role == "learner" else min(allocation.gpu_indices, default=None)
        if key in self._bundles:
            bundle = self._bundles[key]
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(bundle.group, bundle.index)
            demand = {}
            if gpu_count:
                demand["GPU"] = gpu_count if gpu_count > 1 else SHARED_GPU_DEMAND
        extra_defaults = SYNCHRONOUS_ACTOR_ENVIRONMENT if is_synchronous else None
        remote_class = ray.remote(
            runtime_env={"env_vars": build_actor_environment(thread_count, gpu_count > 0, extra_defaults)},
            enable_task_events=False,  # Ray would report every call to the head node, for its dashboard.
            num_cpus=demand.get("CPU", 0),
            num_gpus=demand.get("GPU", 0),
            resources={resource: amount for resource, amount in demand.items() if resource not in ("CPU", "GPU")},
            **options,
        )(actor_class)
        log_path = self.log_directory / f"{name}.log" if self.log_directory else None
        actor = ActorRecord(name, remote_class.remote(log_path), allocation, demand)
        self._actors.add(actor)
        return actor

    def create_actor_on_node(self, node_id: str, actor_class: type, name: str, **options: Any) -> ActorRecord:
        """Create an actor that runs on the node `node_id` and reserves no resources."""
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
        return self.create_actor(actor_class, name, "", scheduling_strategy=strategy, **options)

    def build_resource_timeout_error(self, requester: str, demand: Mapping[str, float]) -> UserError:
        """Return the error for a `requester` whose `demand` was not met within `cluster.deadline`."""
        available = ray.available_resources()
        resources = ", ".join(f"{amount:g} {name} ({available.get(name, 0):g} free)" for name, amount in demand.items())
        return UserError(
            f"{requester} has waited {self.config.deadline:g} s (cluster.deadline) for {resources or 'a node'}. "
            "Add or free resources, or raise cluster.deadline."
        )

    def kill_actor(self, actor: ActorRecord) -> None:
        self._actors.discard(actor)
        ray.kill(actor.handle)

    def close(self) -> None:
        """Kill all actors and remove the placement groups."""
        for actor in list(self._actors):
            self.kill_actor(actor)
        for group in self._groups:
            ray.util.remove_placement_group(group)

    def _compute_reserved_demands(self) -> dict[int, dict[str, float]]:
        """Return the demands of the ranks, the shared GPUs and each pool's first engine, which no other may take."""
        placement = self._placement
        demands = {
            rank: self._compute_demand("learner", len(allocation.gpu_indices))
            for rank, allocation in enumerate(placement.ranks)
        }
        for allocations in placement.engines.values():
            for index, allocation in enumerate(allocations):
                gpu_indices = allocation.gpu_indices
                if gpu_indices and (index == 0 or placement.processes_per_gpu[gpu_indices[0]] > 1):
                    demands.setdefault(gpu_indices[0], self._compute_demand("engine", len(gpu_indices)))
        return demands

    def _compute_demand(self, role: str, gpu_count: int, is_scale_up: bool = False) -> dict[str, float]:
        """Return the Ray resources that one actor of `role` requests."""
        demand: dict[str, float] = {}
        if gpu_count:
            demand["GPU"] = gpu_count
        elif role in NODE_ROLES and (self._reserves_cores or (is_scale_up and self._is_remote)):
            demand["CPU"] = 1
        if role in self._node_roles:
            demand[f"marl_{role}"] = 1
        return demand

    def _create_group(self, keys: list[int]) -> None:
        """Create a placement group with one bundle for each of `keys`."""
        if keys:
            group = ray.util.placement_group([self._demands[key] for key in keys], "PACK")
            self._groups.append(group)
            self._bundles |= {key: Bundle(group, index) for index, key in enumerate(keys)}

    def _sort_bundles_by_node(self) -> None:
        """Exchange bundles of equal demand so that the lowest keys, which are the ranks, fill the fullest nodes.

        PACK uses few nodes, but puts a group's bundles on them in no particular order.
        """
        node_ids = {group.id: ray.util.placement_group_table(group)["bundles_to_node_id"] for group in self._groups}
        keys_by_demand = defaultdict(list)
        for key, bundle in sorted(self._bundles.items()):
            bundle.node_id = node_ids[bundle.group.id][bundle.index]
            keys_by_demand[frozenset(self._demands[key].items())].append(key)
        for keys in keys_by_demand.values():
            bundles = [self._bundles[key] for key in keys]
            bundle_counts = Counter(bundle.node_id for bundle in bundles)
            bundles.sort(key=lambda bundle: (-bundle_counts[bundle.node_id], bundle.node_id))
            self._bundles.update(zip(keys, bundles, strict=True))
