"""The records that the components exchange, from a task to a training sample."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int32]
FloatArray = NDArray[np.float32]
RoutedExperts = tuple[NDArray[np.integer], ...]
"""The experts that a mixture-of-experts model chose for the first tokens of a sequence, as consecutive chunks of shape
[tokens, layers, experts per token]. An agent's turns share their earlier chunks. Empty if the engine reports none."""
StopReason = Literal["end", "string", "length"]
"""Why generation stopped: at an end token, at a stop string, or at the token limit."""
Note = dict[str, Any]
"""The data that a workflow passed to `team.note`, with its `kind`."""
Metrics = dict[str, Any]
"""Metric values by name."""
ColumnPath = tuple[str, ...]
"""The keys that lead to a value in a nested row, such as `("extra_info", "answer")`. List indices are omitted."""

ORACLE_SCORE_PREFIX = "ceiling/"
"""Prefix of the keys in `Episode.scores` that hold the best score among a refined episode's attempts."""
ROLE_REWARD_PREFIX = "reward/role:"
"""Prefix of the keys in `Episode.scores` that hold a role's individual reward. The role's name follows it."""
OVERLONG_PROMPT_COUNT = "overlong_prompts"
"""The key in `Episode.counts` of the prompts that exceeded the context length before any turn had been sampled."""


class Version(NamedTuple):
    """Identifies a set of weights. The step alone does not, because steps repeat after a rollback."""

    incarnation: int
    """The number of times that the run has been started."""
    step: int


class Usage(NamedTuple):
    """The token counts of a turn."""

    prompt: int
    reply: int


@dataclass(frozen=True, slots=True)
class Task:
    """One row of a dataset. A reward receives all of it, and a workflow receives `redact_answers()`."""

    id: str
    question: str = ""
    """The question as text. It is empty if the row only seeds an environment."""
    answers: tuple[str, ...] = ()
    """The gold answers or, for a programming task, the unit tests. A labeled task without any is unanswerable."""
    source: str = ""
    """The name of the task's dataset."""
    messages: list[dict[str, Any]] = field(default_factory=list, hash=False)
    """The whole prompt in OpenAI's chat format, if the row or the request has one. `Agent.ask` accepts it."""
    options: tuple[str, ...] = ()
    """The options of a multiple-choice question, in the order of their letters A, B, C. `question` lists them, and
    `answers` holds the letter of each correct one, followed by its text unless that text is also a letter."""
    metadata: dict[str, Any] = field(default_factory=dict, compare=False)
    """The row's columns as they are stored, except the one that holds the prompt."""
    gold_columns: frozenset[ColumnPath] = field(default=frozenset(), compare=False, repr=False)
    """The columns of `metadata` that hold the gold answer or its solution."""
    is_labeled: bool = field(default=True, repr=False)
    """False if the dataset has no gold answers, so that only a custom reward or an environment can score the task."""
    has_text_prompt: bool = field(default=False, compare=False, repr=False)
    """Whether the row stores `messages` as a string and not as a chat. A TRL reward then receives strings."""

    def redact_answers(self) -> Self:
        """Return a copy without `answers` and `gold_columns`, whose messages and metadata a workflow may modify."""
        return replace(
            self,
            answers=(),
            messages=_copy_without(self.messages, frozenset()),
            metadata=_copy_without(self.metadata, self.gold_columns),
            gold_columns=frozenset(),
        )


def _copy_without(value: Any, excluded_paths: frozenset[ColumnPath], path: ColumnPath = ()) -> Any:
    """Return a copy of the nested lists and dicts in `value`, which is at `path`, without `excluded_paths`."""
    if isinstance(value, list):
        return [_copy_without(item, excluded_paths, path) for item in value]
    if not isinstance(value, dict):
        return value
    paths = ((key, (*path, key)) for key in value)
    return {key: _copy_without(value[key], excluded_paths, item) for key, item in paths if item not in excluded_paths}


@dataclass(frozen=True, slots=True)
class Passage:
    """A chunk of a corpus. In a search result, `score` is its relevance to the query."""

    id: str
    title: str
    text: str
    score: float = 0.0


@dataclass(frozen=True)
class ToolSpec:
    """The description of a tool that a model receives."""

    name: str
    description: str
    parameters: str
    """A JSON Schema. It is kept as text so that a spec is hashable and can be a cache key."""

    def schema(self) -> dict[str, Any]:
        """Return the tool in OpenAI's function-calling format, which chat templates also accept."""
        function = {"name": self.name, "description": self.description, "parameters": json.loads(self.parameters)}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class ParsedToolCall:
    """A tool call as a model wrote it, before it is validated or executed."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)
    is_malformed: bool = False
    """True if the model attempted a call that cannot be parsed. It then has no arguments, and `name` may be empty."""
    id: str = ""
    """The call's id, in a format that has one."""


