"""Helpers for running coroutines concurrently."""

import asyncio
from collections.abc import Awaitable, Iterable


async def gather_or_cancel[T](awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Return the results of `awaitables` in order. If one raises, cancel the others and propagate its exception."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
