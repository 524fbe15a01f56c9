"""Timeouts and bounded retries for calls to external services."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from marl.errors import Outage

RETRY_DELAYS = (0.25, 1.0)
"""Mean backoff in seconds before each retry."""
MAX_RETRY_AFTER_SECONDS = 60.0


async def call_with_backoff[T](
    call: Callable[[], Awaitable[T]],
    *,
    timeout: float | None,
    name: str,
    limiter: Callable[[], AbstractAsyncContextManager[Any]] = contextlib.nullcontext,
) -> T:
    """Await `call()`, retrying with backoff after an `Outage` or a timeout. Other exceptions propagate at once.

    Args:
        timeout: Seconds allowed for each attempt, or None for no limit.
        name: The subject of the timeout message, such as "The judge".
        limiter: Entered around each attempt. Time spent waiting for it does not count toward `timeout`.

    Raises:
        Outage: If the last attempt fails too.
    """

    async def run_attempt() -> T:
        async with limiter():
            try:
                async with asyncio.timeout(timeout):
                    return await call()
            except TimeoutError:
                duration = f" after {timeout:g} s" if timeout else ""
                raise Outage(f"{name} timed out{duration}.") from None

    for delay in RETRY_DELAYS:
        try:
            return await run_attempt()
        except Outage as outage:
            # Jitter keeps calls that failed together from retrying together.
            await asyncio.sleep(get_retry_after_seconds(outage) + delay * random.uniform(0.5, 1.5))
    return await run_attempt()


def get_retry_after_seconds(outage: Outage) -> float:
    """Return the delay that the service requested, capped at `MAX_RETRY_AFTER_SECONDS`, or 0 if it requested none."""
    return min(outage.retry_after or 0, MAX_RETRY_AFTER_SECONDS)
