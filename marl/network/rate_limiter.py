"""Limits on the concurrency and the start rate of calls."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from marl.errors import Outage
from marl.network.retry import get_retry_after_seconds

WAKEUP_TOLERANCE_SECONDS = 0.01


class RateLimiter:
    """Admit calls in FIFO order. A `Retry-After` delay that one call receives applies to all later calls.

    Args:
        max_concurrency: The maximum number of calls in flight, or None for no limit.
        get_interval_seconds: Returns the minimum time between the starts of two calls.
    """

    def __init__(self, max_concurrency: int | None, get_interval_seconds: Callable[[], float]) -> None:
        self._semaphore = asyncio.Semaphore(max_concurrency) if max_concurrency else contextlib.nullcontext()
        self._get_interval_seconds = get_interval_seconds
        self._start_lock = asyncio.Lock()
        self._next_start_time = 0.0

    @contextlib.asynccontextmanager
    async def acquire(self) -> AsyncIterator[None]:
        """Wait until a call may start, and hold a concurrency slot for the duration of the block."""
        async with self._semaphore:
            async with self._start_lock:
                while (delay := self._next_start_time - time.monotonic()) > 0:
                    await asyncio.sleep(delay)
                # Count from the scheduled time if it has only just passed: late wakeups would otherwise lower the rate.
                start_time = max(self._next_start_time, time.monotonic() - WAKEUP_TOLERANCE_SECONDS)
                self._next_start_time = start_time + self._get_interval_seconds()
            try:
                yield
            except Outage as outage:
                retry_time = time.monotonic() + get_retry_after_seconds(outage)
                self._next_start_time = max(self._next_start_time, retry_time)
                raise
