"""The replica classes of the deployments. They wrap training's engine, tool executor and episode runner.

Unlike training's actors, they receive each request as a separate call, without batching.
"""

import asyncio
import contextvars
import functools
import gc
import uuid
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from actors.engine_actor import EngineActor
from actors.rpc.error_transport import transport_errors, wrap_errors
from actors.workflow_loop import WorkflowLoop, run_on_loop
from marl.config import Config
from marl.config.resources import ClusterConfig
from marl.engine import EngineSpec, Reply, Request
from marl.models.hub import ModelFiles
from marl.network.retry import call_with_backoff
from marl.records import Note, Passage, ToolCall, ToolSpec, Turn
from marl.retrieval.batching import BatchingRetriever
from marl.retrieval.factory import open_retriever
from marl.rollout.episode_scope import EpisodeAborted, is_aborted
from marl.rollout.factory import create_runner, load_chat_tokenizers
from marl.rollout.runner import EpisodeRunner
from marl.rollout.tool_setup import create_tool_executor
from marl.tools.executor import make_cache_key
from serve.deployment.handle_calls import EventCallback, call_with_retries, stream_progress
from serve.deployment.messages import WorkflowRequest, WorkflowResult, build_workflow_result
from serve.deployment.private_api import bind_grpc_to_node_ip
from serve.http_server import encode_json
from serve.serialization import serialize_event, serialize_search_hit

EPISODE_SESSION_ID = contextvars.ContextVar[str]("episode_session_id")
"""Routes all turns of an episode to the same replica of each pool, whose prefix cache holds their prompts."""


class EngineReplica(EngineActor):
    """Runs one inference engine of a pool."""

    async def __init__(self, kind: str, model: ModelFiles, spec: EngineSpec, cluster: ClusterConfig) -> None:  # type: ignore[misc]
        super().__init__(None)
        self._stall_timeout_seconds = cluster.hang / 2
        if cluster.threads is None:
            self.limit_threads()
        bind_grpc_to_node_ip()
        self._start_engine(kind, model, spec)

    @transport_errors
    async def generate(self, request: Request) -> Reply:
        with self._server.track_request():
            return await self._generate(request)

    async def check_health(self) -> None:  # type: ignore[override]
        """Raise an exception if the engine has failed or stalled. Serve calls this method, without arguments."""
        await super().check_health(self._stall_timeout_seconds)

    async def __del__(self) -> None:
        await self.close()


class ToolReplica:
    """Executes tool calls, and the searches of /retrieve."""

    async def __init__(self, config: Config, index_directory: Path | None) -> None:  # type: ignore[misc]
        bind_grpc_to_node_ip()
        self._config = config
        self._index_directory = index_directory
        self._executor = create_tool_executor(config, index_directory)
        # A tool's rate limit applies to all replicas together, also when the deployment is at its maximum size.
        self._executor.rate_limit_fraction = 1 / (config.rollout.max_tool_workers or config.rollout.tool_workers)

    async def get_tool_specs(self) -> tuple[ToolSpec, ...]:
        return self._executor.specs

    @transport_errors
    async def call_tool(self, request: tuple[str, dict[str, Any]]) -> ToolCall:
        """Execute `request`, a pair of a tool's name and its arguments."""
        return await self._executor.call(request)

    @transport_errors
    async def retrieve_passages(self, queries: list[str], top_k: int, return_scores: bool) -> str:
        """Return the JSON body of a /retrieve response. Pickling the passages would take longer than the search."""

        async def search_queries() -> list[list[Passage]]:
            return await asyncio.gather(*(self._retriever.search(query, top_k) for query in queries))

        results = await call_with_backoff(search_queries, timeout=None, name="The retriever")
        return encode_json({"result": [[serialize_search_hit(hit, return_scores) for hit in hits] for hits in results]})

    @functools.cached_property
    def _retriever(self) -> BatchingRetriever:
        return open_retriever(self._config.search, self._index_directory)

    def __del__(self) -> None:
        self._executor.close()


class WorkflowReplica:
    """Runs episodes, and sends their generation requests and tool calls to the other deployments.

    `models` is keyed by role, and `pools` maps pool names to deployment handles. `tools` is the handle of the tool
    deployment, or None if the team has no tools.
    """

    async def __init__(  # type: ignore[misc]
        self, config: Config, models: Mapping[str, ModelFiles], pools: Mapping[str, Any], tools: Any
    ) -> None:
        bind_grpc_to_node_ip()
        gc.set_threshold(100_000)  # The cost of garbage collection grows with the number of episodes in flight.
        self._tools = tools
        self._replica_loop = asyncio.get_running_loop()  # Serve's handles work only on this loop.
        self._workflow_loop = WorkflowLoop(config.serve.block_timeout, "serve.block_timeout")
        generate_by_pool = {pool: functools.partial(self._generate, handle) for pool, handle in pools.items()}
        tokenizers = load_chat_tokenizers(config, models)
        tool_specs = await call_with_retries(tools.get_tool_specs) if tools else ()

        async def initialize_runner() -> EpisodeRunner:
            return create_runner(config, tokenizers, generate_by_pool, tool_specs, self._call_tool)

        self._runner = await run_on_loop(self._workflow_loop, initialize_runner())

    @transport_errors
    async def run_episode(self, request: WorkflowRequest) -> WorkflowResult:
        return await self._run_episode(request)

    async def stream_episode(self, request: WorkflowRequest) -> AsyncIterator[tuple[bool, Any]]:
        """Yield `(False, event)` for each turn, tool call and note, and finally `(True, WorkflowResult)`."""
        with wrap_errors():
            async for update in stream_progress(functools.partial(self._run_episode, request)):
                yield update

    @transport_errors
    async def retrieve_passages(self, queries: list[str], top_k: int, return_scores: bool) -> str:
        """Forward a /retrieve request to the tool deployment."""
        return await call_with_retries(self._tools.retrieve_passages, queries, top_k, return_scores)

    async def _run_episode(self, request: WorkflowRequest, on_event: EventCallback | None = None) -> WorkflowResult:
        """Run an episode on the workflow loop. `on_event` is called on the replica's loop, with JSON objects."""
        EPISODE_SESSION_ID.set(uuid.uuid4().hex)
        forward_event = functools.partial(self._forward_event, on_event, request) if on_event else None
        episode = await run_on_loop(
            self._workflow_loop, self._runner.run_episode(request.rollout, on_event=forward_event)
        )
        if is_aborted(episode):  # The message contains source paths, so it goes to the log and not to the client.
            raise EpisodeAborted(episode.error)
        return build_workflow_result(episode, request, self._runner.dependencies.tokenizers)

    def _forward_event(self, on_event: EventCallback, request: WorkflowRequest, event: Turn | ToolCall | Note) -> None:
        self._replica_loop.call_soon_threadsafe(on_event, serialize_event(event, request.include_prompts))

    async def _call_tool(self, request: tuple[str, dict[str, Any]]) -> ToolCall:
        # Identical calls are routed to the same replica, which deduplicates and caches them.
        session_id = make_cache_key(request)
        return await run_on_loop(self._replica_loop, _call_in_session(self._tools, "call_tool", session_id, request))

    async def _generate(self, pool: Any, request: Request) -> Reply:
        session_id = EPISODE_SESSION_ID.get()
        return await run_on_loop(self._replica_loop, _call_in_session(pool, "generate", session_id, request))


async def _call_in_session(handle: Any, method_name: str, session_id: str, request: Any) -> Any:
    """Call `method_name` on the replica of the deployment `handle` that `session_id` hashes to."""
    return await call_with_retries(handle.options(method_name=method_name, session_id=session_id), request)
