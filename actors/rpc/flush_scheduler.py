"""Decides when a buffer of messages is sent: as soon as the event loop is idle, or in large batches under load."""

import asyncio
import contextvars
import time
from collections.abc import Callable

IDLE_ITERATION_SECONDS = 0.0003
"""An iteration of the event loop that takes less CPU time than this has run no significant work."""
MAX_DELAY_SECONDS = 0.05
"""In CPU time, so that batches do not shrink when other processes compete for the cores."""
MAX_BUFFERED_MESSAGES = 64


class FlushScheduler:
    """Calls `flush` after the first idle iteration of the event loop, or when a limit on delay or size is reached."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._message_count = 0
        self._first_message_time = 0.0
        self._is_checking = False

    def add_message(self) -> None:
        """Count a buffered message. A full buffer is flushed at once, so that the receiver works concurrently."""
        self._message_count += 1
        if self._message_count == 1:
            self._first_message_time = time.thread_time()
        if self._message_count >= MAX_BUFFERED_MESSAGES:
            self._run_flush()
        elif not self._is_checking:
            self._schedule_check()

    def _schedule_check(self) -> None:
        self._is_checking = True
        asyncio.get_running_loop().call_soon(self._check_iteration, time.thread_time(), context=contextvars.Context())

    def _check_iteration(self, start_time: float) -> None:
        self._is_checking = False
        if not self._message_count:
            return
        now = time.thread_time()
        # The differences are arbitrary if a `WorkflowLoop` has moved to another thread, which causes a flush.
        if now - start_time >= IDLE_ITERATION_SECONDS and 0 <= now - self._first_message_time < MAX_DELAY_SECONDS:
            self._schedule_check()
        else:
            self._run_flush()

    def _run_flush(self) -> None:
        self._message_count = 0
        # A batch serves many episodes, so its callbacks must not inherit the context of one.
        contextvars.Context().run(self._flush)
