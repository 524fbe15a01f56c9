"""Loads a `verifiers` environment and its tasks from the workflow's options."""

import copy
import functools
import itertools
import json
import sys
from collections.abc import Mapping
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils import loaders

from marl.errors import UserError
from marl.workflows.verifiers import harness

CHAT_HARNESS_ID = "marl_chat"

sys.modules[CHAT_HARNESS_ID] = harness  # `verifiers` imports a plugin by a name without dots.


def resolve_environment_config(settings: Mapping[str, Any]) -> vf.EnvConfig:
    """Validate `options.env`, with local defaults in place of a Prime sandbox with a shell. Raise UserError."""
    return _resolve_config(json.dumps(settings))


def load_tasks(settings: Mapping[str, Any], task_limit: int | None) -> list[vf.Task]:
    """Return the first `task_limit` tasks of the environment's taskset, or all of them."""
    return _load_tasks(json.dumps(settings), task_limit)


@functools.cache
def _resolve_config(settings_json: str) -> vf.EnvConfig:
    settings = json.loads(settings_json)
    try:
        config = loaders.resolve_env_config(copy.deepcopy(settings))
        if not config.taskset.id:
            raise UserError("Set options.env.taskset.id to the name of an installed taskset.")
        for name, agent in agent_config_fields(config).items():
            agent_settings = settings.setdefault(name, {})
            if "runtime" not in agent.model_fields_set:
                agent_settings["runtime"] = {"type": "subprocess"}
                agent_settings["harness"] = _select_local_harness(config, name)
        return loaders.resolve_env_config(settings)
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, ("options.env", *details["loc"])))
        raise UserError(f"Bad value for {key}: {details['msg']}.") from None
    except ImportError as error:
        raise UserError(f"options.env cannot be loaded: {error}") from None


def _select_local_harness(config: vf.EnvConfig, agent_name: str) -> dict[str, Any]:
    """Return the settings of a harness that runs no model's code, for an agent that has no runtime of its own."""
    harness_config = config.agent_harnesses()[agent_name]
    if getattr(config, agent_name).harness is None and harness_config.id == "bash":
        taskset = loaders.load_taskset(config.taskset)
        has_tools = taskset.toolsets(taskset.config) or taskset.task_type().toolsets(taskset.config.task)
        return {"id": "null" if has_tools else CHAT_HARNESS_ID}
    if loaders.harness_class(harness_config.id).EXECUTES_CODE:
        raise UserError(
            f"The harness {harness_config.id} runs the model's code, so it needs a sandbox. "
            f"Set options.env.{agent_name}.runtime.type, for example to docker."
        )
    return harness_config.model_dump(mode="json")


@functools.cache
def _load_tasks(settings_json: str, task_limit: int | None) -> list[vf.Task]:
    taskset = loaders.load_taskset(_resolve_config(settings_json).taskset)
    if task_limit is None and not taskset.bounded:
        raise UserError(f"The taskset {taskset.config.id} is infinite. Set options.task_limit to a number of tasks.")
    return list(itertools.islice(taskset, task_limit))
