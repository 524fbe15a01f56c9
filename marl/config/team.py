"""Settings for roles and their policies."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from marl.config.base import BaseConfig
from marl.config.metadata import Affects, OptimizerSetting, PathKind, Synonym, Trl, Verl

DEFAULT_POLICY = "default"


def validate_temperature(temperature: float) -> float:
    """Return `temperature`, or raise ValueError if it is neither 0 nor in [0.01, 10]."""
    if temperature and not 0.01 <= temperature <= 10:
        raise ValueError(f"temperature must be 0, or from 0.01 to 10, not {temperature:g}")
    return temperature


Temperature = Annotated[float, AfterValidator(validate_temperature)]


class ChatConfig(BaseConfig):
    plain: Annotated[bool, Affects.BOTH] = False
    """Whether to format messages as lines of plain text instead of with the chat template. A model without a chat
    template always uses plain text."""
    options: Annotated[
        dict[str, Any], Affects.BOTH, Trl("chat_template_kwargs"), Verl("data.apply_chat_template_kwargs")
    ] = {}
    """Keyword arguments of the chat template, such as `enable_thinking`."""


class RoleConfig(BaseConfig):
    policy: Annotated[str, Affects.BOTH] = DEFAULT_POLICY
    """The name of the role's policy under `policies`. A policy with the role's own name is selected automatically.
    Several roles may share one policy."""
    system: Annotated[str | None, Affects.BOTH, Synonym("system_prompt")] = None
    """A system prompt that replaces the one that the workflow gives this role."""
    max_tokens: Annotated[
        int,
        Affects.BOTH,
        Trl("max_completion_length", "covers all turns and tool results of a multi-turn episode"),
        Verl("data.max_response_length", "covers all turns and tool results of a multi-turn episode"),
        Synonym("max_new_tokens"),
    ] = Field(default=512, ge=1)
    """The maximum completion length of one turn of the role, in tokens."""
    max_context: Annotated[
        int,
        Affects.BOTH,
        Trl("vllm_max_model_length"),
        Verl("actor_rollout_ref.rollout.max_model_len"),
        Verl("data.max_prompt_length", "limits only the first prompt"),
        Synonym("context_length"),
    ] = Field(default=4096, ge=2)
    """The context length of the role: the maximum number of tokens in one conversation, prompts and completions
    together."""
    temperature: Annotated[
        Temperature, Affects.BOTH, Trl("temperature"), Verl("actor_rollout_ref.rollout.temperature")
    ] = 1.0
    """The role's sampling temperature in training. At 0 the role decodes greedily, and its turns are not trained."""
    reward: Annotated[str | None, Affects.BOTH] = None
    """A per-role reward, which scores the role's last reply and is added to the team reward for that role only. It
    takes a name or an import path, as `reward` does."""
    overlong_buffer: Annotated[
        int | None, Affects.RUN, Verl("reward.reward_kwargs.overlong_buffer_cfg.len"), Synonym("soft_punish_cache")
    ] = Field(default=None, ge=1)
    """DAPO's overlong penalty: over this many tokens before `max_tokens`, the penalty for the role's longest reply in
    an episode grows linearly from 0 to `credit.overlong_penalty`. It changes advantages, and not the logged reward."""
    pool: Annotated[str | None, Affects.NEITHER] = None
    """The pool of inference engines that serves the role. By default the role has its own pool, and all adapters of
    one base model share a pool."""

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if self.max_tokens >= self.max_context:
            raise ValueError(f"max_tokens ({self.max_tokens}) must be less than max_context ({self.max_context})")
        if (self.overlong_buffer or 0) > self.max_tokens:
            raise ValueError(f"overlong_buffer ({self.overlong_buffer}) cannot exceed max_tokens ({self.max_tokens})")
        return self


class PolicyConfig(BaseConfig):
    model: Annotated[str | None, Affects.BOTH, PathKind.MODEL] = None
    """The policy's model, or its model name at the endpoint. By default the top-level `model`."""
    lora: Annotated[
        int | None, Affects.BOTH, Trl("lora_r"), Synonym("peft_config"), Verl("actor_rollout_ref.model.lora_rank")
    ] = Field(default=None, ge=1, le=512)
    """The LoRA rank. If it is set, the policy trains an adapter on `lora_targets`, and the base model is frozen."""
    lora_alpha: Annotated[float | None, Affects.BOTH, Trl("lora_alpha"), Verl("actor_rollout_ref.model.lora_alpha")] = (
        Field(default=None, gt=0)
    )
    """The LoRA alpha: the adapter's output is scaled by alpha / rank. By default twice the rank."""
    lora_targets: Annotated[
        list[str] | None, Affects.BOTH, Trl("lora_target_modules"), Verl("actor_rollout_ref.model.target_modules")
    ] = Field(default=None, min_length=1)
    """The decoder's modules that the adapter trains, by the end of their names, such as `[q_proj, v_proj]`.
    `all-linear` stands for every linear layer, and `experts` for the routed experts of a mixture-of-experts model. By
    default `[all-linear]`, and also `experts` if `adapter` has them."""
    adapter: Annotated[str | None, Affects.BOTH, PathKind.MODEL, Verl("actor_rollout_ref.model.lora_adapter_path")] = (
        None
    )
    """The directory of a PEFT adapter to start from, instead of a new adapter of rank `lora`."""
    lr: Annotated[float | None, Affects.BOTH, OptimizerSetting(), Synonym("learning_rate")] = Field(default=None, ge=0)
    """The policy's peak learning rate. By default `train.lr`."""
    frozen: Annotated[bool, Affects.BOTH] = False
    """Whether the policy is excluded from training."""
    endpoint: Annotated[str | None, Affects.BOTH, Synonym("base_url")] = None
    """The base URL of an OpenAI-compatible server that runs the policy, such as `http://localhost:8000/v1`. Such a
    policy is frozen. A run may resume with another URL for the same model."""
    key_env: Annotated[str | None, Affects.NEITHER] = None
    """The name of the environment variable that holds the endpoint's API key."""

    @model_validator(mode="after")
    def _validate_adapter(self) -> Self:
        if self.adapter and (self.lora or self.lora_alpha):
            raise ValueError("an `adapter` defines its own rank and alpha, so remove `lora` and `lora_alpha`")
        if self.lora_alpha and not self.lora:
            raise ValueError("`lora_alpha` needs a rank in `lora`, or the full model would be trained")
        if self.lora_targets and not self.is_adapter:
            raise ValueError("`lora_targets` needs a rank in `lora`, or the full model would be trained")
        if self.endpoint and (self.lora or self.adapter):
            raise ValueError("a policy on an endpoint cannot have an adapter, so remove `lora` and `adapter`")
        return self

    @property
    def is_adapter(self) -> bool:
        return bool(self.lora or self.adapter)

    @property
    def is_trainable(self) -> bool:
        return not (self.frozen or self.endpoint)
