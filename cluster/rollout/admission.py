"""Limits the episodes that run at once. A group that waits for admission has not started, so its timeouts have not."""

import asyncio
import contextlib
import heapq
import itertools
from collections.abc import AsyncIterator, Callable, Mapping


class AdmissionController:
    """Admits whole groups, by ascending training step and then in order of arrival."""

    def __init__(self, get_capacity: Callable[[], float]) -> None:
        """`get_capacity` returns the number of episodes that may run. Call `admit_waiting` when that changes."""
        self._get_capacity = get_capacity
        self._ids = itertools.count()
        self._queue: list[tuple[int, int, asyncio.Future[None]]] = []
        self._waiting: dict[int, int] = {}
        self._running: dict[int, int] = {}
        """Both hold numbers of episodes, by admission id."""
        self.running_count = 0

    @property
    def waiting_count(self) -> int:
        return sum(self._waiting.values())

    @contextlib.asynccontextmanager
    async def admit_group(self, episode_count: int, step: int) -> AsyncIterator[int]:
        """Wait until `episode_count` more episodes fit, and yield the group's admission id."""
        admission_id = next(self._ids)
        admitted = asyncio.get_running_loop().create_future()
        self._waiting[admission_id] = episode_count
        heapq.heappush(self._queue, (step, admission_id, admitted))
        try:
            self.admit_waiting()
            await admitted
            yield admission_id
        finally:
            self._waiting.pop(admission_id, None)
            self.running_count -= self._running.pop(admission_id, 0)
            # Deferred, so that a replacement for this group is queued before a later step takes the capacity.
            admitted.get_loop().call_soon(self.admit_waiting)

    def update_running(self, episode_counts: Mapping[int, int]) -> None:
        """Take the unfinished episodes by admission id, so that one slow episode does not hold its group's capacity."""
        for admission_id, episode_count in episode_counts.items():
            if admission_id in self._running:
                self.running_count += episode_count - self._running[admission_id]
                self._running[admission_id] = episode_count
        self.admit_waiting()

    def admit_waiting(self) -> None:
        """Admit groups while they fit. A group larger than the capacity is admitted when nothing else is running."""
        capacity = self._get_capacity()
        while self._queue:
            _, admission_id, admitted = self._queue[0]
            if not admitted.cancelled():
                episode_count = self._waiting[admission_id]
                if self.running_count and self.running_count + episode_count > capacity:
                    return
                self._running[admission_id] = self._waiting.pop(admission_id)
                self.running_count += episode_count
                admitted.set_result(None)
            heapq.heappop(self._queue)
