"""Stage 4 of the refinement operator: bring a graph's later steps and its answer in line with replaced steps."""

from collections.abc import Sequence
from dataclasses import replace

from marl.records import Turn
from marl.workflows.refine.reasoning_graph import (
    ANSWER_STEP_ID,
    Graph,
    find_stale_steps,
    format_steps,
    normalize_answer,
)
from marl.workflows.refine.structured_output import (
    JsonRequester,
    make_array_schema,
    make_enum_schema,
    make_object_schema,
)

REWRITE_TEMPLATE = (
    'These steps have changed: {}. Rewrite, in order, each that depends on them: {}. Write {{"claims": []}}'
)
CONCLUSION_PROMPT = 'Which answer do these steps support? Write {"answer"}, where answer is its number.'


async def rewrite_stale_steps(
    requester: JsonRequester, graph: Graph, source_attempts: dict[int, int], after: Sequence[Turn]
) -> Graph | None:
    """Rewrite the steps that depend on replaced steps, and remove those that change from `source_attempts`.

    Return None if the rewrite fails, because `graph` may then contradict itself.
    """
    stale_ids = find_stale_steps(graph, source_attempts)
    instruction = REWRITE_TEMPLATE.format(_format_step_names(list(source_attempts)), _format_step_names(stale_ids))
    claim_schema = requester.make_string_schema(len(stale_ids))
    schema = make_object_schema(claims=make_array_schema(claim_schema, len(stale_ids), len(stale_ids)))
    reply = await requester.request_json([format_steps(graph)], instruction, schema, after)
    if not reply or not all(claim.strip() for claim in reply["claims"]):
        return None
    new_claims = dict(zip(stale_ids, reply["claims"], strict=False))
    steps = []
    for step in graph:
        if step.id in new_claims and normalize_answer(new_claims[step.id]) != normalize_answer(step.claim):
            step = replace(step, claim=new_claims[step.id].strip(), evidence="", confidence="low")
            source_attempts.pop(step.id, None)
        steps.append(step)
    return tuple(steps)


async def select_supported_answer(
    requester: JsonRequester, graph: Graph, answers: Sequence[str], after: Sequence[Turn]
) -> str | None:
    """Return the one of `answers` that the reasoning steps of `graph` support, or None if the reply is unusable."""
    options = [f"Answer {number}: {answer}" for number, answer in enumerate(answers, 1)]
    schema = make_object_schema(answer=make_enum_schema(range(1, len(answers) + 1)))
    reply = await requester.request_json([format_steps(graph[:-1]), *options], CONCLUSION_PROMPT, schema, after)
    return answers[reply["answer"] - 1] if reply else None


def _format_step_names(step_ids: Sequence[int]) -> str:
    return ", ".join("the answer" if step_id == ANSWER_STEP_ID else f"step {step_id}" for step_id in step_ids)