@dataclass(frozen=True, slots=True, eq=False)
class Turn:
    """One reply of one agent, as token ids.

    The text fields are for display and for workflows. They are never tokenized again for training.
    """

    index: int
    """The turn's index in `Episode.turns`."""
    role: str
    agent: int
    """The agent's index in the episode."""
    new_prompt_tokens: IntArray
    """The part of `prompt` after the parent's prompt and reply. Whole prompts would be quadratic in the turn count."""
    tokens: IntArray
    """The sampled token ids."""
    logprobs: FloatArray
    """The log-probability of each of `tokens` at `temperature`."""
    temperature: float
    versions: tuple[Version, Version]
    """The weight versions that sampled the first and the last token."""
    stop: StopReason
    after: tuple[int, ...]
    """The indices of the turns that this turn depends on."""
    cached: int
    """The number of prompt tokens that were served from the engine's prefix cache."""
    message: str
    prefill: str
    text: str
    """The decoded reply, including its reasoning and tool calls, without the prefill, end token or stop string."""
    trainable: bool = True
    """False for a greedy, constrained or frozen turn, and for a `train_if_read` turn that no turn depends on."""
    reported: Usage | None = None
    """The token counts that an endpoint reported. A turn on an endpoint has no token ids or log-probabilities."""
    reasoning: str = ""
    content: str = ""
    """`text` without its reasoning and tool calls. It is empty if the reply ended during its reasoning."""
    tool_calls: tuple[ParsedToolCall, ...] = ()
    """The calls outside the reasoning, if the agent has tools."""
    fork_of: int | None = None
    """If the client of an endpoint forked its conversation, the index of that endpoint's first agent."""
    routed_experts: RoutedExperts = field(default=(), repr=False)
    """For `prompt` and `tokens`, except the last token. It is not stored with the episode."""
    parent: "Turn | None" = field(default=None, repr=False)
    """The earlier turn of the episode whose conversation this turn continues."""
    prompt_length: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        history_length = self.parent.prompt_length + len(self.parent.tokens) if self.parent else 0
        object.__setattr__(self, "prompt_length", history_length + len(self.new_prompt_tokens))

    @property
    def prompt(self) -> IntArray:
        """The token ids of the whole prompt. Each access assembles them from the turn's ancestors."""
        chunks = [self.new_prompt_tokens]
        ancestor = self.parent
        while ancestor:
            chunks += (ancestor.tokens, ancestor.new_prompt_tokens)
            ancestor = ancestor.parent
        return np.concatenate(chunks[::-1])

    @property
    def usage(self) -> Usage:
        """The prompt and reply token counts, whether the turn ran on an engine or on an endpoint."""
        return self.reported or Usage(self.prompt_length, len(self.tokens))


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A completed tool call and its result."""

    tool: str
    arguments: dict[str, Any]
    result: str | tuple[Passage, ...]
    cached: bool
    """Whether the result came from the cache or from an identical concurrent call."""
    role: str = ""
    """The role of the last turn before the call."""
    turn_count: int | None = None
    """The number of turns that the episode had when the call was made. None in episodes that release 0.1.0 stored."""


@dataclass(frozen=True, slots=True, eq=False)
class Episode:
    """One run of a workflow on one task."""

    task: Task
    turns: tuple[Turn, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    answer: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    """`reward`, `em`, `f1`, and `reward/NAME` for each term of a weighted reward. Empty if the episode failed."""
    counts: dict[str, int] = field(default_factory=dict)
    """The workflow's counters, such as `capped`."""
    error: str | None = None
    """The message of the outage or abort that ended the episode, if any."""
    notes: tuple[Note, ...] = ()

    @property
    def reward(self) -> float:
        return self.scores["reward"]


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """The episodes that were sampled together for one task."""

    group_id: int
    """Unique in a run. A task id cannot identify a group, because task ids repeat in real datasets."""
    episodes: tuple[Episode, ...]

    @property
    def scored_episodes(self) -> list[Episode]:
        """The episodes that did not fail."""
        return [episode for episode in self.episodes if episode.error is None]


@dataclass(frozen=True, slots=True, eq=False)
class GroupSummary(Group):
    """A training run's group as the driver sees it. Its episodes have only scores, and the notes of an error."""

    attempt_id: bytes
    """Distinguishes this run of the group from one on a rollout worker that the driver considers lost."""
    has_reward_variance: bool


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One agent's conversation as a training sequence. Each array after `targets` has one value per target.

    The loss is the sum of `weights` times the per-target losses, so it does not depend on how samples are batched.
    """

    role: str
    tokens: IntArray
    targets: IntArray
    """The indices in `tokens` of the trained tokens, in ascending order."""
    logprobs: FloatArray
    """The log-probabilities that the inference engine reported."""
    temperatures: FloatArray
    advantages: FloatArray
    weights: FloatArray
    sequence_ratio_scale: float = 0.0
    """If not 0, the targets form one action, whose log-ratio is the sum of their log-ratios times this factor."""
    old_values: FloatArray | None = None
    """Only in a critic's sample: its values at the start of the training step."""
    returns: FloatArray | None = None
    """Only in a critic's sample: the regression targets of its values."""
    routed_experts: RoutedExperts = ()
    """The engine's routing of `tokens`, which the learner replays."""
