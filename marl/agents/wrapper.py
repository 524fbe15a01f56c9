"""The interface of a wrapper around a workflow, such as test-time refinement."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from marl.agents.team import Team, Workflow
from marl.records import Task

AnswerScorer = Callable[[str], Awaitable[dict[str, float]]]
"""Returns the scores of an answer to the episode's task, by name."""


class WorkflowWrapper(Protocol):
    """Controls how a workflow is run in an episode. It must be picklable, because a rollout request can carry it."""

    async def run_workflow(self, workflow: Workflow, task: Task, team: Team) -> str:
        """Run `workflow` any number of times, and return the episode's answer."""

    async def compute_extra_scores(self, team: Team, score_answer: AnswerScorer) -> dict[str, float]:
        """Return scores to add to a scored episode. It is called after the answer is final."""
