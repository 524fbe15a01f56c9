"""The single-agent baseline for MARS: one agent that reads the retrieved passages itself, as in Search-R1."""

from collections.abc import Sequence

from pydantic import PositiveInt

from marl.agents.team import Team
from marl.plugins.workflows import WorkflowSpec, declare_workflow
from marl.records import Passage, Task, Turn
from marl.workflows.tool_loop import Observation, format_passage, run_tool_loop


# Ignoring `system1` lets the override `workflow=single` apply to any MARS config.
@declare_workflow(WorkflowSpec(roles=("system2",), ignored_roles=("system1",), requires_tools=True))
async def single(task: Task, team: Team, *, max_turns: PositiveInt = 10, prefill: tuple[str, ...] = ()) -> str:
    """Run System 2's tool loop with passages as observations. `max_turns` and `prefill` are as in `mars`."""

    async def read_passages(passages: Sequence[Passage], purpose: str, calling_turn: Turn) -> list[Observation]:
        return [Observation(format_passage(passage)) for passage in passages]

    return await run_tool_loop(task, team, read_passages, max_turns, prefill)
