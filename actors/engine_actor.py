"""The Ray actor that runs one inference engine."""

import asyncio
import dataclasses
import time
from collections.abc import Mapping

import numpy as np

from actors.base import BaseActor
from actors.engines import ENGINES
from actors.rpc.batching import ReplicaUnavailableError
from actors.rpc.batching_server import BatchingServer
from actors.rpc.error_transport import transport_errors
from actors.threads import limit_threads_to_node_cores
from marl.engine import EngineSpec, Reply, Request, SleepingEngine
from marl.errors import UserError
from marl.inference.weight_transfer import WeightFile
from marl.models.hub import ModelFiles
from marl.plugins.loader import import_object
from marl.records import FloatArray, IntArray, Version

HEALTH_CHECK_REQUEST = Request(np.zeros(1, np.int32), max_tokens=1, temperature=0, seed=0)
MAX_STALL_MULTIPLIER = 12
"""An engine fails if it completes no request within this multiple of the stall timeout: an hour by default."""


class EngineActor(BaseActor):
    """Serves generation requests, and records the weight versions that produced each reply."""

    def limit_threads(self) -> None:
        """Limit the thread count to this node's cores. Call it before `initialize`."""
        limit_threads_to_node_cores()

    @transport_errors
    async def import_engine(self, kind: str) -> None:
        """Import the engine's libraries, which takes seconds and needs no GPU memory."""
        import_object(kind, "engine.kind", ENGINES)

    @transport_errors
    async def initialize(self, kind: str, model: ModelFiles, spec: EngineSpec) -> None:
        """Create the engine that `kind` names, after downloading `model` to this node if necessary."""
        self._start_engine(kind, model, spec)

    def _start_engine(self, kind: str, model: ModelFiles, spec: EngineSpec) -> None:
        engine_class = import_object(kind, "engine.kind", ENGINES)
        self._engine: SleepingEngine = engine_class(dataclasses.replace(spec, model=model.ensure_local_directory()))
        self._version = Version(0, 0)
        self._server = BatchingServer(self._generate)
        self._failure: Exception | None = None
        self._weight_files: dict[str | None, WeightFile] = {}
        self._is_awake = asyncio.Event()
        self._is_awake.set()
        self._wake_time = time.monotonic()
        self._health_probe: asyncio.Task[Reply] | None = None

    async def load_weights(self, version: Version, weights: Mapping[str | None, WeightFile]) -> float:
        """Load `weights` as `version`, and return the seconds for which generation paused.

        The keys of `weights` are adapter names, or None for the full model. A sleeping engine loads them when it wakes.
        """
        self._weight_files |= weights
        if not self._is_awake.is_set():
            self._version = version
            return 0
        start_time = time.perf_counter()
        for adapter, file in weights.items():
            if adapter:
                await self._engine.load(file, adapter)
            else:
                await self._engine.load(file)
        self._version = version
        return time.perf_counter() - start_time

    async def release_memory(self) -> None:
        """Release the engine's GPU memory, unless it is asleep. Its requests wait for `restore_memory`."""
        if not self._is_awake.is_set():
            return
        self._is_awake.clear()
        if self._health_probe:  # It would not complete before the caller's timeout.
            self._health_probe.cancel()
        await self._engine.release_memory()

    async def restore_memory(self) -> None:
        """Restore a sleeping engine with the latest weights, and continue its requests."""
        if self._is_awake.is_set():
            return
        await self._engine.restore_memory(self._weight_files)
        self._wake_time = time.monotonic()
        self._is_awake.set()

    async def trim_memory(self) -> None:
        """Return the memory of the engine's cache to the operating system, if the engine supports that."""
        if trim_memory := getattr(self._engine, "trim_memory", None):
            await trim_memory()

    async def score_tokens(self, tokens: IntArray, adapter: str | None) -> FloatArray:
        """Return the engine's log-probabilities of `tokens` under `adapter`, or under the full model if it is None."""
        if adapter:
            return await self._engine.score(tokens, adapter)
        return await self._engine.score(tokens)

    async def check_health(self, stall_timeout_seconds: float) -> int:
        """Return the number of requests in flight, or raise if the engine has failed or stalled."""
        if self._failure:
            raise self._failure
        if not self._is_awake.is_set():
            return self._server.in_flight
        stalled_seconds = min(self._server.unanswered_seconds, time.monotonic() - self._wake_time)
        if stalled_seconds > MAX_STALL_MULTIPLIER * stall_timeout_seconds:
            raise TimeoutError(
                f"The engine completed no request in {stalled_seconds:.0f} s. "
                "Raise cluster.hang if replies can take that long."
            )
        if stalled_seconds > stall_timeout_seconds:
            await self._probe_engine()
        return self._server.in_flight

    async def close(self) -> None:
        """Release the engine's subprocesses. Called before the actor is killed."""
        await self._engine.close()

    async def _probe_engine(self) -> None:
        """Wait for a one-token request, or for `release_memory`. A busy engine completes it, unlike a hung one."""
        probe = asyncio.create_task(self._engine.generate(HEALTH_CHECK_REQUEST))
        self._health_probe = probe
        await asyncio.wait([probe])
        if not probe.cancelled():
            probe.result()

    async def _generate(self, request: Request) -> Reply:
        """Generate a reply. If the engine itself fails, raise ReplicaUnavailableError so that the client retries."""
        await self._is_awake.wait()
        start_version = self._version
        try:
            reply = await self._engine.generate(request)
        except (UserError, ValueError):  # The request is invalid, and the engine is still healthy.
            raise
        except Exception as error:  # vLLM's subprocesses can die while this process keeps running.
            self._failure = error
            raise ReplicaUnavailableError from error
        reply.versions = (start_version, self._version)
        return reply
