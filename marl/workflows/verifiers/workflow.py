"""The workflow `verifiers`: an environment's agents sample from the team's roles, and its rewards are the team's.

The library is imported on first use, so that the settings of a stored run load without it.
"""

import asyncio
import importlib
import importlib.util
from typing import Any

from pydantic import PositiveInt

from marl.agents.team import Team
from marl.errors import UserError
from marl.plugins.workflows import WorkflowSpec, declare_workflow
from marl.records import Task


def _import_adapter() -> Any:
    if importlib.util.find_spec("verifiers") is None:
        raise UserError("workflow=verifiers needs marl's `verifiers` extra: pip install 'marl-agents[verifiers]'.")
    return importlib.import_module("marl.workflows.verifiers.episode")


@declare_workflow(WorkflowSpec(list_rows=lambda options: _import_adapter().list_rows(options), adds_rewards=True))
async def run_environment(task: Task, team: Team, *, env: dict[str, Any], task_limit: PositiveInt | None = None) -> str:
    """Run one episode of the environment, add its rewards to the team's, and return its last reply.

    Args:
        env: The `[env]` block of a `verifiers` config.
        task_limit: The number of tasks to use. An infinite taskset requires it.
    """
    adapter = await asyncio.to_thread(_import_adapter)  # The first import would block the event loop for seconds.
    return await adapter.run_episode(task, team, env, task_limit)
