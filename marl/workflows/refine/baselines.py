"""Standard test-time scaling methods, run under the same budget as MARINE.

Each method leaves its answer in the `AttemptRunner` and returns its stop reason: `settled`, `rounds` or `budget`.
"""

import itertools
import math
import random

from marl.config.refine import MAX_ATTEMPTS
from marl.workflows.refine.attempts import AttemptRunner, group_attempts_by_answer
from marl.workflows.refine.schedules import compute_batch_size
from marl.workflows.refine.structured_output import JsonRequester, make_enum_schema, make_object_schema

JUDGE_PROMPT = 'Which candidate answers the question best? Write {"reason", "best"}, where best is its number.'
FEEDBACK_PROMPT = 'Check this work. Write {"feedback", "verdict"}, where the verdict is right or wrong.'
FEEDBACK_CONTEXT_TEMPLATE = "An earlier answer to this question: {}\nFeedback on it: {}\n\n"


async def run_self_consistency(runner: AttemptRunner) -> str:
    """Sample independent attempts. The answer is their majority vote."""
    return await _sample_independent_attempts(runner, reserved_calls=0)


async def run_best_of_n(runner: AttemptRunner) -> str:
    """Sample independent attempts, and let a judge select among one attempt per distinct answer, in random order."""
    stop_reason = await _sample_independent_attempts(runner, reserved_calls=1)
    candidates = [attempts[0] for attempts in group_attempts_by_answer(runner.completed).values()]
    if len(candidates) <= 1:
        return stop_reason

    requester = JsonRequester(runner)
    random.Random(requester.team.seed).shuffle(candidates)
    candidate_sections = [
        f"Candidate {label}: {attempt.answer}\n{requester.format_transcript(attempt)[-1]}"
        for label, attempt in enumerate(candidates, 1)
    ]
    tool_results = requester.format_tool_results(call.result for attempt in candidates for call in attempt.calls)
    schema = make_object_schema(
        reason=requester.make_string_schema(2), best=make_enum_schema(range(1, len(candidates) + 1))
    )
    turns = [turn for attempt in candidates for turn in attempt.turns]
    reply = await requester.request_json([*tool_results, *candidate_sections], JUDGE_PROMPT, schema, turns)
    if reply:
        runner.selected_answer = candidates[reply["best"] - 1].answer
    return stop_reason


async def run_self_refine(runner: AttemptRunner) -> str:
    """Run attempts sequentially, each with feedback on the previous one, until the feedback reports no error."""
    if not await runner.run_attempts(1):
        return "budget"
    requester = JsonRequester(runner)
    schema = make_object_schema(feedback=requester.make_string_schema(2), verdict=make_enum_schema(("right", "wrong")))
    for _ in range((runner.config.rounds or MAX_ATTEMPTS) - 1):
        if not runner.estimate_remaining_attempts(extra_calls_per_attempt=1):
            return "budget"
        previous = runner.completed[-1]
        transcript = requester.format_transcript(previous)
        reply = await requester.request_json(transcript, FEEDBACK_PROMPT, schema, previous.turns)
        if not reply or reply["verdict"] == "right":
            return "settled"
        context = FEEDBACK_CONTEXT_TEMPLATE.format(previous.answer, reply["feedback"])
        await runner.run_attempts(1, context, requester.team.turns[-1:])
        runner.selected_answer = runner.completed[-1].answer
    return "rounds"


async def _sample_independent_attempts(runner: AttemptRunner, reserved_calls: int) -> str:
    """Run as many attempts as the budget allows, but no more than MARINE would run in `refine.rounds` rounds.

    `reserved_calls` model calls are left for a judge. Return the stop reason.
    """
    config = runner.config
    max_count = math.inf
    if config.rounds:
        max_count = sum(compute_batch_size(config, round_number) for round_number in range(1, config.rounds + 1))
    has_only_time_limit = not (config.calls or config.tokens or config.rounds)
    await runner.run_attempts(1)
    for batch_number in itertools.count(1):
        batch_size = runner.estimate_remaining_attempts(
            reserved_calls=reserved_calls, reserve_reply_tokens=bool(reserved_calls)
        )
        if has_only_time_limit:  # The batch size doubles, so that some attempts are complete at the timeout.
            batch_size = min(batch_size, 2**batch_number)
        batch_size = int(min(batch_size, max_count - runner.started_count))
        if batch_size < 1:
            break
        await runner.run_attempts(batch_size)
    return "rounds" if runner.started_count >= max_count else "budget"
