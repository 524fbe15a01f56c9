"""Wraps a workflow in test-time refinement."""

import asyncio
from dataclasses import asdict, dataclass
from typing import Any

from marl.agents.team import Team, Workflow
from marl.agents.wrapper import AnswerScorer
from marl.config.refine import RefineConfig
from marl.records import ORACLE_SCORE_PREFIX, ROLE_REWARD_PREFIX, Task
from marl.workflows.refine.attempts import AttemptRunner
from marl.workflows.refine.baselines import run_best_of_n, run_self_consistency, run_self_refine
from marl.workflows.refine.judge import OPERATOR_CHOICE_NOTE_KIND
from marl.workflows.refine.marine import run_marine
from marl.workflows.refine.operator_training import (
    COMPARISONS_NOTE_KIND,
    build_verdict_rows,
    compute_operator_reward,
    note_comparison_prompts,
)
from marl.workflows.refine.reasoning_graph import normalize_answer
from marl.workflows.refine.structured_output import OPERATOR_ROLE

REFINEMENT_METHODS = {
    "marine": run_marine,
    "self-consistency": run_self_consistency,
    "best-of-n": run_best_of_n,
    "self-refine": run_self_refine,
}
ORACLE_SCORE_NAMES = ("reward", "f1", "em")


@dataclass(frozen=True)
class RefinementWrapper:
    """The `WorkflowWrapper` that applies the `refine` settings."""

    config: RefineConfig
    score_oracle: bool = False
    """Whether to also report best-of-N by the gold answer, by scoring every attempt after the episode has ended."""
    note_conversations: bool = False
    """Whether, with `score_oracle`, to also note the best attempts and the right verdicts as rows for `marl sft`."""
    trained_roles: tuple[str, ...] = ()
    """The roles whose policies are being trained."""

    async def run_workflow(self, workflow: Workflow, task: Task, team: Team) -> str:
        """Return the answer of `config.method`, which runs `workflow` repeatedly within the refinement budget."""
        if self.config.method == "none":
            return await workflow(task, team)
        is_operator_trainable = self.config.role == OPERATOR_ROLE and OPERATOR_ROLE in self.trained_roles
        attempts = AttemptRunner(workflow, task, team, self.config, is_operator_trainable and team.can_check)
        try:
            async with asyncio.timeout(self.config.seconds) as timeout:
                stop_reason = await REFINEMENT_METHODS[self.config.method](attempts)
                await attempts.budget.close()
        except TimeoutError:
            if not timeout.expired():
                raise
            stop_reason = "seconds"
        if not attempts.completed:
            team.counts["capped"] = 1
        elif self.note_conversations:
            note_comparison_prompts(attempts)
        team.rewards.update(attempts.get_added_rewards())
        answer = attempts.answer
        reference = attempts.reference
        graphs_by_answer = {normalize_answer(graph[-1].claim): graph for graph in attempts.graphs.values()}
        graphs_by_answer.pop(normalize_answer(answer), None)
        team.note(
            "refined",
            method=self.config.method,
            stopped=stop_reason,
            answer=answer,
            reference=reference and [asdict(step) for step in reference],
            rivals=[[asdict(step) for step in graph] for graph in graphs_by_answer.values()],
        )
        team.count(f"stopped/{stop_reason}")
        return answer

    async def compute_extra_scores(self, team: Team, score_answer: AnswerScorer) -> dict[str, float]:
        """Return the operator's reward if it is being trained, and the oracle's scores with `score_oracle`."""
        return await _score_operator(team, score_answer) | await self._score_oracle(team, score_answer)

    async def _score_oracle(self, team: Team, score_answer: AnswerScorer) -> dict[str, float]:
        """With `score_oracle`, return the maximum of each score over the attempts, and note each attempt's reward."""
        if not self.score_oracle:
            return {}
        answers = list(dict.fromkeys(note["answer"] for note in team.notes if note["kind"] == "attempt")) or [""]
        attempt_scores = await asyncio.gather(*map(score_answer, answers))
        rewards = [(answer, scores["reward"]) for answer, scores in zip(answers, attempt_scores, strict=True)]
        team.note("rewards", attempts=rewards, **self._export_training_rows(team, dict(rewards)))
        return {
            ORACLE_SCORE_PREFIX + name: max(scores[name] for scores in attempt_scores) for name in ORACLE_SCORE_NAMES
        }

    def _export_training_rows(self, team: Team, rewards_by_answer: dict[str, float]) -> dict[str, Any]:
        """Return the note's `conversations` and `verdicts` fields, or none without `note_conversations`."""
        if not self.note_conversations:
            return {}
        best_reward = max(rewards_by_answer.values())
        turn_indices = {
            index
            for note in team.notes
            if note["kind"] == "attempt" and rewards_by_answer[note["answer"]] == best_reward
            for index in note["turns"]
        }
        verdict_rows = [
            row
            for note in team.notes
            if note["kind"] == COMPARISONS_NOTE_KIND
            for row in build_verdict_rows(note, rewards_by_answer)
        ]
        return {"conversations": team.export_conversations(turn_indices), "verdicts": verdict_rows}


async def _score_operator(team: Team, score_answer: AnswerScorer) -> dict[str, float]:
    """Return the operator's individual reward for its sampled choices, or no score if it made none."""
    notes = [note for note in team.notes if note["kind"] == OPERATOR_CHOICE_NOTE_KIND]
    if not notes:
        return {}
    answers = list(dict.fromkeys(answer for note in notes for answer in note["answers"]))
    scores = await asyncio.gather(*map(score_answer, answers))
    rewards_by_answer = {answer: answer_scores["reward"] for answer, answer_scores in zip(answers, scores, strict=True)}
    return {ROLE_REWARD_PREFIX + OPERATOR_ROLE: compute_operator_reward(notes, rewards_by_answer)}
