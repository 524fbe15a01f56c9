"""MARS in a turn-by-turn loop, as a baseline: a batch generates, then calls its tools, then generates again."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import marl
from marl.workflows.mars import mars


class Barrier:
    """Delays each call's result until no call is running, so episodes that start together advance together."""

    def __init__(self) -> None:
        self._running = 0
        self._idle = asyncio.Event()

    def wrap_function(self, function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        """Return `function` changed to wait at the barrier before it returns."""

        async def call_and_wait(*arguments: Any, **keywords: Any) -> Any:
            idle = self._idle
            self._running += 1
            try:
                return await function(*arguments, **keywords)
            finally:
                self._running -= 1
                if not self._running:
                    self._idle = asyncio.Event()
                    idle.set()
                await idle.wait()

        return call_and_wait


BARRIER = Barrier()


async def run_in_lockstep(task: marl.Task, team: Any, *, prefill: tuple[str, ...], max_bins: int) -> str:
    """Run MARS with a barrier after each turn and tool call. Requires one rollout worker and `max_staleness=0`."""
    create_agent = team.agent

    def create_wrapped_agent(*arguments: Any, **keywords: Any) -> Any:
        agent = create_agent(*arguments, **keywords)
        agent.ask = BARRIER.wrap_function(agent.ask)
        return agent

    team.agent = create_wrapped_agent
    team.call = BARRIER.wrap_function(team.call)
    return await mars(task, team, prefill=prefill, max_bins=max_bins)
