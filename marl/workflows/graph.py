"""A team declared as a dependency graph: each role reads the question and the replies of the roles it depends on."""

import asyncio
import graphlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

from pydantic import AfterValidator, Field

from marl.agents.team import Team
from marl.inference.messages import Message
from marl.plugins.signatures import Role
from marl.plugins.workflows import WorkflowOptions, WorkflowSpec, declare_workflow
from marl.records import Task, Turn
from marl.system.concurrency import gather_or_cancel
from marl.workflows.prompts import append_user_text, build_task_prompt


def _validate_graph(graph: dict[str, list[str]]) -> dict[str, list[str]]:
    """Raise `ValueError` if a dependency is not a key of `graph`, or if `graph` has a cycle."""
    missing_roles = {role for dependencies in graph.values() for role in dependencies} - graph.keys()
    if missing_roles:
        raise ValueError(f"a role depends on {min(missing_roles)}, which is not in the graph; add it as a key")
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"the dependencies form a cycle: {' -> '.join(error.args[1])}; remove one of them") from None
    return graph


RoleGraph = Annotated[dict[Role, list[Role]], Field(min_length=1), AfterValidator(_validate_graph)]


def _get_active_roles(options: WorkflowOptions) -> list[str]:
    return list(options["graph"])


@declare_workflow(WorkflowSpec(ordered_options=("graph",), get_active_roles=_get_active_roles))
async def graph(
    task: Task,
    team: Team,
    *,
    graph: RoleGraph,
    horizon: Annotated[int, Field(ge=1, le=100)] = 1,
    prefill: dict[Role, str] | None = None,
    stop: tuple[str, ...] = (),
) -> str:
    """Run the roles in dependency order, and return the reply of the role that `graph` lists last.

    Args:
        graph: By role, the roles whose replies it reads.
        horizon: The maximum number of attempts. If `team.check` is allowed, as in training, a team whose reward is
            below 1 receives that feedback and tries again.
        prefill: By role, the start of each reply.
        stop: The stop strings of every reply.
    """
    feedback_lines: list[str] = []
    rejected_turns: list[Turn] = []
    for attempt in range(1, horizon + 1):
        prompt = build_task_prompt(task, *feedback_lines)
        answer_turn = await _run_attempt(team, graph, prompt, rejected_turns, prefill or {}, stop)
        if attempt == horizon or not team.can_check:
            break
        reward = await team.check(answer_turn.content)
        if reward >= 1:
            break
        feedback = "That is wrong." if reward <= 0 else f"That is only {reward:.0%} right."
        feedback_lines += [format_turns([answer_turn]), f"{feedback} Try again."]
        rejected_turns.append(answer_turn)
    return answer_turn.content


def format_turns(turns: Iterable[Turn]) -> str:
    """Return one line per turn: its prefill, or else its role as a label, followed by its content."""
    return "\n".join(f"{turn.prefill or turn.role.capitalize() + ':'} {turn.content.strip()}" for turn in turns)


async def _run_attempt(
    team: Team,
    graph: Mapping[str, Sequence[str]],
    prompt: Sequence[Message],
    rejected_turns: Sequence[Turn],
    prefill: Mapping[str, str],
    stop: Sequence[str],
) -> Turn:
    """Run each role once, as soon as its dependencies have replied, and return the turn of the last listed role."""
    # Credit assignment orders agents by index, so create them in the declared order.
    agents = {role: team.agent(role) for role in graph}

    async def run_role(role: str) -> Turn:
        input_turns = [await turn_futures[dependency] for dependency in graph[role]]
        messages = append_user_text(prompt, format_turns(input_turns))
        after = [*rejected_turns, *input_turns]
        return await agents[role].ask(messages, prefill=prefill.get(role, ""), stop=stop, after=after)

    turn_futures = {role: asyncio.ensure_future(run_role(role)) for role in graph}
    turns = await gather_or_cancel(turn_futures.values())
    return turns[-1]
