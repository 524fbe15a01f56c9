"""Combine concurrent single-query searches into batches."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from marl.records import Passage
from marl.retrieval.index import normalize_query

BatchSearchFunction = Callable[[list[str], int], Awaitable[list[list[Passage]]]]
"""Takes queries and `top_k`, and returns a ranking for each query."""
MAX_BATCH_SIZE = 128


class _PendingSearch(NamedTuple):
    query: str
    top_k: int
    future: asyncio.Future[list[Passage]]


class BatchingRetriever:
    """Batch searches with no added delay: each of `max_concurrency` workers takes what is queued when it is free."""

    def __init__(self, search_batch: BatchSearchFunction, max_concurrency: int) -> None:
        self._search_batch = search_batch
        self._max_concurrency = max_concurrency
        self._queue: list[_PendingSearch] = []
        self._workers: set[asyncio.Task[None]] = set()

    async def search(self, query: str, top_k: int) -> list[Passage]:
        """Return up to `top_k` passages for `query`, in descending order of score."""
        query = normalize_query(query)
        if top_k <= 0 or not query:
            return []
        future: asyncio.Future[list[Passage]] = asyncio.get_running_loop().create_future()
        self._queue.append(_PendingSearch(query, top_k, future))
        if len(self._queue) % MAX_BATCH_SIZE == 1:  # This search starts a new batch.
            self._workers = {worker for worker in self._workers if not worker.done()}
            if len(self._workers) < self._max_concurrency:
                self._workers.add(asyncio.create_task(self._drain_queue()))
        return await future

    async def _drain_queue(self) -> None:
        """Process batches until the queue is empty, skipping searches that were canceled."""
        while self._queue:
            batch = [search for search in self._queue[:MAX_BATCH_SIZE] if not search.future.done()]
            del self._queue[:MAX_BATCH_SIZE]
            if batch:
                task = asyncio.create_task(self._process_batch(batch))
                # Wait for the callers, not the task: once all have timed out, a hung batch must release this worker.
                await asyncio.wait([search.future for search in batch])
                task.cancel()

    async def _process_batch(self, batch: list[_PendingSearch]) -> None:
        """Run one batch, and complete each caller's future with its passages or with the batch's exception."""
        try:
            max_top_k = max(search.top_k for search in batch)
            rankings = await self._search_batch([search.query for search in batch], max_top_k)
            for search, passages in zip(batch, rankings, strict=True):
                if not search.future.done():
                    search.future.set_result(passages[: search.top_k])
        except Exception as error:
            for search in batch:
                if not search.future.done():
                    search.future.set_exception(error)
