"""Lets the learner and the engines use the same GPUs in alternating phases."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal

from cluster.runtime.failures import ACTOR_ERRORS, format_actor_failure
from cluster.runtime.launcher import ActorLauncher
from cluster.runtime.replica import Replica
from cluster.runtime.task_group import run_in_background, shield_from_cancellation
from marl.records import Metrics

Phase = Literal["learner", "engines"]


class TimeSharing:
    """A lock on the shared GPUs, which any number of callers can hold for the same phase.

    The phase changes only when a caller needs the other one: either the engines sleep and the learner restores its
    state, or the learner offloads its state and the engines wake. Rollouts do not hold the lock, because a sleeping
    engine keeps its requests. A caller must not acquire the lock while it holds it for the other phase.

    If the run's placement is not time-shared, every method returns immediately.
    """

    def __init__(
        self,
        launcher: ActorLauncher,
        is_enabled: bool,
        offload_learner: Callable[[], Awaitable[None]],
        restore_learner: Callable[[], Awaitable[None]],
    ) -> None:
        self._launcher = launcher
        self._is_enabled = is_enabled
        self._offload_learner = offload_learner
        self._restore_learner = restore_learner
        self._engines: set[Replica] = set()
        self._phase: Phase | None = "learner"
        """None during a switch, and after one that failed."""
        self._holder_count = 0
        self._engine_request_count = 0
        self._switch_seconds = 0.0
        self._condition = asyncio.Condition()
        """Held during a switch, and notified when the phase or a count changes."""

    def add_engine(self, replica: Replica) -> None:
        """Make a started engine sleep in every learner phase. Call it within `hold_engine_phase`."""
        self._engines.add(replica)

    def hold_learner_phase(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Return a context manager in which the learner has its memory, and the engines sleep."""
        return self._hold_phase("learner") if self._is_enabled else contextlib.nullcontext()

    def hold_engine_phase(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Return a context manager in which the engines are awake. It waits for `request_engine_phase`.

        A replacement engine thus starts while the others sample, and not between two calls of a training step.
        """
        return self._hold_phase("engines") if self._is_enabled else contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def request_engine_phase(self) -> AsyncIterator[None]:
        """Keep the engines awake during the block, except while a caller holds the learner phase."""
        if not self._is_enabled:
            yield
            return
        self._engine_request_count += 1
        try:
            async with run_in_background(self._keep_engines_awake()):
                yield
        finally:
            self._engine_request_count -= 1

    def pop_metrics(self) -> Metrics:
        """Return the time spent switching phases since the previous call."""
        switch_seconds = self._switch_seconds
        self._switch_seconds = 0.0
        return {"time/switch": switch_seconds} if self._is_enabled else {}

    @contextlib.asynccontextmanager
    async def _hold_phase(self, phase: Phase) -> AsyncIterator[None]:
        async with self._condition:
            await self._condition.wait_for(lambda: self._phase == phase or self._can_switch_to(phase))
            if self._phase != phase:
                await shield_from_cancellation(self._switch_phase(phase))
            self._holder_count += 1
        try:
            yield
        finally:
            self._holder_count -= 1
            async with self._condition:
                self._condition.notify_all()

    async def _keep_engines_awake(self) -> None:
        async with self._condition:
            while True:
                await self._condition.wait_for(lambda: self._can_switch_to("engines"))
                await shield_from_cancellation(self._switch_phase("engines"))

    def _can_switch_to(self, phase: Phase) -> bool:
        is_allowed = phase == "learner" or self._engine_request_count > 0
        return is_allowed and self._phase != phase and not self._holder_count

    async def _switch_phase(self, phase: Phase) -> None:
        start_time = time.perf_counter()
        self._phase = None
        if phase == "learner":
            await asyncio.gather(*(self._call_engine(replica, "release_memory") for replica in self._engines))
            await self._restore_learner()
        else:
            await self._offload_learner()
            await asyncio.gather(*(self._call_engine(replica, "restore_memory") for replica in self._engines))
        self._phase = phase
        self._switch_seconds += time.perf_counter() - start_time
        self._condition.notify_all()

    async def _call_engine(self, replica: Replica, method: str) -> None:
        """Call `method` of an engine. If that fails, kill the engine, which frees its memory and has it replaced."""
        timeout_seconds = self._launcher.config.hang
        try:
            await asyncio.wait_for(getattr(replica.handle, method).remote(), timeout_seconds)
        except ACTOR_ERRORS as error:
            reason = f"The engine's {method} failed. {format_actor_failure(error, timeout_seconds)}"
            replica.failure_reason = replica.failure_reason or reason
            self._launcher.kill_actor(replica.actor)
            self._engines.discard(replica)
