"""The driver's interface to the pools of engines, tool workers and rollout workers."""

import asyncio
import contextlib
import math
import time
from collections.abc import Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from actors.rollout_actor import PROGRESS_POLL_SECONDS
from actors.rpc.batching import BatchingClient
from actors.rpc.pool_client import PoolClient
from cluster.planning.plan import Plan
from cluster.rollout.admission import AdmissionController
from cluster.rollout.replica_factories import EngineFactory, RolloutWorkerFactory, ToolWorkerFactory
from cluster.runtime.autoscaler import Autoscaler
from cluster.runtime.failures import ACTOR_ERRORS
from cluster.runtime.launcher import ActorLauncher
from cluster.runtime.supervisor import PoolSupervisor, ReplicaFactory, get_status_interval
from cluster.runtime.task_group import run_in_background
from marl.config.resources import PoolConfig
from marl.data.tasks.exclusion import format_exclusion_hint
from marl.errors import UserError
from marl.records import Group, GroupSummary
from marl.reporting.console import logger
from marl.rollout.episode_scope import is_aborted
from marl.rollout.runner import RolloutRequest
from marl.rollout.tool_setup import needs_tool_workers
from marl.system.tracebacks import TRACEBACK_NOTE_KIND, TracebackFilter

if TYPE_CHECKING:
    from cluster.training.weight_sync import WeightSync

EPISODES_PER_ENGINE = 128
"""The default number of concurrent episodes per engine, if `engine.args` sets no batch size."""


