"""A client that exposes the tools of a Model Context Protocol (MCP) server."""

import asyncio
import contextlib
import json
import math
import shlex
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, NamedTuple

import anyio
import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import INVALID_PARAMS, CallToolResult

from marl.config.credentials import expand_references, get_required_env
from marl.config.tools import ToolConfig
from marl.errors import BadCall, Outage, UserError
from marl.records import Passage, ToolSpec
from marl.tools.executor import MAX_THREADS_PER_TOOL, Tool

STARTUP_TIMEOUT_SECONDS = 60
MAX_TOOLS = 1000
MAX_RESULT_CHARS = 200_000


class _McpSession(NamedTuple):
    """One connection to the server. Canceling `cancel_scope` closes it."""

    client_future: asyncio.Future[mcp.Client]
    cancel_scope: anyio.CancelScope


class McpClient:
    """Connect to an MCP server on construction, and reconnect whenever the connection is lost.

    The client runs its own event loop in a thread, because tools are created by synchronous code, both inside and
    outside a running event loop.
    """

    def __init__(self, config: ToolConfig, setting: str) -> None:
        self._config = config
        self._server_name = f"The MCP server of {setting}"
        self._env = {name: get_required_env(name, setting) for name in config.env}
        try:
            self._command = expand_references(shlex.split(config.command or ""), f"{setting}.command")
        except ValueError as error:
            raise UserError(f"{self._server_name} cannot be reached: its command is invalid ({error}).") from None
        self._headers: dict[str, str] = {}
        if config.key_env:
            self._headers["Authorization"] = f"Bearer {get_required_env(config.key_env, setting)}"
        self._session: _McpSession | None = None
        self._session_tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            specs = self._submit_coroutine(self._list_tools()).result()
            if unknown_names := set(config.only) - specs.keys():
                raise UserError(
                    f"{self._server_name} has no tool {min(unknown_names)}. "
                    f"Set {setting}.only to some of: {', '.join(specs)}."
                )
        except BaseException as error:
            self.close()
            if isinstance(error, Outage):
                raise UserError(str(error)) from None
            raise
        self.tools = {name: self._create_tool(specs[name]) for name in config.only or specs}

    def close(self) -> None:
        """Disconnect from the server and stop the event loop."""
        self._submit_coroutine(self._close_sessions()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _submit_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _create_tool(self, spec: ToolSpec) -> Tool:
        """Wrap one of the server's tools in a function that can be awaited from any event loop."""

        async def call_tool(**arguments: Any) -> str | list[Passage]:
            result = await asyncio.wrap_future(self._submit_coroutine(self._call_tool(spec.name, arguments)))
            text = _format_result(result)
            if result.is_error:
                raise BadCall(text)
            return [Passage(spec.name, "", text)] if self._config.documents else text

        return Tool(call_tool, cache=False, concurrency=MAX_THREADS_PER_TOOL, spec=spec)

    async def _list_tools(self) -> dict[str, ToolSpec]:
        """Return the specs of all the server's tools by name, following pagination."""
        client, _ = await self._ensure_connection()
        specs: dict[str, ToolSpec] = {}
        cursor = None
        try:
            async with asyncio.timeout(STARTUP_TIMEOUT_SECONDS):
                while len(specs) <= MAX_TOOLS:
                    page = await client.list_tools(cursor=cursor)
                    for tool in page.tools:
                        schema = json.dumps({"properties": {}} | tool.input_schema)
                        specs[tool.name] = ToolSpec(tool.name, (tool.description or "").strip(), schema)
                    cursor = page.next_cursor
                    if not cursor:
                        return specs
        except (MCPError, TimeoutError) as error:
            raise Outage(f"{self._server_name} failed to list its tools: {self._format_error(error)}.") from None
        raise UserError(f"{self._server_name} has more than the supported maximum of {MAX_TOOLS:,} tools.")

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        """Call a tool on the server. If the connection is lost, drop the session so that the next call reconnects."""
        client, cancel_scope = await self._ensure_connection()
        try:
            return await client.call_tool(name, arguments)
        except MCPError as error:
            if error.code == INVALID_PARAMS:
                raise BadCall(f"Bad arguments for {name}. {error.message}") from None
            if isinstance(error, ConnectionClosedError | SessionNotFoundError):
                cancel_scope.cancel()
            raise Outage(f"{self._server_name} failed: {self._format_error(error)}.") from None

    async def _ensure_connection(self) -> tuple[mcp.Client, anyio.CancelScope]:
        """Return the connected client and the scope that closes it, starting a new session if none is open."""
        if self._session is None or self._session.cancel_scope.cancel_called:
            self._session = _McpSession(self._loop.create_future(), anyio.move_on_after(STARTUP_TIMEOUT_SECONDS))
            task = asyncio.create_task(self._run_session(self._session))
            self._session_tasks.add(task)
            task.add_done_callback(self._session_tasks.discard)
        client_future, cancel_scope = self._session
        return await asyncio.shield(client_future), cancel_scope

    async def _run_session(self, session: _McpSession) -> None:
        """Keep a connection open until the session is canceled. The task that opens a connection must also close it."""
        client_future, cancel_scope = session
        cause = f"timed out after {STARTUP_TIMEOUT_SECONDS} s"
        try:
            with cancel_scope:
                async with contextlib.AsyncExitStack() as exit_stack:
                    transport = await self._create_transport(exit_stack)
                    client_future.set_result(await exit_stack.enter_async_context(mcp.Client(transport)))
                    cancel_scope.deadline = math.inf
                    await anyio.sleep_forever()
        except Exception as error:
            cause = self._format_error(error)
        cancel_scope.cancel()
        if not client_future.done():
            client_future.set_exception(Outage(f"{self._server_name} cannot be reached: {cause}."))

    async def _create_transport(self, exit_stack: contextlib.AsyncExitStack) -> Any:
        """Return a streamable HTTP transport if `url` is set, and otherwise a stdio transport for `command`."""
        if self._config.url:
            http_client = await exit_stack.enter_async_context(httpx2.AsyncClient(headers=self._headers, timeout=None))
            return streamable_http_client(self._config.url, http_client=http_client)
        command, *args = self._command
        parameters = mcp.StdioServerParameters(command=command, args=args, env=self._env)
        return mcp.stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)

    async def _close_sessions(self) -> None:
        if self._session:
            self._session.cancel_scope.cancel()
        await asyncio.gather(*self._session_tasks)

    def _format_error(self, error: BaseException) -> str:
        """Return the first underlying error as one short line, with secrets redacted."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        message = " ".join((str(error) or type(error).__name__).split())
        tokens = [header.removeprefix("Bearer ") for header in self._headers.values()]
        for secret in (*self._env.values(), *tokens):
            message = message.replace(secret, "***")
        return message[:300].rstrip(".")


def _format_result(result: CallToolResult) -> str:
    """Convert a result to text. Policies read only text, so images and audio are replaced by a placeholder."""
    blocks = (getattr(block, "resource", block) for block in result.content)
    text = "\n".join(
        block.text if hasattr(block, "text") else f"[{getattr(block, 'uri', 'media')}]" for block in blocks
    )
    if not text and result.structured_content is not None:
        text = json.dumps(result.structured_content, ensure_ascii=False)
    return text[:MAX_RESULT_CHARS]
