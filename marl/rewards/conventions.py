"""The calling conventions of reward functions: marl's, verl's and TRL's. Parameter names select the convention."""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from marl.errors import UserError
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.plugins.signatures import get_signature
from marl.records import Episode, Task

VERL_PARAMETERS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_PARAMETERS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
TRL_PARAMETERS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
"""A TRL reward's other parameters are columns of the dataset."""


class Convention(enum.Enum):
    """The parameters that a reward function takes."""

    ANSWER = "(answer, task)"
    EPISODE = "(answer, task, episode)"
    GROUP = "(episodes, task)"
    VERL = "verl's (data_source, solution_str, ground_truth, extra_info)"
    VERL_BATCH = "verl's (data_sources, solution_strs, ground_truths, extra_infos)"
    TRL = "TRL's (prompts, completions, **columns)"


@dataclass(frozen=True)
class RewardContext:
    """What a call of a reward function needs besides its episodes."""

    tokenizers: Mapping[str, ChatTokenizer]
    """By role."""
    step: int
    role: str | None = None
    """The role whose individual reward is computed, or None for the team's reward."""
    logged_metrics: dict[str, Any] = field(default_factory=dict)
    """Receives what a TRL reward passes to `log_metric`."""


class RewardSignature:
    """Detects the convention of a reward function, and builds the arguments of its calls.

    Raises:
        TypeError: The function follows no convention.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if isinstance(function, type):
            raise TypeError(f"{function.__name__} is a class.")
        self._function = function
        self._signature = get_signature(function)
        parameters = self._signature.parameters.values()
        self._accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._parameters = {
            parameter.name: parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }
        self._required_names = [name for name, item in self._parameters.items() if item.default is item.empty]
        self.convention = self._detect_convention()
        self.scores_group = self.convention in (Convention.GROUP, Convention.VERL_BATCH, Convention.TRL)
        """Whether a call takes a group's episodes and returns a value for each."""

    def bind_arguments(self, episodes: Sequence[Episode], context: RewardContext) -> Callable[[], Any]:
        """Return the function with its arguments for `episodes`, which has one item unless `scores_group`."""
        episode = episodes[0]
        match self.convention:
            case Convention.ANSWER:
                return functools.partial(self._function, episode.answer, episode.task)
            case Convention.EPISODE:
                return functools.partial(self._function, episode.answer, episode.task, episode=episode)
            case Convention.GROUP:
                return functools.partial(self._function, list(episodes), episode.task)
            case Convention.VERL:
                keywords = dict(zip(self._verl_names, _build_verl_arguments(episode, context), strict=True))
            case Convention.VERL_BATCH:
                columns = zip(*(_build_verl_arguments(episode, context) for episode in episodes), strict=True)
                keywords = dict(zip(VERL_BATCH_PARAMETERS, map(list, columns), strict=True))
            case Convention.TRL:
                keywords = self._build_trl_arguments(episodes, context)
        return functools.partial(self._function, **self._select_accepted(keywords))

    def validate_columns(self, task: Task, reward_name: str) -> None:
        """Raise UserError if the function is a TRL reward that requires a column that `task` lacks."""
        if self.convention is not Convention.TRL:
            return
        for name in self._required_names:
            if name not in TRL_PARAMETERS and name not in task.metadata:
                raise UserError(
                    f"The reward {reward_name} takes the column `{name}`, but the columns of task {task.id} are: "
                    f"{', '.join(task.metadata) or 'none'}. Add the column, or rename the parameter."
                )

    @functools.cached_property
    def _verl_names(self) -> tuple[str, ...]:
        """The function's names for `VERL_PARAMETERS`. Some of verl's own call the reply `predict_str`, for example."""
        first_name = next(iter(self._parameters))
        if "solution_str" in self._parameters or first_name in VERL_PARAMETERS:
            return VERL_PARAMETERS
        return tuple(first_name if name == "solution_str" else name for name in VERL_PARAMETERS)

    def _detect_convention(self) -> Convention:
        """Return the convention that the parameters match. `Signature.bind` raises TypeError if they match none."""
        names = list(self._parameters)
        bind = self._signature.bind
        if {"completions", "completion_ids"} & set(names) or names[:1] == ["prompts"]:
            return Convention.TRL
        if "solution_strs" in names:
            bind(**self._select_accepted(dict.fromkeys(VERL_BATCH_PARAMETERS)))
            return Convention.VERL_BATCH
        if set(VERL_PARAMETERS) & set(names) and names[1:2] != ["task"]:
            bind(**self._select_accepted(dict.fromkeys(self._verl_names)))
            return Convention.VERL
        if "episode" in names[2:]:
            bind("answer", "task", episode=None)
            return Convention.EPISODE
        bind("answer", "task")
        return Convention.GROUP if names[:1] == ["episodes"] else Convention.ANSWER

    def _select_accepted(self, keywords: dict[str, Any]) -> dict[str, Any]:
        if self._accepts_any_keyword:
            return keywords
        return {name: value for name, value in keywords.items() if name in self._parameters}

    def _build_trl_arguments(self, episodes: Sequence[Episode], context: RewardContext) -> dict[str, Any]:
        """Return the keyword arguments that TRL's `GRPOTrainer` would pass for one prompt's completions."""
        task = episodes[0].task
        replies = [find_reply(episode, context) for episode in episodes]
        prompt: Any = task.messages[-1]["content"] if task.has_text_prompt and task.messages else task.question
        completions: list[Any] = [text for text, _ in replies]
        completions_parameter = self._parameters.get("completions")
        annotation = completions_parameter.annotation if completions_parameter else inspect.Parameter.empty
        if (task.messages and not task.has_text_prompt) or "dict" in str(annotation).lower():
            prompt = task.messages or [{"role": "user", "content": task.question}]
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        columns = {name: [value] * len(episodes) for name, value in task.metadata.items() if name != "completion"}
        return columns | {
            "prompts": [prompt] * len(episodes),
            "completions": completions,
            "completion_ids": [tokens for _, tokens in replies],
            "trainer_state": SimpleNamespace(global_step=max(context.step - 1, 0)),
            "log_metric": context.logged_metrics.__setitem__,
            "log_extra": lambda column, values: None,
        }


