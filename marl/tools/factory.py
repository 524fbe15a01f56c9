"""Create tools from the `tools` and `search` settings."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from marl.config import Config
from marl.config.tools import ToolConfig
from marl.errors import UserError
from marl.plugins.loader import import_object
from marl.retrieval.factory import create_search_tool, is_search_configured
from marl.system.cpu import get_cpu_count
from marl.tools.executor import Tool, ToolExecutor

DEFAULT_MAX_CHARS = {"web": 30_000, "scholar": 30_000, "fetch": 200_000, "python": 4_000}
CODE_TIMEOUT_SECONDS = 10
PAGE_TIMEOUT_SECONDS = 15
MAX_CONCURRENT_WEB_CALLS = 32
"""More calls would time out while queued for text extraction."""


def has_tools(config: Config) -> bool:
    """Return whether agents have any tool."""
    return bool(get_tool_configs(config))


def get_tool_configs(config: Config) -> dict[str, ToolConfig]:
    """Return the entries of `config.tools`, and a default `search` entry if a corpus or a retriever URL is set."""
    default_configs = {"search": ToolConfig(use="search")} if is_search_configured(config.search) else {}
    return default_configs | config.tools


def build_tool_executor(
    tool_configs: Mapping[str, ToolConfig],
    config: Config,
    index_directory: Path | None,
    extra_tools: Mapping[str, Tool],
) -> ToolExecutor:
    """Create the tools of `tool_configs`, and return an executor for them and for `extra_tools`.

    The executor owns the tools' subprocesses and connections. If a tool cannot be created, they are closed here.
    """
    tools = dict(extra_tools)
    with contextlib.ExitStack() as exit_stack:
        for entry_name, tool_config in tool_configs.items():
            for name, tool in _create_tools(entry_name, tool_config, config, index_directory, exit_stack).items():
                if name in tools:
                    raise UserError(
                        f"Two tools are named {name}, the second from tools.{entry_name}. "
                        "Rename one, or exclude it with the `only` setting of its MCP server."
                    )
                cache = tool.cache if tool_config.cache is None else tool_config.cache
                timeout = tool.timeout or tool_config.timeout
                tools[name] = replace(tool, timeout=timeout, rate=tool_config.rate, cache=cache)
        executor = ToolExecutor(tools, config.rollout.tool_timeout, config.rollout.tool_cache)
        executor.exit_stack.push(exit_stack.pop_all())
    return executor


def _create_tools(
    name: str, tool_config: ToolConfig, config: Config, index_directory: Path | None, exit_stack: contextlib.ExitStack
) -> dict[str, Tool]:
    """Create the tools of the entry `tools.<name>`. Only an MCP server provides more than one."""
    setting = f"tools.{name}"
    match tool_config.use:
        case "search":
            if not is_search_configured(config.search):
                raise UserError(f"{setting} has no corpus or retriever. Set search.corpus or search.url.")
            return {name: Tool(create_search_tool(config.search, index_directory), cache=True)}
        case "web" | "scholar" | "fetch":
            timeout_seconds = tool_config.timeout or config.rollout.tool_timeout
            return {name: _create_web_tool(tool_config, setting, timeout_seconds, exit_stack)}
        case "python":
            return {name: _create_sandbox_tool(tool_config)}
        case "mcp":
            return _create_mcp_tools(tool_config, setting, exit_stack)
    function = import_object(tool_config.use, setting)
    if not callable(function):
        raise UserError(f"{setting}: {tool_config.use} is not a function. Name one as file.py:function.")
    return {name: Tool(function)}


def _create_web_tool(
    tool_config: ToolConfig, setting: str, timeout_seconds: float, exit_stack: contextlib.ExitStack
) -> Tool:
    """Create a `web`, `scholar` or `fetch` tool whose calls may take `timeout_seconds`."""
    from marl.tools.web.extraction import TextExtractor
    from marl.tools.web.fetch import PageFetcher
    from marl.tools.web.search import create_fetch_tool, create_web_search_tool

    max_chars = _get_max_chars(tool_config)

    def create_fetcher() -> PageFetcher:
        extractor = exit_stack.enter_context(contextlib.closing(TextExtractor()))
        # A slow page must time out well before the tool call does, because a timeout of the call is an outage.
        return PageFetcher(extractor, tool_config.allow, max_chars, min(PAGE_TIMEOUT_SECONDS, timeout_seconds / 4))

    if tool_config.use == "fetch":
        function = create_fetch_tool(create_fetcher())
    else:
        function = create_web_search_tool(tool_config, setting, create_fetcher() if max_chars else None)
    return Tool(function, cache=True, concurrency=MAX_CONCURRENT_WEB_CALLS)


def _create_sandbox_tool(tool_config: ToolConfig) -> Tool:
    """Create the `python` tool."""
    from marl.tools.sandbox.bubblewrap import STARTUP_TIMEOUT_SECONDS
    from marl.tools.sandbox.python_tool import create_python_tool

    timeout_seconds = tool_config.timeout or CODE_TIMEOUT_SECONDS
    function = create_python_tool(timeout_seconds, tool_config.memory_mib, _get_max_chars(tool_config))
    return Tool(function, timeout=timeout_seconds + STARTUP_TIMEOUT_SECONDS, concurrency=get_cpu_count())


def _create_mcp_tools(tool_config: ToolConfig, setting: str, exit_stack: contextlib.ExitStack) -> dict[str, Tool]:
    """Connect to an MCP server and return its tools by name."""
    try:
        from marl.tools.mcp_client import McpClient
    except ImportError:
        raise UserError(f"{setting} needs marl's `mcp` extra: pip install 'marl-agents[mcp]'.") from None
    return exit_stack.enter_context(contextlib.closing(McpClient(tool_config, setting))).tools


def _get_max_chars(tool_config: ToolConfig) -> int:
    return DEFAULT_MAX_CHARS[tool_config.use] if tool_config.max_chars is None else tool_config.max_chars