class RolloutManager:
    """Generates groups of episodes on pools of actors, which it supervises and autoscales."""

    def __init__(
        self, launcher: ActorLauncher, plan: Plan, weight_sync: "WeightSync | None", batch_actor: Any = None
    ) -> None:
        """Configure the pools of `plan`. If `weight_sync` is None, all engines load their weights from disk.

        `batch_actor` is the handle of the `BatchActor` that `generate_stored_group` needs.
        """
        self.supervisors: dict[str, PoolSupervisor] = {}
        self.fixed_sizes: Mapping[str, int] = {}
        """Pool sizes that override the autoscaler, by pool name."""
        self._launcher = launcher
        self._plan = plan
        self._autoscalers: dict[str, Autoscaler] = {}
        self._rollout_client = PoolClient()
        self._completed_group_count = 0
        self._traceback_filter = TracebackFilter()
        self._membership_version = 0
        self._membership_changed = asyncio.Event()
        self._admission = AdmissionController(self._compute_episode_limit)
        engine_args = plan.config.engine.args
        self._episodes_per_engine = (
            engine_args.get("max_batch") or engine_args.get("max_num_seqs") or EPISODES_PER_ENGINE
        )
        self._add_engine_pools(weight_sync)
        if plan.has_rollouts:
            self._add_worker_pools(batch_actor)

    @property
    def episode_capacity(self) -> int:
        """The number of episodes to submit so that some wait for admission, even with every pool at its maximum."""
        engine_count = max(1, sum(self._autoscalers[pool].max_size for pool in self._plan.placement.engines))
        default_limit = max(self._episodes_per_engine, EPISODES_PER_ENGINE) * engine_count
        return 2 * (self._plan.config.rollout.max_episodes or default_limit)

    async def generate_group(self, request: RolloutRequest) -> Group:
        """Wait for admission and run the group. If its worker fails, the group restarts on another worker."""
        return await self._run_group(request, is_stored=False)

    async def generate_stored_group(self, request: RolloutRequest) -> GroupSummary:
        """Like `generate_group`, but the worker sends the group to the batch actor, and only its summary returns."""
        return await self._run_group(request, is_stored=True)

    def get_background_coroutines(self) -> list[Coroutine[Any, Any, None]]:
        """Return the coroutines that must run while the manager is in use. They start all pools concurrently."""
        supervisor_loops = [supervisor.run() for supervisor in self.supervisors.values()]
        polls = [self._poll_running_episodes()] if self._plan.has_rollouts else []
        return [*supervisor_loops, self._autoscale_pools(), *polls]

    async def wait_until_ready(self) -> None:
        """Wait until every pool has a ready replica and no replica that is still starting."""
        while not all(supervisor.is_ready for supervisor in self.supervisors.values()):
            self._membership_changed.clear()
            await self._membership_changed.wait()

    def trim_engine_memory(self) -> None:
        """Ask every ready engine to free its cache, and do not wait for it."""
        for pool in self._plan.placement.engines:
            for handle in self.supervisors[pool].ready_handles.values():
                handle.trim_memory.remote()

    def get_pool_status(self) -> dict[str, dict[str, Any]]:
        """Return the entry of each pool in `marl status`, by pool name."""
        return {
            pool: {
                "size": supervisor.target_size,
                "min": self._autoscalers[pool].min_size,
                "max": self._autoscalers[pool].max_size,
                "fixed": pool in self.fixed_sizes,
                "replaced": supervisor.replacement_count,
                "members": [replica.get_status() for _, replica in sorted(supervisor.replicas.items())],
            }
            for pool, supervisor in self.supervisors.items()
        }

    async def _run_group(self, request: RolloutRequest, is_stored: bool) -> Any:
        async with self._admission.admit_group(len(request.episode_indices), request.step) as admission_id:
            try:
                group = await self._rollout_client.call((admission_id, request, is_stored), _select_least_loaded)
            except Exception as error:
                if request.is_scored and not isinstance(error, UserError):
                    error.add_note(format_exclusion_hint(request.task, self._plan.config.data.exclude))
                raise
        self._completed_group_count += 1
        errors = [episode.error for episode in group.episodes if is_aborted(episode)]
        if errors:
            logger.warning("%d of a group's %d episodes failed. %s", len(errors), len(group.episodes), errors[0])
        for episode in group.episodes:
            for note in episode.notes if episode.error else ():
                if note["kind"] == TRACEBACK_NOTE_KIND and self._traceback_filter.record_traceback(note["text"]):
                    logger.warning("%s\n%s", episode.error, note["text"])
        return group

    def _add_engine_pools(self, weight_sync: "WeightSync | None") -> None:
        plan = self._plan
        time_sharing = weight_sync.time_sharing if weight_sync else None
        for pool, allocations in plan.placement.engines.items():
            pool_config = plan.config.pools.get(pool, PoolConfig())
            pool_weight_sync = weight_sync if plan.get_trained_policies(pool) else None
            factory = EngineFactory(self._launcher, plan, pool, pool_weight_sync, time_sharing)
            self._add_pool(pool, factory, len(allocations), pool_config.min, pool_config.max, pool_config.target)
            if pool_weight_sync:
                pool_weight_sync.add_pool(self.supervisors[pool].replicas)

    def _add_worker_pools(self, batch_actor: Any) -> None:
        plan = self._plan
        rollout = plan.config.rollout
        tool_specs = asyncio.get_running_loop().create_future()
        if needs_tool_workers(plan.config):
            tool_factory = ToolWorkerFactory(self._launcher, plan, tool_specs)
            self._add_pool(
                "tools", tool_factory, rollout.tool_workers, None, rollout.max_tool_workers, rollout.tool_target
            )
        else:
            tool_specs.set_result(())
        rollout_factory = RolloutWorkerFactory(self._launcher, plan, tool_specs, plan.chat_tokenizers, batch_actor)
        self._add_pool("rollout", rollout_factory, rollout.workers, None, rollout.max_workers, rollout.target)

    def _add_pool(
        self,
        pool: str,
        factory: ReplicaFactory,
        initial_size: int,
        min_size: int | None,
        max_size: int | None,
        target_load: int,
    ) -> None:
        """Create a pool's supervisor and autoscaler. `min_size` and `max_size` default to `initial_size`."""
        self.supervisors[pool] = PoolSupervisor(
            factory,
            initial_size,
            self._launcher,
            on_membership_change=self._broadcast_membership,
            get_progress=lambda: self._completed_group_count,
        )
        self._autoscalers[pool] = Autoscaler(
            min_size or initial_size, max_size or initial_size, target_load, self._plan.config.cluster.scale_seconds
        )

    async def _autoscale_pools(self) -> None:
        """Periodically resize each pool to its fixed size, or else to its autoscaler's target."""
        while True:
            await asyncio.sleep(get_status_interval(self._plan.config.cluster))
            # Admission caps the measured load, so pools scale on an estimate that includes the waiting episodes.
            demand_ratio = 1 + self._admission.waiting_count / max(1, self._admission.running_count)
            for pool, supervisor in self.supervisors.items():
                current_size = supervisor.target_size
                target_size = self.fixed_sizes.get(pool)
                if not target_size:
                    load = round(demand_ratio * sum(replica.load for replica in supervisor.replicas.values()))
                    target_size = self._autoscalers[pool].compute_target_size(time.monotonic(), load, current_size)
                if target_size != current_size:
                    logger.info("Scaling %s from %d to %d.", pool, current_size, target_size)
                    supervisor.resize_pool(target_size)

    async def _poll_running_episodes(self) -> None:
        """While groups wait for admission, release the capacity of finished episodes in unfinished groups."""

        polled_ids: set[int] = set()

        async def poll_worker(replica_id: int, handle: Any) -> None:
            counts: dict[int, int] = {}
            with contextlib.suppress(*ACTOR_ERRORS):  # The supervisor replaces a worker that is dead or unresponsive.
                while self._admission.waiting_count:
                    counts = await handle.wait_for_progress.remote(counts)
                    self._admission.update_running(counts)
            polled_ids.remove(replica_id)

        async with run_in_background() as spawn_task:
            while True:
                await asyncio.sleep(PROGRESS_POLL_SECONDS)
                for replica_id, handle in self.supervisors["rollout"].ready_handles.items():
                    if self._admission.waiting_count and replica_id not in polled_ids:
                        polled_ids.add(replica_id)
                        spawn_task(poll_worker(replica_id, handle))

    def _compute_episode_limit(self) -> float:
        """Return the number of episodes that may run concurrently on the engines that are ready."""
        config = self._plan.config
        if config.rollout.max_episodes:
            return config.rollout.max_episodes
        if not self._plan.placement.engines:  # Every role is on an endpoint, which limits its own requests.
            return math.inf
        ready_counts = {pool: len(self.supervisors[pool].ready_handles) for pool in self._plan.placement.engines}
        if not all(ready_counts.values()):  # Episodes would spend their timeout waiting for a replacement engine.
            return 0
        # The judge's engines add no capacity for the workflow.
        workflow_pools = {pool for role, pool in config.role_pools.items() if role != config.judge.role}
        return self._episodes_per_engine * sum(ready_counts[pool] for pool in workflow_pools or ready_counts)

    def _broadcast_membership(self) -> None:
        """Send the ready replicas of every pool to the rollout workers, before they are sent any further group."""
        self._membership_version += 1
        handles_by_pool = {pool: supervisor.ready_handles for pool, supervisor in self.supervisors.items()}
        self._rollout_client.update_replicas(handles_by_pool.pop("rollout"))
        for worker in self.supervisors["rollout"].replicas.values():
            if worker.state in ("ready", "draining"):
                worker.handle.update_membership.remote(self._membership_version, handles_by_pool)
        tool_handles = handles_by_pool.get("tools", {})
        for handle in tool_handles.values():
            handle.set_worker_count.remote(len(tool_handles))
        self._admission.admit_waiting()
        self._membership_changed.set()


def _select_least_loaded(request: Any, clients: Sequence[BatchingClient]) -> BatchingClient:
    return min(clients, key=lambda client: client.in_flight)
