"""Converts refined episodes to rows of TRL's conversational dataset formats."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from marl.records import Note
from marl.workflows.refine.reasoning_graph import Step, format_steps

Row = dict[str, list[dict[str, str]]]


def build_training_rows(question: str, reward: float, notes: Sequence[Note]) -> tuple[list[Row], list[Row]]:
    """Return the SFT rows and the DPO rows of one episode with the final `reward`.

    The SFT completion is the final reference graph. Each DPO row prefers it to one attempt with a lower reward.
    """
    notes_by_kind = {note["kind"]: note for note in notes}
    result = notes_by_kind["refined"]
    rewards_by_answer = dict(notes_by_kind["rewards"]["attempts"])
    if len(result["reference"] or ()) < 2:  # The graph has no reasoning step, only the answer.
        return [], []
    prompt = [{"role": "user", "content": question}]
    chosen = _build_completion(result["reference"], result["answer"])
    dpo_rows = []
    for graph in result["rivals"]:
        answer = graph[-1]["claim"]
        if rewards_by_answer[answer] < reward:
            dpo_rows.append({"prompt": prompt, "chosen": chosen, "rejected": _build_completion(graph, answer)})
    return [{"prompt": prompt, "completion": chosen}], dpo_rows


def _build_completion(graph: Sequence[Mapping[str, Any]], answer: str) -> list[dict[str, str]]:
    """Return one assistant message with the claims of the serialized `graph`, numbered from 1, and then `answer`."""
    *reasoning_steps, answer_step = (Step(step["id"], step["claim"]) for step in graph)
    steps = [replace(step, id=step_id) for step_id, step in enumerate(reasoning_steps, 1)]
    steps.append(replace(answer_step, claim=answer))
    return [{"role": "assistant", "content": format_steps(steps, include_evidence=False)}]
