"""MARINE's main loop: sample attempts, select a reference trajectory, improve it in rounds, and answer from it."""

import itertools
from dataclasses import asdict

from marl.config.refine import MAX_ATTEMPTS
from marl.workflows.refine.attempts import Attempt, AttemptRunner
from marl.workflows.refine.operator import RefinementOperator
from marl.workflows.refine.reasoning_graph import format_steps
from marl.workflows.refine.schedules import compute_batch_size

REFERENCE_CONTEXT_TEMPLATE = (
    "Earlier work on this question, which may have mistakes. Check it, and do better where you can.\n{}\n\n"
)
OPERATOR_CALLS_PER_ATTEMPT = 2
"""An attempt with a new answer is compared with the reference in both orders."""
RESERVED_CALLS = 4
"""The further comparisons that the judge needs to overrule the votes once."""
EXPLORATION_FRACTION = 0.5
"""Without `refine.rounds`, the part of the budget for the first round, whose attempts are independent votes."""


async def run_marine(runner: AttemptRunner) -> str:
    """Refine the answer in `runner`, and return the stop reason: `settled`, `rounds` or `budget`."""
    config = runner.config
    team = runner.team
    batch = await _run_exploration(runner)
    if not batch:
        return "budget"
    if len(batch) == 1 and not runner.estimate_remaining_attempts():
        return "budget"  # There will be no second attempt to compare with, so extracting a graph would be wasted.

    operator = RefinementOperator(runner)
    unchanged_round_count = 0
    round_start_index = 0
    for round_number in itertools.count(1):
        record = await operator.improve_reference()
        runner.reference = operator.reference
        runner.selected_answer = operator.reference[-1].claim

        turn_indices = [turn.index for turn in team.turns[round_start_index:]]
        round_start_index = len(team.turns)
        team.note(
            "round",
            number=round_number,
            turns=turn_indices,
            attempts=[attempt.index for attempt in batch],
            **asdict(record),
            reference=[asdict(step) for step in operator.reference],
            answer=runner.selected_answer,
        )
        team.count("rounds")
        team.count("changes", len(record.changes))

        if record.changes:
            unchanged_round_count = 0
        elif round_number > 1:  # The first round's attempts have not seen the reference, so it does not count.
            unchanged_round_count += 1
        is_settled = unchanged_round_count >= config.patience and not operator.is_vote_close()
        batch_size = _compute_next_batch_size(runner, round_number + 1, operator.has_merged_steps)
        if is_settled or round_number == config.rounds or not batch_size:
            break
        context = REFERENCE_CONTEXT_TEMPLATE.format(format_steps(operator.reference))
        batch = await runner.run_attempts(batch_size, context, operator.get_source_turns())

    runner.selected_answer = await operator.select_final_answer()
    if is_settled:
        return "settled"
    return "rounds" if round_number == config.rounds else "budget"


async def _run_exploration(runner: AttemptRunner) -> list[Attempt]:
    """Run the independent attempts of the first round.

    Under a call or token budget, the first attempt runs alone to measure the cost. Concurrent attempts could otherwise
    exhaust the budget before any of them finishes.
    """
    config = runner.config
    count = compute_batch_size(config, 1)
    if not (config.calls or config.tokens):
        return await runner.run_attempts(min(count, MAX_ATTEMPTS))
    attempts = await runner.run_attempts(1)
    affordable_count = 1 + runner.estimate_remaining_attempts()
    if not config.rounds:
        count = max(count, int(EXPLORATION_FRACTION * affordable_count))
    return attempts + await runner.run_attempts(min(count, affordable_count) - 1)


def _compute_next_batch_size(runner: AttemptRunner, round_number: int, needs_conclusion: bool) -> int:
    """Return the number of attempts in round `round_number`: the schedule's, or as many as the budget allows."""
    affordable_count = runner.estimate_remaining_attempts(OPERATOR_CALLS_PER_ATTEMPT, RESERVED_CALLS)
    if not (affordable_count or needs_conclusion):  # The remaining calls cannot overrule a vote, but can add votes.
        affordable_count = runner.estimate_remaining_attempts()
    return min(compute_batch_size(runner.config, round_number), affordable_count)
