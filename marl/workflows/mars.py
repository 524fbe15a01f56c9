"""MARS (arXiv 2510.04935): System 2 reasons and calls tools, and System 1 summarizes the passages that they return."""

import asyncio
import functools
from collections.abc import Sequence

from pydantic import PositiveInt

from marl.agents.team import Team
from marl.plugins.workflows import WorkflowOptions, WorkflowSpec, declare_workflow
from marl.records import Passage, Task, Turn
from marl.workflows.bin_packing import pack_passages
from marl.workflows.tool_loop import Observation, gather_results, is_web_page, run_tool_loop

READER_PROMPT = (
    "Read the documents, and write a short note of what they say that serves the purpose. "
    "Keep names, numbers and dates exact. If nothing serves it, say so."
)
WEB_READER_PROMPT = f"{READER_PROMPT} Give the web address of each document that you use."
DEFAULT_MAX_BINS = 8
MAX_INLINE_CHARACTERS = 20_000
"""Longer text is tokenized in a thread, so that it does not block the worker's other episodes."""


def _estimate_calls_per_turn(options: WorkflowOptions) -> dict[str, float]:
    """Return the mean number of System 1 calls per tool call, which needs from 1 to `max_bins` of them."""
    return {"system1": (1 + float(options.get("max_bins", DEFAULT_MAX_BINS))) / 2}


@declare_workflow(
    WorkflowSpec(
        roles=("system1", "system2"),
        credit_baseline="samples",
        credit_balance="weighted",
        requires_tools=True,
        estimate_calls_per_turn=_estimate_calls_per_turn,
    )
)
async def mars(
    task: Task,
    team: Team,
    *,
    max_turns: PositiveInt = 10,
    max_bins: PositiveInt = DEFAULT_MAX_BINS,
    prefill: tuple[str, ...] = (),
) -> str:
    """Run System 2's tool loop, in which it observes System 1's notes on the passages and never the passages.

    Args:
        max_turns: The number of System 2 turns after which a final answer is requested.
        max_bins: The maximum number of System 1 calls per tool call. The least relevant text is dropped to fit.
        prefill: The labels that start System 2's first turns, such as `Search:` and `Answer:`, for a model that is
            too small to choose an action. If set, every reply of both systems is one line.
    """
    tokenizer = team.chat("system1")
    note_prefill = "Note:" if prefill or tokenizer.is_plain_text else ""
    stop: tuple[str, ...] = ()
    if prefill:
        stop = ("\n",)
    elif tokenizer.is_plain_text:
        stop = ("\n\n",)

    async def read_passages(passages: Sequence[Passage], purpose: str, calling_turn: Turn) -> list[Observation]:
        """Pack `passages` into bins that fit System 1's context, and return System 1's note on each bin."""
        system = WEB_READER_PROMPT if any(map(is_web_page, passages)) else READER_PROMPT
        sizing_agent = team.agent("system1", system)  # It only measures the empty prompt, and takes no turn.
        available_tokens = sizing_agent.room(_format_request("", ""), note_prefill) - sizing_agent.config.max_tokens
        purpose = tokenizer.truncate(purpose, available_tokens // 2)
        bin_capacity = available_tokens - tokenizer.size(purpose)
        pack_bins = functools.partial(pack_passages, passages, tokenizer, bin_capacity, max_bins)
        if sum(len(passage.text) for passage in passages) > MAX_INLINE_CHARACTERS:
            bins, dropped_tokens = await asyncio.to_thread(pack_bins)
        else:
            bins, dropped_tokens = pack_bins()
        team.count("bins", len(bins))
        team.count("cut_tokens", dropped_tokens)
        note_requests = [
            team.agent("system1", system, train_if_read=True).ask(
                tokenizer.escape(_format_request(documents, purpose)),
                prefill=note_prefill,
                stop=stop,
                after=[calling_turn],
            )
            for documents in bins
        ]
        note_turns = await gather_results(note_requests)
        return [Observation(turn.content.strip(), turn) for turn in note_turns]

    return await run_tool_loop(task, team, read_passages, max_turns, prefill)


def _format_request(documents: str, purpose: str) -> str:
    """Return System 1's message. `purpose` is last, so that calls on the same `documents` share a cached prefix."""
    return f"Documents:\n{documents}Purpose: {purpose}"
