"""Validates everything that can be validated before a model is loaded, and resolves the automatic settings."""

import functools
import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from actors.engines import ENGINES
from cluster.planning.memory import prefers_time_sharing
from cluster.planning.model_checks import check_adapter, check_sequence_parallel, check_trainable
from cluster.planning.placement import (
    ASSUMED_GPU_MEMORY,
    GpuAllocation,
    Placement,
    compute_placement,
    count_unshared_gpus,
    cpu_has_bfloat16,
    measure_gpu_memory,
)
from cluster.runtime.connection import check_package_shadowing, count_gpus, get_cluster_address
from learners.messages import DEFAULT_PACK_TOKENS, TEACHER_PREFIX, LearnerSpec
from marl.agents.team import derive_seed
from marl.config import Config
from marl.config.credentials import expand_references
from marl.config.metadata import PathKind
from marl.config.paths import ConfigPath, map_paths
from marl.config.team import PolicyConfig
from marl.config.validation import validate_training_config
from marl.data.sources import make_source_absolute
from marl.data.tasks.split import compute_task_digest
from marl.engine import EngineSpec
from marl.errors import UserError
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.models.hub import ModelFiles, find_model, has_same_vocabulary
from marl.models.peft_format import AdapterSpec, read_adapter_config
from marl.plugins.algorithms import load_algorithm_class
from marl.plugins.loader import import_object, make_absolute
from marl.plugins.losses import LOSSES
from marl.plugins.workflows import load_workflow_spec
from marl.records import Task
from marl.reporting.console import Console
from marl.reporting.trackers import check_tracking
from marl.retrieval.factory import ensure_index, read_corpus_digest
from marl.rewards.scorer import validate_reward_inputs
from marl.rollout.factory import load_chat_tokenizers, validate_team
from marl.rollout.tool_setup import check_tools, needs_tool_workers
from marl.supervised.dataset import SupervisedDataset
from marl.supervised.settings import build_learner_config
from marl.tools.factory import has_tools

MAX_THREADS = 16


