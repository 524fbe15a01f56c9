"""The multi-turn tool-calling loop of System 2. `mars` and `single` differ only in how passages become observations."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from marl.agents.agent import Agent
from marl.agents.team import Team
from marl.errors import BadCall, ContextFull
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.messages import Message
from marl.records import Passage, Task, Turn
from marl.workflows.prompts import append_user_text, build_task_prompt
from marl.workflows.tool_call_formats import PlannedCall, ToolCallFormat, select_tool_call_format

MAX_CALLS_PER_TURN = 8
"""Further calls in the same turn receive an error as their result."""
FINAL_ANSWER_PROMPT = "You cannot call more tools. Give your best answer now."
FINAL_ANSWER_TOKENS = 64
FINAL_PROMPT_TOKENS = 40
"""The context reserved for `FINAL_ANSWER_PROMPT` and the chat template's tokens around it."""
MIN_EXCERPT_TOKENS = 8
"""An observation that would be truncated to fewer tokens is dropped."""


@dataclass(frozen=True)
class Observation:
    """A text that System 2 receives as all or part of a tool call's result."""

    text: str
    source_turn: Turn | None = None
    """The turn that generated `text`, if a model did."""


ObservationsByCall = list[list[Observation]]
"""The observations of each tool call in one turn, most relevant first."""
PassageReader = Callable[[Sequence[Passage], str, Turn], Awaitable[list[Observation]]]
"""Returns the observations for a tool call, given its passages, its purpose and the turn that made it."""


async def run_tool_loop(
    task: Task, team: Team, read_passages: PassageReader, max_turns: int, prefill: Sequence[str]
) -> str:
    """Let System 2 call tools until it answers, and return the answer. `prefill[i]` starts its reply in turn `i`.

    If it reaches `max_turns` or its context limit, or a reply is truncated, the episode counts as `capped` and
    System 2 is asked for a final answer.
    """
    call_format = select_tool_call_format(team.chat("system2"), team.tools, prefilled=bool(prefill))
    agent = team.agent("system2", call_format.system_prompt, call_format.template_tools)
    reserved_tokens = FINAL_PROMPT_TOKENS + min(FINAL_ANSWER_TOKENS, agent.config.max_tokens)

    async def execute_call(call_index: int, planned: PlannedCall) -> list[Observation]:
        call = planned.call
        try:
            if call.is_malformed:
                raise BadCall("The tool call is malformed. Write its name and its arguments in the required format.")
            if call_index >= MAX_CALLS_PER_TURN:
                raise BadCall(f"A turn can make {MAX_CALLS_PER_TURN} calls at most.")
            result = await team.call(call.name, **call.arguments)
        except BadCall as error:
            team.count("bad_calls")
            return [Observation(f"Error: {error}")]
        if isinstance(result, str):
            return [Observation(result)]
        observations = await read_passages(result, planned.purpose or task.question, agent.turns[-1])
        return observations or [Observation("Nothing was found.")]

    # Both hold what System 2 has not read yet.
    pending_messages = build_task_prompt(task)
    pending_observations: ObservationsByCall = []
    for turn_index in range(max_turns):
        turn_count = len(agent.turns)
        turn_prefill = prefill[turn_index] if turn_index < len(prefill) else ""
        source_turns = _get_source_turns(pending_observations)
        try:
            action = await call_format.sample_action(
                agent, pending_messages, source_turns, turn_prefill, reserved_tokens
            )
        except ContextFull:
            if len(agent.turns) > turn_count:  # The action takes two turns, and the first has read the messages.
                pending_messages = []
                pending_observations = []
            break
        if action.answer is not None:
            return action.answer
        if not action.calls:
            pending_messages = []
            pending_observations = []
            break
        pending_observations = await gather_results(list(itertools.starmap(execute_call, enumerate(action.calls))))
        pending_messages = _format_observations(call_format, pending_observations)

    team.count("capped")
    if pending_observations:
        fitted = _fit_observations(pending_observations, agent, call_format, team.chat("system2"))
        dropped_count = sum(map(len, pending_observations)) - sum(map(len, fitted))
        if dropped_count:
            team.count("dropped_results", dropped_count)
        pending_observations = fitted
        pending_messages = _format_observations(call_format, fitted)
    opening_tag, closing_tag = call_format.answer_tags
    turn = await agent.ask(
        append_user_text(pending_messages, FINAL_ANSWER_PROMPT),
        prefill=opening_tag,
        stop=(closing_tag,),
        after=_get_source_turns(pending_observations),
    )
    return turn.content.strip()


