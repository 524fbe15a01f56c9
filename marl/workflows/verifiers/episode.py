"""Lists the tasks of a `verifiers` environment as rows, and runs its episodes on a team."""

import asyncio
import statistics
import threading
from collections import defaultdict
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import load_environment

from marl.agents.team import Team
from marl.errors import Outage, UserError
from marl.plugins.workflows import WorkflowOptions
from marl.records import Task
from marl.workflows.verifiers.environment import load_tasks, resolve_environment_config

TASK_INDEX_COLUMN = "task_index"
_task_loading_lock = threading.Lock()


def list_rows(options: WorkflowOptions) -> list[dict[str, Any]]:
    """Return a row for each task of the environment. Gold answers stay in the environment."""
    rows = []
    for index, task in enumerate(load_tasks(options["env"], options.get("task_limit"))):
        description = task.data.prompt if isinstance(task.data.prompt, str) else task.data.name or ""
        # The index distinguishes the tasks of a game, which have the same prompt.
        rows.append({"question": f"Task {index}. {description}".strip(), TASK_INDEX_COLUMN: index})
    return rows


async def run_episode(task: Task, team: Team, env: dict[str, Any], task_limit: int | None) -> str:
    """Connect the environment's agents to the team's endpoints, and run the task that the row names."""
    environment_task = await asyncio.to_thread(_get_environment_task, task, env, task_limit)
    config = resolve_environment_config(env)
    roles = _assign_roles(config, team)
    agents = {}
    for name, role in roles.items():
        endpoint = team.get_endpoint(role)
        # `verifiers` would read a key from the environment, which concurrent episodes share, so it goes in a header.
        client = vf.EvalClientConfig(
            base_url=endpoint.base_url, api_key_var="", headers={"x-api-key": endpoint.api_key}
        )
        agents[name] = getattr(config, name).model_copy(update={"client": client, "model": endpoint.model})
    environment = load_environment(config.model_copy(update=agents))
    first_agent = next(iter(agents.values()))
    async with environment.serving():
        episode = await environment.run_episode(
            environment_task, vf.ModelContext(first_agent.model, first_agent.client)
        )
    if not environment.complete(episode):
        raise _build_outage(episode)
    _add_rewards(episode, roles, team)
    return episode.traces[-1].last_reply


def _get_environment_task(task: Task, settings: dict[str, Any], task_limit: int | None) -> vf.Task:
    with _task_loading_lock:
        tasks = load_tasks(settings, task_limit)
    index = task.metadata.get(TASK_INDEX_COLUMN)
    if not (isinstance(index, int) and 0 <= index < len(tasks)):
        raise UserError(
            f"workflow=verifiers needs a `{TASK_INDEX_COLUMN}` from 0 to {len(tasks) - 1} in each row, not {index!r}. "
            f"""Leave data.train unset, or give `marl ask` --metadata '{{"{TASK_INDEX_COLUMN}": 0}}'."""
        )
    return tasks[index]


def _assign_roles(config: vf.EnvConfig, team: Team) -> dict[str, str]:
    """Return the role of each of the environment's agents that has no `client` of its own, by the agent's name."""
    names = [name for name, agent in agent_config_fields(config).items() if agent.client is None]
    if len(names) == 1 and len(team.roles) == 1:
        return {names[0]: team.roles[0]}
    if not names or not set(names) <= set(team.roles):
        raise UserError(f"`roles` must have the environment's agents without a `client`: {', '.join(names) or 'none'}.")
    return {name: name for name in names}


def _add_rewards(episode: vf.Episode, roles: dict[str, str], team: Team) -> None:
    """Give each trained role the mean reward of its traces, as the mean over roles plus an individual difference."""
    rewards_by_role = defaultdict(list)
    for trace in episode.traces:
        scores = {name: reward.score for name, reward in trace.rewards.items() if reward}
        team.note("verifiers", agent=trace.agent.name, rewards=scores, stop_condition=trace.stop_condition)
        role = roles.get(trace.agent.name)
        if role and trace.agent.trainable:
            rewards_by_role[role].append(trace.reward)
        elif any(turn.role == role and turn.trainable for turn in team.turns):
            raise UserError(f"The environment does not train its agent {role}. Give roles.{role} a frozen policy.")
    mean_rewards = {role: statistics.fmean(rewards) for role, rewards in rewards_by_role.items()}
    team_reward = statistics.fmean(mean_rewards.values() or [0])
    team.add_reward(team_reward)
    if len(mean_rewards) > 1:
        for role, reward in mean_rewards.items():
            team.add_reward(reward - team_reward, role)


def _build_outage(episode: vf.Episode) -> Outage:
    errors = [*(trace.last_error for trace in episode.traces if trace.last_error), *episode.errors]
    if not errors:
        return Outage("The environment did not complete its episode.")
    outage = Outage(f"The environment failed: {errors[0].type}: {errors[0].message}")
    outage.tool_traceback = errors[0].traceback
    return outage