@dataclass(frozen=True)
class Plan:
    """A validated config, with the models, data and hardware that it resolves to."""

    config: Config
    models: dict[str, ModelFiles]
    """By the model's name in the config."""
    adapters: dict[str, AdapterSpec]
    """By policy name."""
    placement: Placement
    engine_kind: str
    dtype: str
    index_directory: Path | None
    """The directory of the passage index, if the run searches a local corpus."""
    train_tasks: list[Task]
    eval_tasks: list[Task]
    quiet: bool = False
    has_rollouts: bool = True
    """False for a supervised run that evaluates on no questions. It then has no engines, tools or rollout workers."""
    dataset: SupervisedDataset | None = None
    """The conversations of a supervised run."""

    @property
    def has_evaluation(self) -> bool:
        return bool(self.eval_tasks or (self.dataset and self.dataset.eval_conversations))

    @property
    def cpu_process_count(self) -> int:
        """The initial number of actors that have no GPU."""
        count = self.config.rollout.workers if self.has_rollouts else 0
        if self.has_rollouts and needs_tool_workers(self.config):
            count += self.config.rollout.tool_workers
        if not self.placement.gpu_count:
            count += len(self.placement.ranks) + sum(map(len, self.placement.engines.values()))
        return count

    @property
    def role_models(self) -> dict[str, ModelFiles]:
        """The model of each role that runs on an engine."""
        return {role: self.models[str(self.config.get_policy(role).model)] for role in self.config.role_pools}

    @functools.cached_property
    def chat_tokenizers(self) -> dict[str, ChatTokenizer]:
        """The chat tokenizer of each role."""
        return load_chat_tokenizers(self.config, self.role_models)

    @property
    def max_threads(self) -> int:
        """The threads of each engine, and of a node's learner ranks together, before the node's cores limit them.

        On a CPU, the engines and the learner each get every core, because they rarely compute at the same time.
        """
        return self.config.cluster.threads or (4 if self.placement.gpu_count else MAX_THREADS)

    def compute_data_digests(self) -> dict[str, str]:
        """Return a digest of each dataset and of the corpus, keyed by the setting that names it."""
        digests = {
            "data.train": compute_task_digest(self.train_tasks),
            "data.eval": compute_task_digest(self.eval_tasks),
        }
        if self.dataset:
            digests |= self.dataset.compute_digests()
        if self.index_directory:
            digests["search.corpus"] = read_corpus_digest(self.index_directory)
        return digests

    def get_trained_policies(self, pool: str) -> list[str]:
        """Return the names of the policies whose weight updates the engines of `pool` need."""
        return [name for name, policy in self._get_pool_policies(pool).items() if policy.is_trainable]

    def build_engine_spec(self, pool: str, allocation: GpuAllocation, training: bool) -> tuple[ModelFiles, EngineSpec]:
        """Return the model and the settings of an engine of `pool` that runs on `allocation`."""
        policies = self._get_pool_policies(pool)
        roles = self._get_pool_roles(pool)
        model = self.role_models[roles[0]]
        trains_full_model = any(policy.is_trainable and not policy.is_adapter for policy in policies.values())
        spec = EngineSpec(
            model=model.directory,
            dtype=self.dtype,
            max_context=max(self.config.roles[role].max_context for role in roles),
            report_routed_experts=training and bool(self.get_trained_policies(pool)),
            poisoned=training and trains_full_model,
            memory_share=allocation.memory_fraction,
            args=expand_references(self.config.engine.args, "engine.args"),
            adapters={name: self.adapters[name] for name in policies if name in self.adapters},
            tensor_parallel=max(1, len(allocation.gpu_indices)),
            is_time_shared=allocation.is_time_shared,
        )
        return model, spec

    def build_learner_specs(self) -> dict[str, LearnerSpec]:
        """Return the spec of each trained policy, critic and teacher, by name. Its `model` is a key of `models`."""
        config = self.config
        roles = config.trained_roles
        group_size = config.learner.sequence_parallel
        pack_tokens = group_size * (config.learner.pack_tokens or DEFAULT_PACK_TOKENS[self.placement.gpu_count > 0])
        memory_fraction = self.placement.ranks[0].memory_fraction
        train = build_learner_config(config.train) if config.is_supervised else config.train

        def build_spec(name: str, model: str, **fields: Any) -> LearnerSpec:
            fields |= {
                "seed": derive_seed(config.seed, name),
                "has_engines": self.has_rollouts,
                "sequence_parallel": group_size,
            }
            return LearnerSpec(model, self.dtype, train, roles, pack_tokens, memory_fraction, **fields)

        requirements = config.algorithm_requirements
        kl_reward = requirements.supports_kl_reward and config.ppo.kl_reward > 0
        specs = {
            name: build_spec(name, str(policy.model), adapter=self.adapters.get(name), kl_reward=kl_reward)
            for name, policy in config.local_policies.items()
            if policy.is_trainable
        }
        if requirements.needs_critic:
            critic = config.critic
            adapter = AdapterSpec(critic.lora, 2 * critic.lora) if critic.lora else None
            for name in map(config.get_critic_name, roles):
                specs[name] = build_spec(name, critic.model or config.model, adapter=adapter, critic=critic)
        for teacher in config.role_teachers.values():
            specs[TEACHER_PREFIX + teacher] = build_spec(teacher, teacher, is_teacher=True)
        return specs

    def get_roles_with_other_tokenizer(self) -> list[str]:
        """Return the trained roles whose vocabulary differs from the critic's."""
        if not self.config.algorithm_requirements.needs_critic:
            return []
        critic_model = self.models[self.config.critic.model or self.config.model]
        role_models = self.role_models
        return [role for role in self.config.trained_roles if not has_same_vocabulary(role_models[role], critic_model)]

    def _get_pool_roles(self, pool: str) -> list[str]:
        return [role for role, role_pool in self.config.role_pools.items() if role_pool == pool]

    def _get_pool_policies(self, pool: str) -> dict[str, PolicyConfig]:
        return {self.config.roles[role].policy: self.config.get_policy(role) for role in self._get_pool_roles(pool)}


