"""Stage 2 of the refinement operator: align candidates with the reference, and find the steps that disagree."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from marl.records import Turn
from marl.system.concurrency import gather_or_cancel
from marl.workflows.refine.claims import Claim
from marl.workflows.refine.reasoning_graph import ANSWER_STEP_ID, AlignedCandidate, Graph, Step, format_steps
from marl.workflows.refine.structured_output import (
    JsonRequester,
    make_array_schema,
    make_enum_schema,
    make_object_schema,
)

RELATIONS = ("agree", "factual", "logical")
COMPARE_PROMPT = (
    "For each step of the candidate, in order, give the number of the reference's step on the same point, or 0 if "
    'none. Say if they agree, or if their conflict is factual or logical: {"steps": [{"reference", "relation"}]}'
)


@dataclass(frozen=True)
class Conflict:
    """The competing claims for one step of the reference."""

    kind: str
    """`factual` or `logical`."""
    incumbent: Claim
    """The reference's claim."""
    challengers: Sequence[Claim]
    """The distinct claims of the candidates that contradict it."""


async def find_step_conflicts(
    requester: JsonRequester, reference: Claim, candidates: Sequence[Claim], after: Sequence[Turn]
) -> tuple[list[Conflict], dict[int, AlignedCandidate]]:
    """Return the conflicts between the reasoning steps behind the answers `reference` and `candidates`.

    A step has the votes of every answer whose graph contains it. Also return each candidate's alignment, by the index
    of its first attempt.
    """
    match_lists = await gather_or_cancel(
        _match_steps(requester, reference.graph, candidate.graph, after) for candidate in candidates
    )
    incumbents = {step.id: replace(reference, step=step) for step in reference.graph[:-1]}
    alignments = {}
    agreeing_votes = Counter[int]()
    factual_step_ids = set()
    challengers: dict[int, dict[str, Claim]] = defaultdict(dict)
    for candidate, matches in zip(candidates, match_lists, strict=True):
        attempt_index = candidate.attempts[0].index
        reference_ids = {ANSWER_STEP_ID: ANSWER_STEP_ID} | {step.id: step_id for step, step_id, _ in matches}
        alignments[attempt_index] = AlignedCandidate(attempt_index, candidate.graph, reference_ids)
        for step, step_id, relation in matches:
            claim = replace(candidate, step=step)
            if relation == "agree" or claim.key == incumbents[step_id].key:
                agreeing_votes[step_id] += claim.vote_count
                continue
            if earlier := challengers[step_id].get(claim.key):
                claim = replace(earlier, vote_count=earlier.vote_count + claim.vote_count)
            challengers[step_id][claim.key] = claim
            if relation == "factual":
                factual_step_ids.add(step_id)
    conflicts = [
        Conflict(
            "factual" if step_id in factual_step_ids else "logical",
            replace(incumbents[step_id], vote_count=reference.vote_count + agreeing_votes[step_id]),
            list(challengers[step_id].values()),
        )
        for step_id in sorted(challengers)
    ]
    return conflicts, alignments


async def _match_steps(
    requester: JsonRequester, reference: Graph, candidate: Graph, after: Sequence[Turn]
) -> list[tuple[Step, int, str]]:
    """Return each step of `candidate` that has a counterpart in `reference`, with its id and one of `RELATIONS`."""
    steps = candidate[:-1]
    match_schema = make_object_schema(
        reference=make_enum_schema(sorted(step.id for step in reference)), relation=make_enum_schema(RELATIONS)
    )
    schema = make_object_schema(steps=make_array_schema(match_schema, len(steps), len(steps)))
    sections = [
        f"Reference:\n{format_steps(reference, include_evidence=False)}",
        f"Candidate:\n{format_steps(candidate, include_evidence=False)}",
    ]
    reply = await requester.request_json(sections, COMPARE_PROMPT, schema, after)
    return [
        (step, match["reference"], match["relation"])
        for step, match in zip(steps, reply["steps"] if reply else (), strict=False)
        if match["reference"] and step.claim.strip()
    ]
