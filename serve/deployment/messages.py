"""The request and the result that pass between the API and a workflow replica. The result has no token ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import OVERLONG_PROMPT_COUNT, Episode, Passage
from marl.rollout.runner import RolloutRequest
from marl.text.stop_strings import truncate_at_stop_string
from serve.serialization import serialize_episode, serialize_passage


@dataclass(frozen=True)
class WorkflowRequest:
    """A request for one episode.

    `stop_strings` and `max_tokens` only truncate the final answer, so that the roles sample as they did in training.
    """

    rollout: RolloutRequest
    include_trace: bool = False
    """Whether to fill the result's `trace` and `sources`."""
    stop_strings: tuple[str, ...] = ()
    max_tokens: int | None = None
    include_prompts: bool = False
    """Whether the trace and the streamed turns have their `message`."""


@dataclass(frozen=True)
class WorkflowResult:
    """The parts of an episode that a response needs. The token counts are summed over every turn of every role."""

    answer: str
    is_truncated: bool
    """Whether the request's `max_tokens` or one of the team's own limits cut the answer off."""
    is_question_too_long: bool
    is_capped_before_first_turn: bool
    """Whether a limit, such as the refinement budget, was too small for any turn."""
    error: str | None
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    sources: list[dict[str, Any]]
    trace: dict[str, Any]


def build_workflow_result(
    episode: Episode, request: WorkflowRequest, tokenizers: Mapping[str, ChatTokenizer]
) -> WorkflowResult:
    """Summarize `episode`, and truncate its answer as `request` specifies. `tokenizers` is keyed by role."""
    stopped_answer = truncate_at_stop_string(episode.answer, request.stop_strings)
    answer = stopped_answer
    if request.max_tokens and episode.turns:
        answer = tokenizers[episode.turns[-1].role].truncate(stopped_answer, request.max_tokens)
    sources = _collect_sources(episode) if request.include_trace else []
    return WorkflowResult(
        answer=answer,
        is_truncated=answer != stopped_answer or (stopped_answer == episode.answer and _is_answer_capped(episode)),
        is_question_too_long=bool(episode.error and episode.counts.get(OVERLONG_PROMPT_COUNT)),
        is_capped_before_first_turn=not episode.turns and bool(episode.counts.get("capped")),
        error=episode.error,
        prompt_tokens=sum(turn.usage.prompt for turn in episode.turns),
        cached_tokens=sum(turn.cached for turn in episode.turns),
        reply_tokens=sum(turn.usage.reply for turn in episode.turns),
        sources=[serialize_passage(passage) for passage in sources],
        trace=serialize_episode(episode, request.include_prompts) if request.include_trace else {},
    )


def _collect_sources(episode: Episode) -> list[Passage]:
    """Return the distinct passages that the episode's tool calls returned, in order of first appearance."""
    sources: dict[tuple[str, str], Passage] = {}
    for call in episode.calls:
        if isinstance(call.result, tuple):
            for passage in call.result:
                sources.setdefault((passage.id, passage.text), passage)
    return list(sources.values())


def _is_answer_capped(episode: Episode) -> bool:
    """Return whether the answer ends where a turn reached its token limit, or is empty because a limit was reached."""
    answer = episode.answer.strip()
    if not answer:
        return bool(episode.counts.get("capped")) or any(turn.stop == "length" for turn in episode.turns[-1:])
    for turn in reversed(episode.turns):
        text = turn.text.strip()
        if text and (text.endswith(answer) or answer.endswith(text)):
            return turn.stop == "length"
    return False