def make_plan(config: Config, tasks: tuple[list[Task], list[Task]], training: bool, console: Console) -> Plan:
    """Validate `config`, locate its models, build its passage index and place its actors.

    `tasks` holds the training tasks and the evaluation tasks. No model weights are loaded.
    """
    config = resolve_paths(config)
    validate_team(config)
    validate_reward_inputs(config, [*tasks[0], *tasks[1]])
    has_rollouts = not (training and config.is_supervised) or bool(tasks[1])
    if has_rollouts and load_workflow_spec(config.workflow).requires_tools and not has_tools(config):
        raise UserError(
            f"The workflow {config.workflow} needs a tool: set search.corpus or search.url, or add one under tools."
        )
    if training:
        check_package_shadowing()
        validate_training_config(config)
        _validate_objective(config)
        check_tracking(config.tracking)
    with console.activate():
        gpu_count = count_gpus(config.cluster, count_unshared_gpus(config, training, has_rollouts))
    gpu_memory = measure_gpu_memory(config.cluster) if gpu_count else ASSUMED_GPU_MEMORY
    can_time_share = training and has_rollouts and bool(config.role_pools)
    is_time_shared = can_time_share and bool(config.cluster.time_sharing)
    placement = compute_placement(config, gpu_count, training, has_rollouts, gpu_memory, is_time_shared)
    engine_kind = _select_engine_kind(config, placement)
    policies = config.local_policies
    model_names = [str(policy.model) for policy in policies.values()]
    if training and config.algorithm_requirements.needs_critic:
        model_names.append(config.critic.model or config.model)
    if training:
        model_names += config.role_teachers.values()
    models = {name: find_model(name) for name in dict.fromkeys(model_names)}
    adapters = {name: _get_adapter_spec(policy) for name, policy in policies.items() if policy.is_adapter}
    index_directory = None
    if has_rollouts:
        with console.show_progress("Indexing passages") as set_progress:
            index_directory = ensure_index(config.search, set_progress)
        check_tools(config, index_directory, get_cluster_address(config.cluster) is None)
    dtype = _select_dtype(config, placement)
    plan = Plan(
        config, models, adapters, placement, engine_kind, dtype, index_directory, *tasks, console.quiet, has_rollouts
    )
    _validate_models(plan, training)
    if can_time_share and config.cluster.time_sharing is None:
        return _select_sharing_mode(plan)
    return plan


def resolve_paths(config: Config) -> Config:
    """Return a copy of `config` with absolute paths, since actors and later commands may run in another directory."""
    return Config.model_validate(map_paths(config.model_dump(), _make_path_absolute))


def _make_path_absolute(path: ConfigPath) -> str:
    """Return the absolute form of a local path. Hub names, URLs and module import paths are returned unchanged."""
    if path.kind is PathKind.DATA:
        return make_source_absolute(path.value)
    if path.kind is not PathKind.MODEL:
        return make_absolute(path.value)
    directory = Path(path.value).expanduser()
    if not directory.is_dir():
        return path.value
    # The result is part of the run fingerprint, which keeps the name of a symbolic link to the search encoder.
    return make_source_absolute(path.value) if path.section == "search" else str(directory.resolve())


def _validate_objective(config: Config) -> None:
    """Raise UserError if a user's advantage function or loss cannot be imported, or has the wrong interface."""
    load_algorithm_class(config.credit.method)(config)
    if config.train.loss not in LOSSES:
        from learners.loss import validate_loss_function  # It imports torch.

        validate_loss_function(config.train)