async def gather_results[T](awaitables: Sequence[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a single awaitable gets no task, which takes three iterations of the event loop."""
    return [await awaitables[0]] if len(awaitables) == 1 else await asyncio.gather(*awaitables)


def _get_source_turns(observations: ObservationsByCall) -> list[Turn]:
    return [
        observation.source_turn
        for call_observations in observations
        for observation in call_observations
        if observation.source_turn
    ]


def _format_observations(call_format: ToolCallFormat, observations: ObservationsByCall) -> list[Message]:
    """Return the messages that give System 2 one result per tool call."""
    if not observations:
        return []
    results = ["\n".join(observation.text for observation in call_observations) for call_observations in observations]
    return call_format.format_results(results)


def _fit_observations(
    observations: ObservationsByCall, agent: Agent, call_format: ToolCallFormat, tokenizer: ChatTokenizer
) -> ObservationsByCall:
    """Return the part of `observations` that leaves `agent` enough context for its final answer, or [] if none does."""

    def count_free_tokens(selected: ObservationsByCall) -> int:
        messages = append_user_text(_format_observations(call_format, selected), FINAL_ANSWER_PROMPT)
        return agent.room(messages, call_format.answer_tags[0]) - min(FINAL_ANSWER_TOKENS, agent.config.max_tokens)

    if count_free_tokens(observations) >= 0:
        return observations
    token_limit = count_free_tokens([[] for _ in observations])
    while token_limit > 0:
        selected = _select_observations(observations, tokenizer, token_limit)
        # Token counts are not additive across concatenation, so the rendered prompt is measured again.
        free_tokens = count_free_tokens(selected)
        if free_tokens >= 0:
            return selected if any(selected) else []
        token_limit += free_tokens
    return []


def _select_observations(
    observations: ObservationsByCall, tokenizer: ChatTokenizer, token_limit: int
) -> ObservationsByCall:
    """Select observations of at most `token_limit` tokens in total, by rank within each call, alternating calls.

    Observations that fit are not truncated. The highest-ranked of the others is truncated to the remaining tokens.
    """
    candidates = {
        (rank, call_index): observation
        for call_index, call_observations in enumerate(observations)
        for rank, observation in enumerate(call_observations)
    }
    selected: dict[tuple[int, int], Observation] = {}
    for key in sorted(candidates):
        token_count = tokenizer.size(f"{candidates[key].text}\n")
        if token_count <= token_limit:
            selected[key] = candidates.pop(key)
            token_limit -= token_count
    if candidates and token_limit >= MIN_EXCERPT_TOKENS:
        key = min(candidates)
        selected[key] = replace(candidates[key], text=tokenizer.truncate(candidates[key].text, token_limit))
    selected_by_call: ObservationsByCall = [[] for _ in observations]
    for (_, call_index), observation in sorted(selected.items()):
        selected_by_call[call_index].append(observation)
    return selected_by_call


def format_passage(passage: Passage) -> str:
    """Return `passage` as a model reads it: its title, the URL of a web page, and its text."""
    heading = f"{passage.title} ({passage.id})".strip() if is_web_page(passage) else passage.title
    return f"{heading}: {passage.text}" if heading else passage.text


def is_web_page(passage: Passage) -> bool:
    """Return whether the passage's id is a URL, which a model needs in order to fetch the page."""
    return passage.id.startswith(("http://", "https://"))
