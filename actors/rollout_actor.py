"""The Ray actor that runs workflows: a rollout worker."""

import asyncio
import functools
import gc
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from actors.base import BaseActor
from actors.group_sender import send_group
from actors.rpc.batching import BatchingClient
from actors.rpc.batching_server import BatchingServer
from actors.rpc.error_transport import transport_errors
from actors.rpc.pool_client import PoolClient
from actors.rpc.prefix_router import PrefixRouter
from actors.workflow_loop import WorkflowLoop, run_on_loop
from marl.config import Config
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import Group, ToolCall, ToolSpec
from marl.rollout.factory import create_runner
from marl.rollout.runner import RolloutRequest
from marl.tools.executor import make_cache_key

PROGRESS_POLL_SECONDS = 0.25


class RolloutActor(BaseActor):
    """Runs groups of episodes.

    Workflows, and their calls to engines and tools, run on `_workflow_loop`, so the actor's event loop never blocks.
    """

    @transport_errors
    async def initialize(
        self,
        config: Config,
        chat_tokenizers: Mapping[str, ChatTokenizer],
        tool_specs: tuple[ToolSpec, ...],
        batch_actor: Any,
    ) -> None:
        """Start the workflow loop and import the workflow. `chat_tokenizers` is keyed by role."""
        self._batch_actor = batch_actor
        self._membership_version = 0
        self._running_episodes: dict[int, int] = {}
        rollout = config.rollout
        if rollout.block_timeout <= rollout.timeout:
            self._workflow_loop = WorkflowLoop(rollout.block_timeout, "rollout.block_timeout")
        else:
            self._workflow_loop = WorkflowLoop(rollout.timeout, "rollout.timeout")
        await run_on_loop(self._workflow_loop, self._create_runner(config, chat_tokenizers, tool_specs))
        self._server = BatchingServer(lambda request: self._handle_request(*request))
        gc.freeze()

    async def exchange_messages(self, session_id: bytes, batch: bytes) -> bytes:
        """Serve the call on the workflow loop, so that a whole batch changes threads at once."""
        return await run_on_loop(self._workflow_loop, self._server.exchange_messages(session_id, batch))

    async def cancel_requests(self, session_id: bytes, request_ids: Sequence[int]) -> None:
        self._workflow_loop.call_soon_threadsafe(self._server.cancel_requests, session_id, request_ids)

    async def update_membership(self, membership_version: int, pools: Mapping[str, Mapping[int, Any]]) -> None:
        """Set each pool's ready actor handles, by replica id. Ignore an older version, since Ray may reorder calls."""
        if membership_version > self._membership_version:
            self._membership_version = membership_version
            for pool, handles in pools.items():
                self._workflow_loop.call_soon_threadsafe(self._pool_clients[pool].update_replicas, handles)

    async def wait_for_progress(self, known_counts: dict[int, int]) -> dict[int, int]:
        """Return the unfinished episodes of each running group, by admission id, once `known_counts` lacks one."""
        while True:
            await asyncio.sleep(PROGRESS_POLL_SECONDS)
            counts = self._running_episodes.copy()
            if counts.items() - known_counts.items():
                return counts

    async def _create_runner(
        self, config: Config, chat_tokenizers: Mapping[str, ChatTokenizer], tool_specs: tuple[ToolSpec, ...]
    ) -> None:
        """Import the user's code in the thread that runs it: an object such as a SQLite connection requires that."""
        self._pool_clients = {pool: PoolClient() for pool in ("tools", *config.role_pools.values())}
        pools = {
            pool: functools.partial(self._pool_clients[pool].call, select_replica=PrefixRouter().select_replica)
            for pool in config.role_pools.values()
        }
        self._runner = create_runner(
            config, chat_tokenizers, pools, tool_specs, self._call_tool, config.rollout.timeout
        )

    async def _handle_request(self, admission_id: int, request: RolloutRequest, is_stored: bool) -> Group:
        """Return the group of `request` or, with `is_stored`, send it to the batch actor and return its summary."""
        group = await self._run_group(admission_id, request)
        return await send_group(self._batch_actor, request.step, group) if is_stored else group

    async def _run_group(self, admission_id: int, request: RolloutRequest) -> Group:
        is_running = True

        def record_episode_end() -> None:
            if is_running:  # Episodes can outlive a group that has failed, whose retry has the same id.
                self._running_episodes[admission_id] -= 1

        self._running_episodes[admission_id] = len(request.episode_indices)
        try:
            return await self._runner.run_group(request, record_episode_end)
        finally:
            is_running = False
            self._running_episodes.pop(admission_id, None)

    async def _call_tool(self, request: tuple[str, dict[str, Any]]) -> ToolCall:
        return await self._pool_clients["tools"].call(request, _select_tool_worker)


def _select_tool_worker(request: tuple[str, dict[str, Any]], clients: Sequence[BatchingClient]) -> BatchingClient:
    """Select a tool worker by a hash of `request`, so that equal calls from all workers are merged and cached once."""
    return clients[zlib.crc32(make_cache_key(request).encode()) % len(clients)]
