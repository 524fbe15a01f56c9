"""Settings for tools."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, IPvAnyNetwork, model_validator

from marl.config.base import BaseConfig
from marl.config.metadata import Affects, Verl

COMMON_SETTINGS = {"use", "timeout", "rate", "cache"}
PAGE_FETCH_SETTINGS = {"max_chars", "allow"}
BUILT_IN_TOOLS = {
    "search": set(),
    "web": {"url", "key_env", "top_k", *PAGE_FETCH_SETTINGS},
    "scholar": {"url", "key_env", "top_k", *PAGE_FETCH_SETTINGS},
    "fetch": PAGE_FETCH_SETTINGS,
    "python": {"max_chars", "memory_mib"},
    "mcp": {"url", "key_env", "command", "env", "only", "documents"},
}
"""The settings that each built-in tool accepts in addition to `COMMON_SETTINGS`."""


class ToolConfig(BaseConfig):
    use: Annotated[
        str,
        Affects.BOTH,
        Verl("actor_rollout_ref.rollout.multi_turn.function_tool_path", "names a file of decorated functions"),
    ]
    """The tool's implementation: `web`, `scholar`, `fetch`, `python`, `mcp`, or the import path of a typed function.
    By default the tool's name. `tools.NAME=X` is short for `tools.NAME.use=X`."""
    timeout: Annotated[float | None, Affects.PREDICTIONS] = Field(default=None, gt=0, le=86400)
    """The timeout in seconds for one attempt at a call, by default `rollout.tool_timeout`. For `python` it limits the
    run time of the code, and defaults to 10."""
    rate: Annotated[float | None, Affects.PREDICTIONS] = Field(default=None, gt=0)
    """The tool's rate limit in calls per second, across all tool workers."""
    cache: Annotated[bool | None, Affects.PREDICTIONS] = None
    """Whether identical calls share a result. By default true only for `search`, `web`, `scholar` and `fetch`."""
    url: Annotated[str | None, Affects.PREDICTIONS] = None
    """For `web` and `scholar`, the URL of a SearXNG server to use instead of Serper. For `mcp`, the URL of a streamable
    HTTP server."""
    key_env: Annotated[str | None, Affects.PREDICTIONS] = None
    """The name of the environment variable that holds the Serper API key (by default `SERPER_API_KEY`), or the bearer
    token for `url`."""
    top_k: Annotated[int, Affects.BOTH] = Field(default=5, ge=1, le=20)
    """The number of results of a `web` or `scholar` search."""
    max_chars: Annotated[int | None, Affects.BOTH] = Field(default=None, ge=0, le=2_000_000)
    """The length in characters to which output is truncated. By default 30,000 for each page of a search (0 fetches no
    pages), 200,000 for `fetch` and 4,000 for `python`."""
    allow: Annotated[list[IPvAnyNetwork], Affects.BOTH] = []
    """The private networks from which pages may be fetched, such as `[10.1.0.0/16]`. By default only public addresses
    are allowed."""
    memory_mib: Annotated[int, Affects.PREDICTIONS] = Field(default=1024, ge=64)
    """The memory limit of one `python` call, for all its processes together, in MiB."""
    command: Annotated[str | None, Affects.BOTH] = None
    """The command that starts an `mcp` server with the stdio transport. It is not run through a shell."""
    env: Annotated[list[str], Affects.BOTH] = []
    """The names of the environment variables to pass to the `command` of an `mcp` server."""
    only: Annotated[list[str], Affects.BOTH] = []
    """The names of the tools of an `mcp` server to expose. By default all."""
    documents: Annotated[bool, Affects.BOTH] = False
    """Whether the results of an `mcp` server are documents, which MARS's System 1 reads."""

    @model_validator(mode="after")
    def _validate_tool(self) -> Self:
        if self.use not in BUILT_IN_TOOLS and ":" not in self.use:
            raise ValueError(f"`use` must be {', '.join(BUILT_IN_TOOLS)} or file.py:function, not {self.use!r}")
        supported_keys = COMMON_SETTINGS | BUILT_IN_TOOLS.get(self.use, set())
        if unknown_keys := self.model_dump(exclude_defaults=True).keys() - supported_keys:
            raise ValueError(f"{self.use} has no setting `{min(unknown_keys)}`")
        if self.use == "mcp" and bool(self.url) == bool(self.command):
            raise ValueError("an MCP server needs either `command` or `url`")
        if self.url and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", self.url):
            raise ValueError("write `url` as http://host:port/path, with no password or query; pass a key by `key_env`")
        variable_names = [name for name in (self.key_env, *self.env) if name]
        if not all(re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) for name in variable_names):
            raise ValueError("`key_env` and `env` take uppercase names of environment variables, not their values")
        return self


def expand_tool_shorthand(tools: Any) -> Any:
    """Expand each `NAME: X`, for text or a function, to `NAME: {use: X}`. Only a mapping is changed."""
    if not isinstance(tools, dict):
        return tools
    return {name: {"use": tool} if isinstance(tool, str) or callable(tool) else tool for name, tool in tools.items()}


def _normalize_tools(tools: Any) -> Any:
    """Expand the shorthand, remove the tools that are null, and default each `use` to the tool's name."""
    if not isinstance(tools, dict):
        return tools
    enabled_tools = {name: tool for name, tool in expand_tool_shorthand(tools).items() if tool is not None}
    return {name: {"use": name} | tool if isinstance(tool, dict) else tool for name, tool in enabled_tools.items()}


Tools = Annotated[dict[str, ToolConfig], BeforeValidator(_normalize_tools)]
