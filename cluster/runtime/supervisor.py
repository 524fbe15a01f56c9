"""Keeps a pool of actors at its target size: starts, health-checks, replaces and drains its replicas."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, Protocol

import ray

from cluster.runtime.failures import ACTOR_ERRORS, MAX_CONSECUTIVE_FAILURES, RestartLimiter, format_actor_failure
from cluster.runtime.launcher import ActorLauncher, ActorRecord
from cluster.runtime.replica import Replica, ReplicaState
from cluster.runtime.task_group import run_in_background
from marl.config.resources import ClusterConfig
from marl.errors import UserError
from marl.reporting.console import logger

STARTUP_TIMEOUT_MULTIPLIER = 6
"""The startup timeout as a multiple of `cluster.hang`. Startup can include a model download."""
CLOSE_TIMEOUT_SECONDS = 10
MAX_HEALTH_CHECK_SECONDS = 5.0


class ReplicaFactory(Protocol):
    """Creates and initializes one kind of actor for a `PoolSupervisor`."""

    def create_actor(self, index: int) -> ActorRecord:
        """Create the actor of the replica with this `index` in its pool."""

    async def start_replica(self, replica: Replica) -> None:
        """Initialize a replica that Ray has scheduled. The startup timeout applies."""

    async def on_started(self, replica: Replica, fail_replica: Callable[[str], None]) -> None:
        """Finish preparing `replica`, without a timeout. Calling `fail_replica(reason)` at any time replaces it."""

    def on_stopped(self, replica: Replica) -> None:
        """Release the state of a replica that has left the pool."""


class PoolSupervisor:
    """Supervises the replicas of one pool."""

    def __init__(
        self,
        factory: ReplicaFactory,
        target_size: int,
        launcher: ActorLauncher,
        on_membership_change: Callable[[], None],
        get_progress: Callable[[], int],
    ) -> None:
        """Configure the pool, which `run` starts. `get_progress` returns a count that rises while the run advances."""
        self.target_size = target_size
        self.replacement_count = 0
        self.replicas: dict[int, Replica] = {}
        """The pool's membership, by replica index. `WeightSync` reads this dictionary too."""
        self._factory = factory
        self._launcher = launcher
        self._config = launcher.config
        self._on_membership_change = on_membership_change
        self._get_progress = get_progress
        self._tasks: dict[int, asyncio.Task[None]] = {}
        """For each replica index, the task that runs the replica and its replacements."""
        self._needs_resize = asyncio.Event()
        self._has_been_ready = False
        self._last_scheduled_time = 0.0

    @property
    def ready_handles(self) -> dict[int, Any]:
        """The actor handles that can take requests, by replica id."""
        return {
            replica.id: replica.handle
            for replica in self.replicas.values()
            if replica.state == "ready" and not replica.failure_reason
        }

    @property
    def is_ready(self) -> bool:
        """Whether a replica is ready and none is starting. Replicas that wait for resources are ignored."""
        return bool(self.ready_handles) and all(replica.state != "starting" for replica in self.replicas.values())

    def resize_pool(self, target_size: int) -> None:
        self.target_size = target_size
        self._needs_resize.set()

    async def run(self) -> None:
        """Add and remove replicas to match `target_size`, until cancelled."""
        async with run_in_background() as spawn_task:
            while True:
                self._needs_resize.clear()
                active_indices = [
                    index
                    for index, task in self._tasks.items()
                    if self._get_state(index) != "draining" and not task.cancelling()
                ]
                # Keep replica 0, whose resources are reserved, and then prefer ready replicas and low indices.
                active_indices.sort(key=lambda index: (index > 0, self._get_state(index) != "ready", index))
                for index in active_indices[self.target_size :]:
                    self._remove_replica(index)
                free_indices = (index for index in itertools.count() if index not in self._tasks)
                for index in itertools.islice(free_indices, max(0, self.target_size - len(active_indices))):
                    self._tasks[index] = spawn_task(self._supervise_replica(index))
                await self._needs_resize.wait()

    def _get_state(self, index: int) -> ReplicaState:
        return self.replicas[index].state if index in self.replicas else "pending"

    def _set_state(self, replica: Replica, state: ReplicaState) -> None:
        replica.state = state
        self._on_membership_change()

    def _remove_replica(self, index: int) -> None:
        """Drain the replica at `index` if it is ready, and otherwise stop it immediately."""
        if self._get_state(index) == "ready":
            self._set_state(self.replicas[index], "draining")
        else:
            self._tasks[index].cancel()

    def _fail_replica(self, replica: Replica, reason: str) -> None:
        replica.failure_reason = reason
        self._on_membership_change()
        self._launcher.kill_actor(replica.actor)

    async def _supervise_replica(self, index: int) -> None:
        """Run a replica at `index` and replace it after each failure. Raise UserError if it keeps failing."""
        restart_limiter = RestartLimiter(self._get_progress)
        try:
            while True:
                replica = Replica(self._factory.create_actor(index))
                failure_reason = await self._run_replica(index, replica)
                if not failure_reason:
                    return
                if restart_limiter.record_failure():
                    message = f"Actor {replica.actor.name} failed {MAX_CONSECUTIVE_FAILURES} consecutive times."
                    log_directory = self._launcher.log_directory
                    hint = f" See its log in {log_directory}." if log_directory else ""
                    raise UserError(f"{message} {failure_reason}{hint}")
                self.replacement_count += 1
                logger.warning("Replacing %s. %s", replica.actor.name, failure_reason)
        finally:
            del self._tasks[index]
            self._needs_resize.set()

    async def _run_replica(self, index: int, replica: Replica) -> str | None:
        """Start, monitor and stop `replica`. Return its failure reason, or None if it was removed by scaling down."""
        self.replicas[index] = replica
        try:
            await self._start_replica(replica)
            await self._factory.on_started(replica, functools.partial(self._fail_replica, replica))
            if not replica.failure_reason:
                self._has_been_ready = True
                self._set_state(replica, "ready")
                await self._monitor_replica(replica)
        except ACTOR_ERRORS as error:
            # If no replica has ever started, an exception is a bug or a wrong setting that a replacement would repeat.
            if isinstance(error, ray.exceptions.RayTaskError) and not self._has_been_ready:
                raise
            replica.failure_reason = replica.failure_reason or format_actor_failure(error, self._config.hang)
        finally:
            del self.replicas[index]
            self._on_membership_change()
            self._factory.on_stopped(replica)
            await self._stop_replica(replica)
        return None if replica.state == "draining" else replica.failure_reason

    async def _start_replica(self, replica: Replica) -> None:
        replica.node_id, replica.pid = await self._wait_until_scheduled(replica)
        self._set_state(replica, "starting")
        await asyncio.wait_for(self._factory.start_replica(replica), STARTUP_TIMEOUT_MULTIPLIER * self._config.hang)

    async def _wait_until_scheduled(self, replica: Replica) -> tuple[str, int]:
        """Return the node id and pid of `replica`. `cluster.deadline` applies only while all replicas are pending."""
        location: asyncio.Future[tuple[str, int]] = asyncio.ensure_future(replica.handle.get_location.remote())
        start_time = time.monotonic()
        try:
            while True:
                done, _ = await asyncio.wait([location], timeout=1)
                if done:
                    return location.result()
                if any(other.state != "pending" for other in self.replicas.values()):
                    self._last_scheduled_time = time.monotonic()
                elif time.monotonic() - max(self._last_scheduled_time, start_time) > self._config.deadline:
                    raise self._launcher.build_resource_timeout_error(replica.actor.name, replica.actor.demand)
        finally:
            location.cancel()

    async def _monitor_replica(self, replica: Replica) -> None:
        """Check the health of `replica` and record its load, until it has failed or drained."""
        timeout_seconds = self._config.hang
        interval_seconds = get_health_check_interval(self._config)
        while not replica.failure_reason:
            # Read before the delay, so that clients have one interval to stop sending requests to a draining replica.
            was_draining = replica.state == "draining"
            health_check = replica.handle.check_health_later.remote(interval_seconds, timeout_seconds / 2)
            replica.load = await asyncio.wait_for(health_check, interval_seconds + timeout_seconds)
            if was_draining and not replica.load:
                return

    async def _stop_replica(self, replica: Replica) -> None:
        """Kill the actor of `replica`. Close a healthy one first, because vLLM has subprocesses to stop."""
        try:
            if replica.state in ("ready", "draining") and not replica.failure_reason:
                with contextlib.suppress(*ACTOR_ERRORS):
                    await asyncio.wait_for(replica.handle.close.remote(), CLOSE_TIMEOUT_SECONDS)
        finally:
            self._launcher.kill_actor(replica.actor)


def get_health_check_interval(config: ClusterConfig) -> float:
    """Return the seconds between health checks, which also sample the load for the autoscaler's window."""
    return min(MAX_HEALTH_CHECK_SECONDS, config.scale_seconds / 8, config.hang / 8)


def get_status_interval(config: ClusterConfig) -> float:
    """Return the seconds between updates of the run's status and of the pools' sizes, which call no actor."""
    return min(1.0, get_health_check_interval(config))
