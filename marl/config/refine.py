"""Settings for test-time refinement."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from marl.config.base import BaseConfig
from marl.config.metadata import Affects

MAX_ATTEMPTS = 1024
"""The maximum number of times that one episode runs the wrapped workflow, regardless of the budget."""
BUDGET_FIELDS = ("calls", "tokens", "seconds")

RefineMethod = Literal["none", "marine", "self-consistency", "best-of-n", "self-refine"]
AttemptTemperature = Annotated[float, Field(ge=0.01, le=10)]


class RefineConfig(BaseConfig):
    method: Annotated[RefineMethod, Affects.BOTH] = "none"
    """The test-time refinement method: `marine`, or the baselines `self-consistency`, `best-of-n` and `self-refine`.
    `none` runs the workflow once."""
    calls: Annotated[int | None, Affects.BOTH] = Field(default=64, ge=1)
    """The budget of model calls for one answer, including the calls of the refinement operator."""
    tokens: Annotated[int | None, Affects.BOTH] = Field(default=None, ge=1)
    """The token budget for one answer, counting all prompt tokens, cached or not, and all completion tokens."""
    seconds: Annotated[float | None, Affects.BOTH] = Field(default=None, gt=0)
    """The time budget in seconds for one answer, including the time that its calls spend in queues."""
    rounds: Annotated[int | None, Affects.BOTH] = Field(default=None, ge=1, le=MAX_ATTEMPTS)
    """The maximum number of refinement rounds, counting exploration as the first. By default only the budget limits
    the rounds."""
    schedule: Annotated[Literal["fixed", "logarithmic"], Affects.BOTH] = "fixed"
    """The number of attempts per round: `refine.batch` (`fixed`), or enough to improve the reference trajectory with
    high probability (`logarithmic`)."""
    batch: Annotated[int, Affects.BOTH] = Field(default=2, ge=1, le=MAX_ATTEMPTS)
    """The number of attempts per round under the fixed schedule. Without `refine.rounds`, the first round has at least
    half of the call or token budget."""
    p: Annotated[float, Affects.BOTH] = Field(default=0.3, ge=0.001, lt=1)
    """For the logarithmic schedule, the assumed probability that one candidate improves the reference trajectory."""
    delta: Annotated[float, Affects.BOTH] = Field(default=0.1, ge=1e-12, lt=1)
    """For the logarithmic schedule, the tolerated probability that any round fails to improve the reference
    trajectory."""
    patience: Annotated[int, Affects.BOTH] = Field(default=2, ge=1)
    """Early stopping: MARINE stops after this many consecutive rounds that leave the reference trajectory unchanged,
    unless the vote on the answer is close."""
    margin: Annotated[float, Affects.BOTH] = Field(default=1.0, ge=0)
    """MARINE's judge overrules the attempts' votes only if its log-odds exceed the log of the vote ratio by this
    margin. From 16 on, the judge is not asked."""
    temperatures: Annotated[list[AttemptTemperature], Affects.BOTH] = Field(default=[0.7, 1.0], min_length=1)
    """The sampling temperatures that the attempts after the first cycle through. The first attempt runs the workflow
    unchanged."""
    hints: Annotated[list[str], Affects.BOTH] = [
        "",
        "Take another route than the obvious one.",
        "Check each fact before you rely on it.",
    ]
    """The prompt hints that the attempts after the first cycle through."""
    blind: Annotated[list[str], Affects.BOTH] = ["system1"]
    """The roles whose prompts include neither the reference trajectory nor a hint."""
    role: Annotated[str | None, Affects.BOTH] = None
    """The role whose model and `max_context` the refinement operator uses. By default, the role that gave the first
    answer. If it is `operator`, `marl train` trains that role's verdicts."""
    max_tokens: Annotated[int, Affects.BOTH] = Field(default=1024, ge=16)
    """The maximum completion length of the refinement operator, in tokens."""
    steps: Annotated[int, Affects.BOTH] = Field(default=6, ge=0, le=32)
    """The maximum number of reasoning steps into which the refinement operator divides one attempt. With 0, it
    only judges answers, and writes no steps or tool calls, which suits a very small model."""
    evidence_tokens: Annotated[int, Affects.BOTH] = Field(default=1024, ge=0)
    """The maximum number of tokens that the refinement operator reads from an attempt's tool results, and from the
    results of its own tool calls."""
    against: Annotated[list[RefineMethod], Affects.RUN] = []
    """The methods that `marl eval` compares with `refine.method`, on the same questions and budget, in a table and a
    plot."""
    sweep: Annotated[list[Annotated[int, Field(ge=1)]], Affects.RUN] = []
    """Additional values of `refine.calls` at which `marl eval` runs each method."""

    @model_validator(mode="after")
    def _validate_budget(self) -> Self:
        if not (self.calls or self.tokens or self.seconds or self.rounds):
            raise ValueError("refinement needs a limit: set calls, tokens, seconds or rounds")
        return self

    def with_budget_limits(self, limits: "RefineConfig") -> Self:
        """Return a copy whose `calls`, `tokens` and `seconds` do not exceed those of `limits`. None is unlimited."""
        budgets = {}
        for name in BUDGET_FIELDS:
            values = (getattr(self, name), getattr(limits, name))
            budgets[name] = min((value for value in values if value), default=None)
        return self.model_copy(update=budgets)
