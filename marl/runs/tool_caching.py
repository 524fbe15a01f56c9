"""Keeps the caching of function tools as it was in runs and exports of release 0.1.0, which cached them by default.

Those store `cache: null`. Later releases store true or false for every function tool.
"""

from typing import Any

from marl.config import Config
from marl.config.tools import BUILT_IN_TOOLS


def fill_tool_caching(settings: dict[str, Any], default: bool) -> dict[str, Any]:
    """Return dumped `settings` with `default` for each function tool's null `cache`: False to store, True to load."""

    def fill_tool(tool: Any) -> Any:
        is_null = isinstance(tool, dict) and tool.get("use") not in BUILT_IN_TOOLS and tool.get("cache", False) is None
        return tool | {"cache": default} if is_null else tool

    tools = settings.get("tools")
    if not isinstance(tools, dict):
        return settings
    return settings | {"tools": {name: fill_tool(tool) for name, tool in tools.items()}}


def inherit_tool_caching(config: Config, stored_config: Config) -> Config:
    """Return `config` with each unset `cache` taken from `stored_config`, the config of the run that it resumes."""
    tools = {
        name: tool.model_copy(update={"cache": stored_config.tools[name].cache})
        for name, tool in config.tools.items()
        if tool.cache is None and name in stored_config.tools
    }
    return config.model_copy(update={"tools": config.tools | tools})