def _validate_models(plan: Plan, training: bool) -> None:
    """Raise UserError if a role's model does not support its context length, its adapter or the critic."""
    config = plan.config
    _ = plan.chat_tokenizers  # Loading them rejects an unusable chat template.
    for role, model in plan.role_models.items():
        max_context = config.roles[role].max_context
        if model.max_context and max_context > model.max_context:
            raise UserError(
                f"roles.{role}.max_context is {max_context}, but the model supports {model.max_context} tokens. "
                "Lower it."
            )
        if plan.engine_kind == "vllm" and config.get_adapter_name(role) and plan.dtype != "bfloat16":
            raise UserError(f"vLLM does not support adapters with dtype={plan.dtype}. Set dtype=bfloat16.")
    for name, adapter in plan.adapters.items():
        check_adapter(plan.models[str(config.local_policies[name].model)], adapter, plan.engine_kind)
    if training:
        _validate_teacher_models(plan)
        for model_name in dict.fromkeys(spec.model for spec in plan.build_learner_specs().values()):
            check_trainable(plan.models[model_name], plan.engine_kind)
            check_sequence_parallel(plan.models[model_name], config.learner.sequence_parallel)
    if training and config.ppo.level == "token":
        roles = plan.get_roles_with_other_tokenizer()
        if roles:
            raise UserError(
                f"ppo.level=token needs one tokenizer, but the role {roles[0]} has a different tokenizer than the "
                "critic. Set ppo.level=action."
            )


def _validate_teacher_models(plan: Plan) -> None:
    """Raise UserError if a teacher cannot score the tokens of its student."""
    for role, name in plan.config.role_teachers.items():
        teacher = plan.models[name]
        if not has_same_vocabulary(teacher, plan.role_models[role]):
            raise UserError(
                f"distill.teacher={name} has a different tokenizer than the role {role}, so it cannot score the role's "
                "tokens. Choose a teacher of the same family, or train on its replies with `marl sft`."
            )
        if teacher.max_context and plan.config.roles[role].max_context > teacher.max_context:
            raise UserError(
                f"distill.teacher={name} supports {teacher.max_context} tokens. Lower roles.{role}.max_context to that."
            )


def _get_adapter_spec(policy: PolicyConfig) -> AdapterSpec:
    if policy.lora:
        spec = AdapterSpec(policy.lora, policy.lora_alpha or 2 * policy.lora)
    else:
        spec = read_adapter_config(str(policy.adapter))
    return replace(spec, targets=tuple(policy.lora_targets or spec.targets))


def _select_sharing_mode(split_plan: Plan) -> Plan:
    """Return `split_plan`, or its time-shared version if the engines support that and the memory estimate favors it."""
    config = split_plan.config
    split = split_plan.placement
    is_tensor_parallel = any(len(allocations[0].gpu_indices) > 1 for allocations in split.engines.values())
    if not split.gpu_count or is_tensor_parallel or not _supports_sleep(split_plan.engine_kind):
        return split_plan
    placement = compute_placement(config, split.max_gpu_count, True, gpu_memory=split.gpu_memory, is_time_shared=True)
    time_shared_plan = replace(split_plan, placement=placement)
    return time_shared_plan if prefers_time_sharing(split_plan, time_shared_plan) else split_plan


def _supports_sleep(engine_kind: str) -> bool:
    if engine_kind in ENGINES:
        return True
    engine_class = import_object(engine_kind, "engine.kind", ENGINES)
    return hasattr(engine_class, "release_memory") and hasattr(engine_class, "restore_memory")


def _select_engine_kind(config: Config, placement: Placement) -> str:
    """Resolve `engine.kind=auto`, and raise UserError if the engine cannot be imported."""
    kind = config.engine.kind
    if kind == "auto":
        kind = "vllm" if placement.gpu_count and (placement.engines or not placement.ranks) else "transformers"
    if kind not in ENGINES:
        import_object(kind, "engine.kind", ENGINES)
    if placement.is_time_shared and not _supports_sleep(kind):
        raise UserError(
            f"cluster.time_sharing=true needs an engine that can sleep, but engine.kind={kind} lacks release_memory "
            "or restore_memory. Add them, or remove the setting."
        )
    if kind == "vllm" and not get_cluster_address(config.cluster) and importlib.util.find_spec("vllm") is None:
        raise UserError("vLLM is not installed. Install marl's `gpu` extra, or set cluster.gpus=0 to run on the CPU.")
    return kind


def _select_dtype(config: Config, placement: Placement) -> str:
    """Resolve `dtype=auto` to bfloat16, unless the engines or the learner run on a CPU that would emulate it."""
    if config.dtype != "auto":
        return config.dtype
    runs_models = placement.engines or placement.ranks
    return "bfloat16" if placement.gpu_count or not runs_models or cpu_has_bfloat16() else "float32"
