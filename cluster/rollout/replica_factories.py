"""The `ReplicaFactory` of each kind of pool: engines, tool workers and rollout workers."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from actors.engine_actor import EngineActor
from actors.rollout_actor import RolloutActor
from actors.tool_actor import ToolActor
from cluster.planning.plan import Plan
from cluster.runtime.launcher import ActorLauncher, ActorRecord
from cluster.runtime.replica import Replica
from cluster.runtime.time_sharing import TimeSharing
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import ToolSpec

if TYPE_CHECKING:  # It imports the learner, which evaluation and serving do not need.
    from cluster.training.weight_sync import WeightSync

MAX_CONCURRENT_CALLS = 10_000


@dataclass
class BaseFactory:
    """Creates named replicas, and has no lifecycle hooks."""

    launcher: ActorLauncher
    plan: Plan

    async def on_started(self, replica: Replica, fail_replica: Callable[[str], None]) -> None:
        pass

    def on_stopped(self, replica: Replica) -> None:
        pass

    def _create_pool_actor(
        self, actor_class: type, pool: str, role: str, index: int, initial_size: int, **options: Any
    ) -> ActorRecord:
        return self.launcher.create_actor(
            actor_class,
            f"{pool}-{index}",
            role,
            is_scale_up=index >= initial_size,
            max_concurrency=MAX_CONCURRENT_CALLS,
            **options,
        )


@dataclass
class EngineFactory(BaseFactory):
    """Creates the engines of `pool`, and registers them for weight updates."""

    pool: str
    weight_sync: "WeightSync | None"
    """None if the pool's weights are loaded from disk and never change."""
    time_sharing: TimeSharing | None
    """None outside training."""

    def create_actor(self, index: int) -> ActorRecord:
        placement = self.plan.placement
        return self._create_pool_actor(
            EngineActor,
            self.pool,
            "engine",
            index,
            initial_size=len(placement.engines[self.pool]),
            allocation=placement.get_engine_allocation(self.pool, index),
            thread_count=self.plan.max_threads,
        )

    async def start_replica(self, replica: Replica) -> None:
        if self.plan.config.cluster.threads is None:
            await replica.handle.limit_threads.remote()
        is_training = self.weight_sync is not None
        model, spec = self.plan.build_engine_spec(self.pool, replica.actor.allocation, training=is_training)
        if not (self.time_sharing and spec.is_time_shared):
            await replica.handle.initialize.remote(self.plan.engine_kind, model, spec)
            return
        await replica.handle.import_engine.remote(self.plan.engine_kind)
        async with self.time_sharing.hold_engine_phase():
            await replica.handle.initialize.remote(self.plan.engine_kind, model, spec)
            self.time_sharing.add_engine(replica)

    async def on_started(self, replica: Replica, fail_replica: Callable[[str], None]) -> None:
        if self.weight_sync:
            await self.weight_sync.register_engine(replica, self.pool, fail_replica)

    def on_stopped(self, replica: Replica) -> None:
        if self.weight_sync:
            self.weight_sync.unregister_engine(replica)


@dataclass
class ToolWorkerFactory(BaseFactory):
    """Creates tool workers. The first one that starts resolves `tool_specs`."""

    tool_specs: asyncio.Future[tuple[ToolSpec, ...]]

    def create_actor(self, index: int) -> ActorRecord:
        return self._create_pool_actor(ToolActor, "tools", "tools", index, self.plan.config.rollout.tool_workers)

    async def start_replica(self, replica: Replica) -> None:
        tool_specs = await replica.handle.initialize.remote(self.plan.config, self.plan.index_directory)
        if not self.tool_specs.done():
            self.tool_specs.set_result(tool_specs)


@dataclass
class RolloutWorkerFactory(BaseFactory):
    """Creates rollout workers, which start once `tool_specs` is resolved."""

    tool_specs: asyncio.Future[tuple[ToolSpec, ...]]
    chat_tokenizers: dict[str, ChatTokenizer]
    """Loaded in advance, because loading blocks the event loop on which other actors' timeouts run."""
    batch_actor: Any
    """The handle of a training run's `BatchActor`, or None."""

    def create_actor(self, index: int) -> ActorRecord:
        return self._create_pool_actor(RolloutActor, "rollout", "worker", index, self.plan.config.rollout.workers)

    async def start_replica(self, replica: Replica) -> None:
        tool_specs = await asyncio.shield(self.tool_specs)
        await replica.handle.initialize.remote(self.plan.config, self.chat_tokenizers, tool_specs, self.batch_actor)
