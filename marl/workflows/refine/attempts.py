"""Runs the wrapped workflow repeatedly under one budget. Every refinement method gets its attempts from here."""

import functools
import math
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

from marl.agents.budget import Budget, OutOfBudget
from marl.agents.team import Team, Workflow
from marl.config.refine import MAX_ATTEMPTS, RefineConfig
from marl.errors import BadCall, ContextFull
from marl.records import Task, ToolCall, Turn
from marl.system.concurrency import gather_or_cancel
from marl.workflows.refine.reasoning_graph import Graph, normalize_answer


@dataclass(frozen=True, eq=False)
class Attempt:
    """One run of the wrapped workflow that produced an answer."""

    index: int
    """Counts all started attempts from 0."""
    answer: str
    turns: Sequence[Turn]
    calls: Sequence[ToolCall]

    @functools.cached_property
    def normalized_answer(self) -> str:
        return normalize_answer(self.answer)


class AttemptRunner:
    """Runs attempts at one task, and holds the best answer so far, which is returned if the method is interrupted."""

    def __init__(self, workflow: Workflow, task: Task, team: Team, config: RefineConfig, trains_operator: bool) -> None:
        self.task = task
        self.config = config
        self.trains_operator = trains_operator
        """Whether the operator's choices between answers are sampled, to be rewarded after the episode."""
        self.budget = Budget(config.calls, config.tokens)
        self.team = team.sub(budget=self.budget)
        self.team.forbid_checks()
        self.completed: list[Attempt] = []
        """The attempts that produced an answer, in order of completion."""
        self.graphs: dict[int, Graph] = {}
        """MARINE's reasoning graphs, by attempt index."""
        self.reference: Graph | None = None
        self.selected_answer: str | None = None
        self._workflow = workflow
        # With a parent of their own, attempts have the same seeds under every method, so comparisons have less noise.
        self._parent_team = self.team.sub()
        self._attempt_teams: list[Team] = []

    @property
    def answer(self) -> str:
        """The answer that the method has selected or, until it selects one, the majority answer."""
        if self.selected_answer is not None:
            return self.selected_answer
        return get_majority_attempt(self.completed).answer if self.completed else ""

    @property
    def started_count(self) -> int:
        return len(self._attempt_teams)

    def get_added_rewards(self) -> dict[str | None, float]:
        """Return what `team.add_reward` gave the first attempt that has the final answer, or {} if none has it."""
        answer = normalize_answer(self.answer)
        indices = [attempt.index for attempt in self.completed if attempt.normalized_answer == answer]
        return self._attempt_teams[min(indices)].rewards if indices else {}

    def estimate_remaining_attempts(
        self, extra_calls_per_attempt: int = 0, reserved_calls: int = 0, reserve_reply_tokens: bool = False
    ) -> int:
        """Return how many more attempts fit in the budget, extrapolating from the attempts so far.

        The estimate reserves `extra_calls_per_attempt` model calls for each new attempt and `reserved_calls` in total.
        With `reserve_reply_tokens`, it also reserves the tokens for a judge to read the replies of all attempts.
        """
        turns = [turn for team in self._attempt_teams for turn in team.turns]
        if not turns:
            return 0
        calls_per_attempt = len(turns) / self.started_count + extra_calls_per_attempt
        tokens_per_call = sum(sum(turn.usage) for turn in turns) / len(turns)
        reply_tokens = sum(turn.usage.reply for turn in turns) if reserve_reply_tokens else 0
        available_tokens = self.budget.tokens - reserved_calls * tokens_per_call - reply_tokens
        tokens_per_attempt = calls_per_attempt * tokens_per_call + reply_tokens / self.started_count
        limit = min(
            (self.budget.calls - reserved_calls) / calls_per_attempt,
            available_tokens / tokens_per_attempt,
            MAX_ATTEMPTS - self.started_count,
        )
        return max(0, math.floor(limit))

    async def run_attempts(self, count: int, context: str = "", after: Sequence[Turn] = ()) -> list[Attempt]:
        """Run `count` attempts concurrently, and return those that produced an answer.

        `context` is prepended to the agents' prompts, and `after` lists the turns that it was derived from.
        """
        pending = [self._start_attempt(context, after) for _ in range(count)]
        return [attempt for attempt in await gather_or_cancel(pending) if attempt]

    def _start_attempt(self, context: str, after: Sequence[Turn]) -> Awaitable[Attempt | None]:
        """Create the next attempt's subteam. Attempts after the first cycle through the temperatures and hints."""
        index = self.started_count
        config = self.config
        temperature = None
        if index:
            temperature = config.temperatures[(index - 1) % len(config.temperatures)]
            hint = config.hints[(index - 1) % len(config.hints)] if config.hints else ""
            if hint:  # The hint goes last, so that the attempts of a round share the rest in the prefix cache.
                context += f"{hint}\n\n"
        role_contexts = {role: context for role in self.team.roles if role not in config.blind}
        team = self._parent_team.sub(temperature=temperature, context=role_contexts, after=after)
        team.rewards = {}  # Only the rewards of the attempt that gives the answer count.
        self._attempt_teams.append(team)
        return self._run_attempt(index, team)

    async def _run_attempt(self, index: int, team: Team) -> Attempt | None:
        """Run the workflow once and record the attempt. Return None if it produced no answer."""
        try:
            answer = await self._workflow(self.task, team)
        except (OutOfBudget, ContextFull, BadCall):
            answer = ""
        if not answer.strip():
            team.count("lost_attempts")
            return None
        attempt = Attempt(index, answer, team.turns, team.calls)
        self.completed.append(attempt)
        team.count("attempts")
        team.note("attempt", number=index, turns=[turn.index for turn in team.turns], answer=answer)
        return attempt


def group_attempts_by_answer(attempts: Sequence[Attempt]) -> dict[str, list[Attempt]]:
    """Return `attempts` by normalized answer, in descending order of votes. Ties and groups are ordered by index."""
    groups = defaultdict(list)
    for attempt in sorted(attempts, key=lambda attempt: attempt.index):
        groups[attempt.normalized_answer].append(attempt)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def get_majority_attempt(attempts: Sequence[Attempt]) -> Attempt:
    """Return the earliest attempt among those whose answer has the most votes."""
    return next(iter(group_attempts_by_answer(attempts).values()))[0]