def find_reply(episode: Episode, context: RewardContext) -> tuple[str, list[int]]:
    """Return the text and token ids of the last reply whose content is `episode.answer`, or else that contains it.

    If none does, return the answer itself and the ids of the last reply. A role's reward gets only that role's reply.
    verl's and TRL's rewards parse a whole reply, with the reasoning and the tags that a workflow may have removed.
    """
    answer = episode.answer.strip()
    tokenizers = context.tokenizers
    candidates = [turn for turn in reversed(episode.turns) if context.role in (None, turn.role)]
    turns = [turn for turn in candidates if answer in turn.prefill + turn.text or answer == turn.content.strip()]
    if not turns:
        return episode.answer, candidates[0].tokens.tolist() if candidates else []
    turn = next((turn for turn in turns if answer and answer in (turn.content.strip(), turn.text.strip())), turns[0])
    tokens = turn.tokens.tolist()
    # `Turn.text` excludes a stop string, such as </answer>.
    can_decode = turn.stop == "string" and tokens and turn.role in tokenizers
    return turn.prefill + (tokenizers[turn.role].decode(tokens) if can_decode else turn.text), tokens


def _build_verl_arguments(episode: Episode, context: RewardContext) -> tuple[Any, ...]:
    """Return the values of `VERL_PARAMETERS`. A row that is not in verl's layout supplies its source and answers."""
    task = episode.task
    reward_model = task.metadata.get("reward_model")
    columns = reward_model if isinstance(reward_model, dict) else task.metadata
    answers = task.answers[0] if len(task.answers) == 1 else list(task.answers)
    # verl counts the prompt, the replies and the messages between them as turns.
    rollout_info = {"num_turns": 2 * len(episode.turns), "rollout_reward_scores": {}}
    return (
        task.metadata.get("data_source", task.source),
        find_reply(episode, context)[0],
        columns.get("ground_truth", answers),
        rollout_info | dict(task.metadata.get("extra_info") or {}),
    )
