"""A client of a pool whose replicas are added, removed and replaced while it runs."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from actors.rpc.batching import BatchingClient, ReplicaUnavailableError

RETRY_DELAY_SECONDS = 1.0
"""The backoff for an unavailable replica. It may still be alive, so it is retried until the driver removes it."""


class PoolClient:
    """Sends each request to one of a pool's available replicas."""

    def __init__(self) -> None:
        self._clients: dict[int, BatchingClient] = {}
        self._in_backoff: set[BatchingClient] = set()
        self._available: list[BatchingClient] = []
        self._has_available = asyncio.Event()

    def update_replicas(self, handles: Mapping[int, Any]) -> None:
        """Set the pool's actor handles, by replica id. Calls in flight on a removed replica still finish there."""
        self._clients = {
            replica_id: self._clients.get(replica_id) or BatchingClient(handle)
            for replica_id, handle in sorted(handles.items())
        }
        self._update_available()

    async def call(
        self, request: Any, select_replica: Callable[[Any, Sequence[BatchingClient]], BatchingClient]
    ) -> Any:
        """Send `request` to the replica that `select_replica` returns, and retry if that replica is unavailable.

        While the pool has no available replica, wait for one.
        """
        while True:
            while not self._available:
                await self._has_available.wait()
            client = select_replica(request, self._available)
            try:
                return await client(request)
            except ReplicaUnavailableError:
                if client not in self._in_backoff:
                    self._in_backoff.add(client)
                    self._update_available()
                    asyncio.get_running_loop().call_later(RETRY_DELAY_SECONDS, self._end_backoff, client)

    def _end_backoff(self, client: BatchingClient) -> None:
        self._in_backoff.discard(client)
        self._update_available()

    def _update_available(self) -> None:
        self._available = [client for client in self._clients.values() if client not in self._in_backoff]
        if self._available:
            self._has_available.set()
        else:
            self._has_available.clear()
