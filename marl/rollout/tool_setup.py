"""Set up the tools of a run: those that agents call, and those that reward functions call."""

from pathlib import Path

from marl.config import Config
from marl.config.tools import BUILT_IN_TOOLS
from marl.rewards.scorer import create_reward_tools, requires_reward_tools
from marl.tools.executor import ToolExecutor
from marl.tools.factory import build_tool_executor, get_tool_configs, has_tools


def create_tool_executor(config: Config, index_directory: Path | None) -> ToolExecutor:
    """Create an executor for all agent and reward tools. The caller must close it.

    Raises:
        UserError: If a tool cannot run on this machine.
    """
    return build_tool_executor(get_tool_configs(config), config, index_directory, create_reward_tools(config))


def check_tools(config: Config, index_directory: Path | None, local: bool) -> None:
    """Raise `UserError` if a configured tool cannot be created.

    Unless `local`, the tools will run on other nodes, so this node needs no sandbox, API key or server: only the
    user's own functions are checked.
    """
    if local:
        create_tool_executor(config, index_directory).close()
        return
    user_tools = {name: tool for name, tool in get_tool_configs(config).items() if tool.use not in BUILT_IN_TOOLS}
    build_tool_executor(user_tools, config, index_directory, {}).close()


def needs_tool_workers(config: Config) -> bool:
    """Return whether any agent or reward function calls a tool."""
    return has_tools(config) or requires_reward_tools(config)
