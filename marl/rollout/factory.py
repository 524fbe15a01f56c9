"""Builds the episode runner that a config describes, for training, evaluation, `marl ask` and serving alike."""

import functools
from collections.abc import Mapping

from pydantic import ValidationError

from marl.agents.team import CallTool, RolloutDependencies, Workflow
from marl.config import Config
from marl.config.credentials import expand_references
from marl.engine import Generate, bind_adapter
from marl.errors import UserError, suggest_name
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.openai_client import OpenAIChatClient
from marl.models.hub import ModelFiles
from marl.plugins.signatures import build_arguments_model, get_signature
from marl.plugins.workflows import import_refinement_wrapper, import_workflow
from marl.records import ToolSpec
from marl.rewards.scorer import (
    Scorer,
    create_reward_tools,
    create_scorer,
    get_reward_weights,
    get_role_reward_configs,
    validate_rewards,
)
from marl.rewards.unit_tests import TEST_TOOL_NAME
from marl.rollout.episode_scope import bind_to_episode
from marl.rollout.runner import EpisodeRunner
from marl.rollout.workflow_call import make_async
from marl.tools.executor import ToolExecutor


def validate_team(config: Config) -> None:
    """Raise `UserError` if the workflow, a reward or an endpoint is unusable. No model is loaded."""
    load_workflow(config)
    validate_rewards(config)
    _create_endpoint_clients(config)


def load_workflow(config: Config) -> Workflow:
    """Import `config.workflow`, and return it with `config.options` validated and bound as keyword arguments."""
    function = import_workflow(config.workflow)
    if not (callable(function) and _accepts_task_and_team(function)):
        raise UserError(f"workflow={config.workflow} must be a function that takes a task and a team, in that order.")
    options_model = build_arguments_model(function, skip=2)
    try:
        options = options_model.model_validate(expand_references(config.options, "options"), context=config.roles)
    except ValidationError as error:
        details = error.errors()[0]
        key = f"options.{details['loc'][0]}"
        if details["type"] != "extra_forbidden":
            raise UserError(f"Bad value for {key}: {details['msg'].removeprefix('Value error, ')}.") from None
        known_keys = (f"options.{option.alias}" for option in options_model.model_fields.values())
        raise UserError(f"The workflow {config.workflow} has no {key}.{suggest_name(key, known_keys)}") from None
    return make_async(functools.partial(function, **options.to_kwargs()))


def load_chat_tokenizers(config: Config, models: Mapping[str, ModelFiles]) -> dict[str, ChatTokenizer]:
    """Return a tokenizer for each role in `models`. Roles of the same model share a tokenizer and its caches."""
    tokenizers = {model: ChatTokenizer(model.ensure_local_directory(), config.chat) for model in set(models.values())}
    for model, tokenizer in tokenizers.items():
        tokenizer.validate_template(model.name)
    return {role: tokenizers[model] for role, model in models.items()}


def create_runner(
    config: Config,
    tokenizers: Mapping[str, ChatTokenizer],
    pools: Mapping[str, Generate],
    tools: tuple[ToolSpec, ...],
    call_tool: CallTool,
    timeout_seconds: float | None = None,
) -> EpisodeRunner:
    """Return a runner with each role connected to its pool and adapter, or to its endpoint.

    A caller supplies only the transport to engines and tools: local objects, Ray actors or Ray Serve handles.

    Args:
        tokenizers: The tokenizer of each role that is not on an endpoint.
        pools: The function that sends a request to each engine pool in `config.role_pools`, by pool name.
        tools: The tools that `call_tool` executes.
        timeout_seconds: The time limit of one episode, or None for no limit.
    """
    engines = {
        role: bind_to_episode(bind_adapter(pools[pool], config.get_adapter_name(role)))
        for role, pool in config.role_pools.items()
    }
    dependencies = _build_dependencies(config, tokenizers, engines, tools, call_tool)
    role_scorers = {
        role: create_scorer(reward_config, dependencies, role)
        for role, reward_config in get_role_reward_configs(config).items()
    }
    scorer = create_scorer(config, dependencies)
    wrapper = import_refinement_wrapper()(config.refine, trained_roles=config.trained_roles)
    return EpisodeRunner(load_workflow(config), scorer, dependencies, role_scorers, wrapper, timeout_seconds)


def create_offline_scorer(config: Config) -> Scorer:
    """Return a scorer for `config.reward` that runs in this process, without engines."""
    validate_rewards(config)
    judge_roles = {}
    if config.judge.role in config.roles and "judge" in get_reward_weights(config):
        judge_roles = {config.judge.role: config.roles[config.judge.role]}
    for role, role_config in judge_roles.items():
        if not config.get_policy(role).endpoint:
            raise UserError(
                f"judge.role={role} needs an endpoint, because scoring a file starts no engines. "
                f"Set policies.{role_config.policy}.endpoint."
            )
    executor = ToolExecutor(create_reward_tools(config), config.rollout.tool_timeout, config.rollout.tool_cache)
    judge_config = config.model_copy(update={"roles": judge_roles})
    return create_scorer(config, _build_dependencies(judge_config, {}, {}, (), executor.call))


def _accepts_task_and_team(function: Workflow) -> bool:
    """Return whether `function` accepts two positional arguments, and its first parameter is not named `team`."""
    try:
        arguments = get_signature(function).bind_partial("task", "team").arguments
    except TypeError:
        return False
    return arguments.get("team", "team") == "team"


def _build_dependencies(
    config: Config,
    tokenizers: Mapping[str, ChatTokenizer],
    engines: Mapping[str, Generate],
    tools: tuple[ToolSpec, ...],
    call_tool: CallTool,
) -> RolloutDependencies:
    """Add the endpoint roles to `tokenizers` and `engines`, and hide the reward's unit test tool from workflows."""
    clients = _create_endpoint_clients(config)
    return RolloutDependencies(
        roles=config.roles,
        tokenizers={**tokenizers, **{role: client.tokenizer for role, client in clients.items()}},
        engines={**engines, **clients},
        tools=tuple(tool for tool in tools if tool.name != TEST_TOOL_NAME),
        call_tool=call_tool,
        frozen_roles=frozenset(role for role in config.roles if not config.get_policy(role).is_trainable),
    )


def _create_endpoint_clients(config: Config) -> dict[str, OpenAIChatClient]:
    """Return the client of each role on an endpoint. Roles of one policy share a client and its concurrency limit."""
    policy_names = {role: config.roles[role].policy for role in config.roles if config.get_policy(role).endpoint}
    clients = {policy_name: OpenAIChatClient(config.get_policy(role)) for role, policy_name in policy_names.items()}
    return {role: clients[policy_name] for role, policy_name in policy_names.items()}
