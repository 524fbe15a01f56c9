"""The top-level config. docs/config.md is generated from the docstrings and the metadata of its fields."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from marl.config.base import BaseConfig
from marl.config.data import DataConfig, SearchConfig
from marl.config.distillation import DistillConfig
from marl.config.evaluation import EvalConfig, JudgeConfig, Rewards
from marl.config.metadata import Affects, PathKind, Trl, Verl
from marl.config.refine import RefineConfig
from marl.config.resources import WORKER_POOLS, ClusterConfig, EngineConfig, LearnerConfig, PoolConfig, RolloutConfig
from marl.config.serving import ServeConfig
from marl.config.team import DEFAULT_POLICY, ChatConfig, PolicyConfig, RoleConfig
from marl.config.tools import Tools
from marl.config.training import (
    CheckpointConfig,
    CreditConfig,
    CriticConfig,
    PpoConfig,
    RunConfig,
    TrackingConfig,
    TrainConfig,
)
from marl.plugins.algorithms import AlgorithmRequirements, load_algorithm_class
from marl.plugins.workflows import WorkflowSpec, get_built_in_spec

DEFAULT_WORKFLOW = "mars"
NAME_PATTERN = re.compile(r"\w[\w-]{0,63}")


class Config(BaseConfig):
    """All settings of a team and of its training run."""

    model: Annotated[str, Affects.BOTH, PathKind.MODEL, Trl("model_name_or_path"), Verl("actor_rollout_ref.model.path")]
    """The base model: a name on the Hugging Face Hub, or a directory."""
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"],
        Affects.PREDICTIONS,
        Trl("bf16", "is a boolean"),
        Verl("actor_rollout_ref.rollout.dtype", "applies only to the inference engine"),
    ] = "auto"
    """The compute dtype of the inference engines and the learner: `bfloat16` or `float32`. `auto` selects `bfloat16`
    if the hardware supports it."""
    seed: Annotated[int, Affects.BOTH, Trl("seed"), Verl("data.seed", "seeds only the data order")] = Field(
        default=0, ge=0
    )
    """The random seed, which determines the order of the questions and the sampling of each turn."""
    workflow: Annotated[
        str,
        Affects.BOTH,
        Verl("actor_rollout_ref.rollout.agent.default_agent_loop", "names a registered agent loop"),
    ] = DEFAULT_WORKFLOW
    """The workflow, which runs one multi-turn, multi-agent episode: `mars`, `single`, `direct`, `graph`, `routed`,
    `verifiers`, or a custom one as `file.py:function` or `package.module:function`."""
    options: Annotated[dict[str, Any], Affects.BOTH] = {}
    """Keyword arguments of the workflow."""
    reward: Annotated[
        Rewards,
        Affects.BOTH,
        Trl("reward_funcs", "takes functions that score a whole batch"),
        Trl("reward_weights", "is a separate list"),
        Verl("reward.custom_reward_function.path", "names only the file"),
    ] = "strict_f1"
    """The reward function: `strict_f1`, `f1`, `em`, `squad_f1`, `squad_em`, `math`, `tests`, `judge`, `none`, or the
    import path of a function, which may have verl's or TRL's signature. A mapping from rewards to weights gives their
    weighted sum."""
    tools: Tools = {}
    roles: dict[str, RoleConfig] = {}
    policies: dict[str, PolicyConfig] = {}
    pools: dict[str, PoolConfig] = {}
    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    search: SearchConfig = SearchConfig()
    chat: ChatConfig = ChatConfig()
    train: TrainConfig = TrainConfig()
    credit: CreditConfig = CreditConfig()
    ppo: PpoConfig = PpoConfig()
    critic: CriticConfig = CriticConfig()
    distill: DistillConfig = DistillConfig()
    eval: EvalConfig = EvalConfig()
    refine: RefineConfig = RefineConfig()
    serve: ServeConfig = ServeConfig()
    judge: JudgeConfig = JudgeConfig()
    tracking: TrackingConfig = TrackingConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    engine: EngineConfig = EngineConfig()
    rollout: RolloutConfig = RolloutConfig()
    learner: LearnerConfig = LearnerConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="after")
    def _resolve_and_validate(self) -> Self:
        """Fill in the defaults that depend on other settings, and validate the constraints between sections."""
        workflow_spec = get_built_in_spec(self.workflow)
        self._resolve_roles(workflow_spec)
        self._resolve_policies()
        self._validate_pools()
        if not self.is_supervised:
            self._validate_algorithm()
        for key, value in self.get_derived_defaults().items():
            section_name, name = key.split(".")
            section = getattr(self, section_name)
            if name not in section.model_fields_set or getattr(section, name) is None:
                setattr(section, name, value)
                section.model_fields_set.discard(name)  # `exclude_unset` must still give only the user's settings.
        return self

    def get_derived_defaults(self) -> dict[str, Any]:
        """Return the defaults that depend on the workflow or on the objective, by dotted key."""
        workflow_spec = get_built_in_spec(self.workflow)
        defaults: dict[str, Any] = {
            "credit.baseline": workflow_spec.credit_baseline,
            "credit.balance": workflow_spec.credit_balance,
            "credit.average": "token",
            "train.clip_low": 0.2,
            "train.clip_high": 0.2,
            "train.importance_cap": 5.0 if self.train.importance == "mask" else 2.0,
        }
        if self.train.loss == "gspo":
            defaults |= {"credit.average": "sequence", "train.clip_low": 3e-4, "train.clip_high": 4e-4}
        elif self.train.loss == "cispo":
            defaults |= {"train.clip_low": 1.0, "train.clip_high": 4.0}
        if self.credit.method == "dr_grpo":
            defaults["credit.average"] = "constant"
        return defaults

    def _resolve_roles(self, workflow_spec: WorkflowSpec) -> None:
        """Add the roles that the workflow declares, and raise ValueError if a role is unknown or missing."""
        if workflow_roles := workflow_spec.roles:
            auxiliary_names = (self.judge.role, self.refine.role)
            if unknown_names := self.roles.keys() - {*workflow_roles, *workflow_spec.ignored_roles, *auxiliary_names}:
                raise ValueError(
                    f"roles.{min(unknown_names)} is not a role of {self.workflow}: {', '.join(workflow_roles)}"
                )
            auxiliary_roles = {name: role for name, role in self.roles.items() if name in auxiliary_names}
            self.roles = {name: self.roles.get(name, RoleConfig()) for name in workflow_roles} | auxiliary_roles
        if not self.roles:
            raise ValueError("list your workflow's roles under `roles`, such as roles.solver.max_tokens=256")
        if self.refine.role not in (None, *self.roles):
            raise ValueError(f"refine.role is {self.refine.role}, which is not under `roles`")

    def _resolve_policies(self) -> None:
        """Default each role's policy to the one of its name, and raise ValueError if a policy is unknown or unused."""
        for name, role in self.roles.items():
            if "policy" not in role.model_fields_set and name in self.policies:
                role.policy = name
            if role.policy not in {DEFAULT_POLICY, *self.policies}:
                raise ValueError(f"roles.{name}.policy is {role.policy}, which is not under `policies`")
        for name in (*self.roles, *self.policies, *self.role_pools.values()):
            if not NAME_PATTERN.fullmatch(name):
                raise ValueError(f"{name!r} cannot name a role, a policy or a pool: use letters, digits, _ and -")
        if unused_names := self.policies.keys() - {DEFAULT_POLICY, *(role.policy for role in self.roles.values())}:
            raise ValueError(f"no role uses policies.{min(unused_names)}; set roles.NAME.policy to it, or remove it")

    def _validate_pools(self) -> None:
        """Raise ValueError if a pool is unused, has a reserved name, or would have to serve different weights."""
        role_pools = self.role_pools
        pool_names = list(dict.fromkeys(role_pools.values()))
        if unused_names := self.pools.keys() - set(pool_names):
            raise ValueError(f"no role uses pools.{min(unused_names)}; the pools are {', '.join(pool_names)}")
        weights_by_pool: dict[str, tuple[str, str | None]] = {}
        for role, pool in role_pools.items():
            if pool in WORKER_POOLS:
                raise ValueError(f"the pool name {pool} is reserved for workers; set roles.{role}.pool to another name")
            policy = self.get_policy(role)
            # Adapters and frozen policies do not modify their base model, so they can share it.
            modifies_model = policy.is_trainable and not policy.is_adapter
            weights = (str(policy.model), self.roles[role].policy if modifies_model else None)
            if weights_by_pool.setdefault(pool, weights) != weights:
                raise ValueError(f"roles.{role} cannot share the pool {pool}, whose engines serve different weights")

    def _validate_algorithm(self) -> None:
        """Raise ValueError if the batch does not suit `credit.method`."""
        train = self.train
        requirements = self.algorithm_requirements
        if requirements.needs_group_variance and train.episodes < 2:
            raise ValueError(
                f"credit.method={self.credit.method} compares the episodes of a group, "
                "so train.episodes must be at least 2"
            )
        if train.minibatches > train.questions:
            raise ValueError(
                f"train.minibatches ({train.minibatches}) cannot be more than train.questions ({train.questions})"
            )

    def get_policy(self, role: str) -> PolicyConfig:
        """Return a copy of the policy of `role`, with `model` set."""
        policy = self.policies.get(self.roles[role].policy, PolicyConfig())
        return policy.model_copy(update={"model": policy.model or self.model})

    def get_adapter_name(self, role: str) -> str | None:
        """Return the name of the policy of `role` if that policy is an adapter, and None otherwise."""
        return self.roles[role].policy if self.get_policy(role).is_adapter else None

    def get_critic_name(self, role: str) -> str:
        """Return the name of the critic of `role`. It contains a colon, so it cannot collide with a policy name."""
        has_own_critic = self.critic.per_role or self.algorithm_requirements.needs_critic_per_role
        return f"value:{role}" if has_own_critic else "value:"

    @property
    def is_supervised(self) -> bool:
        """Whether this is the config of `marl sft`, which keeps the settings of RL but does not use them."""
        return self.data.conversations is not None

    @property
    def algorithm_requirements(self) -> AlgorithmRequirements:
        """The requirements that the algorithm of `credit.method` declares. A supervised run has none."""
        if self.is_supervised:
            return AlgorithmRequirements()
        return load_algorithm_class(self.credit.method).requirements

    @property
    def local_policies(self) -> dict[str, PolicyConfig]:
        """The policies that some role uses and that are not on an endpoint, by name."""
        return {self.roles[role].policy: self.get_policy(role) for role in self.role_pools}

    @property
    def trained_roles(self) -> tuple[str, ...]:
        return tuple(role for role in self.roles if self.get_policy(role).is_trainable)

    @property
    def role_teachers(self) -> dict[str, str]:
        """The teacher model of each role that is trained by distillation."""
        teacher = None if self.is_supervised else self.distill.teacher
        return dict.fromkeys(self.trained_roles, teacher) if isinstance(teacher, str) else dict(teacher or {})

    @property
    def role_pools(self) -> dict[str, str]:
        """The name of the engine pool of each role that is not on an endpoint."""
        pools = {}
        adapter_pools: dict[str | None, str] = {}  # by base model: adapters, adapters2, ...
        for name, role in self.roles.items():
            policy = self.get_policy(name)
            default_pool = name
            if policy.is_adapter:
                suffix = len(adapter_pools) + 1 if adapter_pools else ""
                default_pool = adapter_pools.setdefault(policy.model, f"adapters{suffix}")
            if not policy.endpoint:
                pools[name] = role.pool or default_pool
        return pools
