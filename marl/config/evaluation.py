"""Settings for rewards and evaluation."""

from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from marl.config.base import BaseConfig
from marl.config.metadata import Affects, Trl, Verl
from marl.config.team import Temperature

MAX_SAMPLES = 4096


def _validate_rewards(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Report one error for an invalid value, instead of one for each member of the union type."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("give one reward, or rewards and their weights, such as {f1: 0.5, em: 0.5}") from None


Rewards = Annotated[str | Annotated[dict[str, float], Field(min_length=1)], WrapValidator(_validate_rewards)]


class JudgeConfig(BaseConfig):
    role: Annotated[str | None, Affects.BOTH] = None
    """The role that acts as the LLM judge for the reward `judge`. Its policy must be frozen or on an endpoint."""


class EvalConfig(BaseConfig):
    every: Annotated[int, Affects.NEITHER, Trl("eval_steps"), Verl("trainer.test_freq")] = Field(default=50, ge=1)
    """The number of training steps between evaluations. A run also evaluates at step 0 and at its last step."""
    temperature: Annotated[Temperature, Affects.BOTH, Verl("actor_rollout_ref.rollout.val_kwargs.temperature")] = 0
    """The sampling temperature of every role in evaluation and in `marl ask`."""
    top_p: Annotated[float, Affects.BOTH, Verl("actor_rollout_ref.rollout.val_kwargs.top_p")] = Field(
        default=1, gt=0, le=1
    )
    """The top-p threshold of every role in evaluation, `marl ask` and serving. Training samples without it."""
    top_k: Annotated[int, Affects.BOTH, Verl("actor_rollout_ref.rollout.val_kwargs.top_k")] = Field(default=0, ge=0)
    """The top-k limit of every role in evaluation, `marl ask` and serving, or 0 for none. Training samples without
    it."""
    samples: Annotated[
        int, Affects.RUN, Trl("num_generations_eval"), Verl("actor_rollout_ref.rollout.val_kwargs.n")
    ] = Field(default=1, ge=1, le=MAX_SAMPLES)
    """The number of episodes per evaluation question. More than 1 also reports pass@k."""
    checks: Annotated[bool, Affects.BOTH] = False
    """Whether the workflow may check its answers against the gold answer during evaluation, as it can in training. A
    deployed team has no gold answer."""
    pass_mark: Annotated[float, Affects.RUN] = 1
    """The minimum reward at which an episode counts as a pass, for pass@k and `marl data curate`."""

    @model_validator(mode="after")
    def _validate_temperature(self) -> Self:
        if self.samples > 1 and not self.temperature:
            raise ValueError(f"at temperature 0 all {self.samples} samples are identical, so set eval.temperature too")
        return self
