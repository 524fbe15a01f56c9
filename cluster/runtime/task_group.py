"""Background tasks whose lifetime is that of a block."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

SpawnTask = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]


@contextlib.asynccontextmanager
async def run_in_background(*coroutines: Coroutine[Any, Any, Any]) -> AsyncIterator[SpawnTask]:
    """Run `coroutines` as tasks during the block, and yield a function that starts more tasks.

    All tasks are cancelled when the block ends. The first task that fails ends the block with its exception.
    """
    running_tasks: set[asyncio.Task[Any]] = set()

    def spawn_task(coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = task_group.create_task(coroutine)
        running_tasks.add(task)
        task.add_done_callback(running_tasks.discard)
        return task

    try:
        async with asyncio.TaskGroup() as task_group:
            for coroutine in coroutines:
                spawn_task(coroutine)
            yield spawn_task
            for task in running_tasks:
                task.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def shield_from_cancellation(awaitable: Awaitable[None]) -> None:
    """Wait for `awaitable`, and defer a cancellation such as Ctrl-C until it has finished."""
    task = asyncio.ensure_future(awaitable)
    try:
        await asyncio.shield(task)
    finally:
        await task
