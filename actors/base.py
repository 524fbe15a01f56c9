"""The base class of the actors that run as replicas of a pool."""

import asyncio
import gc
import os
from collections.abc import Sequence
from pathlib import Path

import ray

from actors.rpc.batching_server import BatchingServer
from marl.system.logs import redirect_output


class BaseActor:
    """Serves batched requests and health checks.

    A subclass initializes itself, including `_server`, in an `initialize` method, because Ray reports an exception in a
    constructor as a dead actor.
    """

    _server: BatchingServer

    def __init__(self, log_path: Path | None) -> None:
        redirect_output(log_path)
        # At the default threshold, garbage collection takes a third of startup and grows with the episodes in flight.
        gc.set_threshold(100_000)

    async def get_location(self) -> tuple[str, int]:
        """Return this actor's Ray node id and process id."""
        return ray.get_runtime_context().get_node_id(), os.getpid()

    async def exchange_messages(self, session_id: bytes, batch: bytes) -> bytes:
        """Start a batch of requests, and return the next responses. See `BatchingServer.exchange_messages`."""
        return await self._server.exchange_messages(session_id, batch)

    async def cancel_requests(self, session_id: bytes, request_ids: Sequence[int]) -> None:
        self._server.cancel_requests(session_id, request_ids)

    async def check_health(self, stall_timeout_seconds: float) -> int:
        """Return the number of requests in flight. The caller detects an unresponsive actor by a timeout."""
        return self._server.in_flight

    async def check_health_later(self, delay_seconds: float, stall_timeout_seconds: float) -> int:
        """Call `check_health` after `delay_seconds`. The call is pending meanwhile, so a crash fails it at once."""
        await asyncio.sleep(delay_seconds)
        return await self.check_health(stall_timeout_seconds)

    async def close(self) -> None:
        """Release the actor's resources. Called before a healthy actor is killed."""
