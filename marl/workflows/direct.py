"""One agent that replies once, without tools: single-turn RL, as verl and TRL run it by default."""

from marl.agents.team import Team
from marl.plugins.workflows import WorkflowSpec, declare_workflow
from marl.records import Task


@declare_workflow(WorkflowSpec(roles=("assistant",)))
async def direct(task: Task, team: Team) -> str:
    """Send the task's messages, or else its question, unchanged, and return the reply without its reasoning."""
    turn = await team.agent("assistant").ask(task.messages or task.question)
    return turn.content
