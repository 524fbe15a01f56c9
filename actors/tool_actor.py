"""The Ray actor that executes tool calls: a tool worker."""

from pathlib import Path

from actors.base import BaseActor
from actors.rpc.batching_server import BatchingServer
from actors.rpc.error_transport import transport_errors
from marl.config import Config
from marl.records import ToolSpec
from marl.rollout.tool_setup import create_tool_executor


class ToolActor(BaseActor):
    """Serves the calls of one `ToolExecutor`."""

    @transport_errors
    async def initialize(self, config: Config, index_directory: Path | None) -> tuple[ToolSpec, ...]:
        """Create the tools that `config` names, and return their specifications."""
        self._executor = create_tool_executor(config, index_directory)
        self._server = BatchingServer(self._executor.call)
        return self._executor.specs

    async def set_worker_count(self, worker_count: int) -> None:
        """Use 1 / `worker_count` of each tool's rate limit, which applies to all tool workers together."""
        self._executor.rate_limit_fraction = 1 / worker_count

    async def close(self) -> None:
        self._executor.close()
