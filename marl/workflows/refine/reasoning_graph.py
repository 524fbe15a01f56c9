"""Represents a trajectory as a directed acyclic graph of reasoning steps, and replaces segments of such a graph."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from marl.rewards.final_answer import ANSWER_MARKER_PATTERN
from marl.rewards.math_answers import extract_math_answer
from marl.text.reasoning import strip_reasoning

ANSWER_STEP_ID = 0
"""The id of a graph's last step, whose claim is the answer and which depends on all other steps."""
MAX_STEPS = 64


@dataclass(frozen=True)
class Step:
    """One reasoning step. Episode notes store it under these field names."""

    id: int
    claim: str
    evidence: str = ""
    needs: tuple[int, ...] = ()
    """The ids of the steps that it directly depends on."""
    confidence: str = ""


Graph = tuple[Step, ...]
"""Steps in topological order, ending with the answer step."""


@dataclass(frozen=True)
class AlignedCandidate:
    """A candidate's graph, aligned with the reference graph."""

    attempt_index: int
    graph: Graph
    reference_ids: Mapping[int, int]
    """Maps the id of a candidate step to the id of the reference step that addresses the same point."""


def build_graph(steps: Iterable[Step], answer: str) -> Graph:
    """Return `steps` followed by the answer step. Only dependencies on earlier steps are kept, so there is no cycle."""
    steps_by_id: dict[int, Step] = {}
    for step in steps:
        dependencies = tuple(step_id for step_id in dict.fromkeys(step.needs) if step_id in steps_by_id)
        steps_by_id[step.id] = replace(step, needs=dependencies)
    return (*steps_by_id.values(), Step(ANSWER_STEP_ID, answer, needs=tuple(steps_by_id)))


def get_ancestors(graph: Graph, step_id: int) -> list[Step]:
    """Return the steps that step `step_id` depends on, directly or transitively, in graph order."""
    required_ids = {step_id}
    for step in reversed(graph):
        if step.id in required_ids:
            required_ids.update(step.needs)
    return [step for step in graph if step.id in required_ids and step.id != step_id]


def merge_graphs(
    reference: Graph, replacements: Mapping[int, tuple[AlignedCandidate, Step]]
) -> tuple[Graph, dict[int, int]]:
    """Replace steps of `reference` by candidate steps, and insert their ancestors that `reference` lacks.

    `replacements` is keyed by the id of the reference step. Return the merged graph, and a map from the id of each
    replaced or inserted step to the index of the attempt that it came from.
    """
    new_ids = itertools.count(1 + max(step.id for step in reference))
    id_maps = {candidate.attempt_index: dict(candidate.reference_ids) for candidate, _ in replacements.values()}
    steps: list[Step] = []
    source_attempts: dict[int, int] = {}
    for reference_step in reference:
        if reference_step.id not in replacements:
            steps.append(reference_step)
            continue
        candidate, replacement = replacements[reference_step.id]
        id_map = id_maps[candidate.attempt_index]
        inserted = [step for step in get_ancestors(candidate.graph, replacement.id) if step.id not in id_map]
        inserted = inserted[: max(0, MAX_STEPS - len(reference) - len(source_attempts))]
        id_map |= {step.id: next(new_ids) for step in inserted}
        for step in (*inserted, replacement):
            dependencies = tuple(id_map[step_id] for step_id in step.needs if step_id in id_map)
            steps.append(replace(step, id=id_map[step.id], needs=dependencies))
            source_attempts[id_map[step.id]] = candidate.attempt_index
    return build_graph(steps[:-1], steps[-1].claim), source_attempts


def find_stale_steps(graph: Graph, source_attempts: Mapping[int, int]) -> list[int]:
    """Return the ids of the steps that depend on a step that was merged in from a different attempt."""
    return [
        step.id
        for step in graph
        if any(
            source_attempts[ancestor.id] != source_attempts.get(step.id)
            for ancestor in get_ancestors(graph, step.id)
            if ancestor.id in source_attempts
        )
    ]


def format_steps(steps: Sequence[Step], include_evidence: bool = True) -> str:
    """Return one line for each step. With `include_evidence`, a line also has the step's evidence and confidence."""
    lines = []
    for step in steps:
        if step.id == ANSWER_STEP_ID:
            lines.append(f"Answer: {step.claim}")
            continue
        line = f"Step {step.id}: {step.claim}"
        if include_evidence:
            line += f" (evidence: {step.evidence or 'none'}; confidence: {step.confidence})"
        lines.append(line)
    return "\n".join(lines)


def extract_answer(text: str) -> str:
    """Return the boxed or marked result in `text` if it has one, and otherwise `text` without its reasoning."""
    has_answer_marker = "\\boxed" in text or ANSWER_MARKER_PATTERN.search(text)
    return (extract_math_answer(text).value if has_answer_marker else strip_reasoning(text)).strip()


def normalize_answer(text: str) -> str:
    """Return a canonical form of `text` for comparing answers and claims.

    Case, quotes, a leading article and a final period are removed. Unlike exact match, it keeps signs and decimal
    points.
    """
    words = extract_answer(text).casefold().strip("\"'*").rstrip(".。").split()
    if len(words) > 1 and words[0] in ("a", "an", "the"):
        words = words[1:]
    return " ".join(words)
