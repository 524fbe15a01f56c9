"""Turns the gold answer into a training signal for the operator's verdicts, after an episode has ended.

Of two answers, the one with the higher reward is the right side of their comparison.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from marl.records import Note
from marl.workflows.refine.attempts import AttemptRunner, group_attempts_by_answer
from marl.workflows.refine.claims import Claim
from marl.workflows.refine.judge import CRITERION_PROMPTS, REPLY_PREFILL, Judge
from marl.workflows.refine.reasoning_graph import build_graph
from marl.workflows.refine.structured_output import OPERATOR_ROLE, JsonRequester

COMPARISONS_NOTE_KIND = "operator_comparisons"
MAX_COMPARED_ANSWERS = 8
"""Rows are built from the pairs of this many answers of an episode, those with the most votes."""


def compute_operator_reward(choice_notes: Sequence[Note], rewards_by_answer: Mapping[str, float]) -> float:
    """Return the mean of +1 for each right choice and -1 for any other, over the pairs whose rewards differ, or 0."""
    scores = []
    for note in choice_notes:
        first_reward, second_reward = (rewards_by_answer[answer] for answer in note["answers"])
        if first_reward != second_reward:
            scores.append(1 if note["selected"] == int(second_reward > first_reward) else -1)
    return sum(scores) / len(scores) if scores else 0.0


def note_comparison_prompts(runner: AttemptRunner) -> None:
    """Note the judge's prompts for each pair of the attempts' answers, in both orders. No model is called."""
    judge = Judge(runner, JsonRequester(runner))
    claims = []
    for attempts in itertools.islice(group_attempts_by_answer(runner.completed).values(), MAX_COMPARED_ANSWERS):
        graph = runner.graphs.get(attempts[0].index) or build_graph((), attempts[0].answer)
        claims.append(Claim(graph, graph[-1], tuple(attempts), len(attempts)))
    prompts = [
        {"answers": [claim.step.claim for claim in prompt.claims], "message": prompt.message, "choices": prompt.choices}
        for (first, second), criterion in zip(itertools.combinations(claims, 2), itertools.cycle(CRITERION_PROMPTS))
        for prompt in judge.build_prompts(first, second, criterion)
    ]
    runner.team.note(COMPARISONS_NOTE_KIND, question=runner.task.question, system=judge.system_prompt, prompts=prompts)


def build_verdict_rows(comparisons_note: Note, rewards_by_answer: Mapping[str, float]) -> list[dict[str, Any]]:
    """Return a row for `marl sft` from each prompt that compares a best answer with a worse one."""
    best_reward = max(rewards_by_answer.values())
    system = comparisons_note["system"]
    rows = []
    for prompt in comparisons_note["prompts"]:
        rewards = [rewards_by_answer[answer] for answer in prompt["answers"]]
        if rewards.count(best_reward) != 1:
            continue
        reply = REPLY_PREFILL + prompt["choices"][rewards.index(best_reward)]
        messages = [
            *([{"role": "system", "content": system}] if system else []),
            {"role": "user", "content": prompt["message"]},
            {"role": "assistant", "content": reply, "prefill": REPLY_PREFILL, "end_token": False},
        ]
        rows.append({"role": OPERATOR_ROLE, "group": comparisons_note["question"], "messages": messages})
    return rows
