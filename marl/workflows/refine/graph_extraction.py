"""Stage 1 of the refinement operator: divide an attempt into a graph of reasoning steps."""

from marl.workflows.refine.attempts import Attempt
from marl.workflows.refine.reasoning_graph import Graph, Step, build_graph
from marl.workflows.refine.structured_output import (
    JsonRequester,
    make_array_schema,
    make_enum_schema,
    make_object_schema,
)

CONFIDENCE_LEVELS = ("low", "medium", "high")
EXTRACT_GRAPH_PROMPT = (
    "Divide the work into steps, numbered from 1. For each give its claim, the evidence for it, the earlier steps "
    'that it needs, and a confidence of low, medium or high: {"steps": [{"claim", "evidence", "needs": [], '
    '"confidence"}]}'
)


async def extract_graph(requester: JsonRequester, attempt: Attempt) -> Graph:
    """Return the reasoning graph of `attempt`. It has only the answer if `refine.steps` is 0 or the request fails."""
    max_steps = requester.config.steps
    if not max_steps:
        return build_graph((), attempt.answer)
    string_schema = requester.make_string_schema(3 * max_steps)
    step_schema = make_object_schema(
        claim=string_schema,
        evidence=string_schema,
        needs=make_array_schema(make_enum_schema(range(1, max_steps + 1)), 0, max_steps - 1),
        confidence=make_enum_schema(CONFIDENCE_LEVELS),
    )
    schema = make_object_schema(steps=make_array_schema(step_schema, 1, max_steps))
    transcript = requester.format_transcript(attempt)
    reply = await requester.request_json(transcript, EXTRACT_GRAPH_PROMPT, schema, attempt.turns)
    steps = (
        Step(step_id, fields["claim"], fields["evidence"], tuple(fields["needs"]), fields["confidence"])
        for step_id, fields in enumerate(reply["steps"][:max_steps] if reply else (), 1)
    )
    return build_graph(steps, attempt.answer)
