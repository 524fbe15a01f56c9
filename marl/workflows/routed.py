"""A team with an orchestrator, which selects the next specialist or stops, and is trained like any other role."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from marl.agents.agent import Messages
from marl.agents.team import Team
from marl.plugins.signatures import Role
from marl.plugins.workflows import WorkflowOptions, WorkflowSpec, declare_workflow
from marl.records import Task, Turn
from marl.workflows.graph import format_turns
from marl.workflows.prompts import build_task_prompt

DEFAULT_ORCHESTRATOR_ROLE = "orchestrator"
STOP_ROUTE = "done"
ORCHESTRATOR_PROMPT = (
    "You lead a team. Reply with one word: the name of the specialist who should speak next ({names}), or "
    f"{STOP_ROUTE} once the last reply answers the question."
)


def _get_active_roles(options: WorkflowOptions) -> list[str]:
    return [*options["specialists"], options.get("orchestrator", DEFAULT_ORCHESTRATOR_ROLE)]


@declare_workflow(WorkflowSpec(get_active_roles=_get_active_roles))
async def routed(
    task: Task,
    team: Team,
    *,
    specialists: Annotated[list[Role], Field(min_length=1)],
    orchestrator: Annotated[Role, Field(validate_default=True)] = DEFAULT_ORCHESTRATOR_ROLE,
    max_calls: Annotated[int, Field(ge=1, le=100)] = 10,
    prefill: dict[Role, str] | None = None,
    stop: tuple[str, ...] = (),
) -> str:
    """Call the specialists that the orchestrator selects, and return the last specialist's reply.

    Args:
        specialists: The roles to select from. Each reads the question and all earlier specialists' replies.
        orchestrator: The role that selects.
        max_calls: The maximum number of orchestrator turns.
        prefill: By role, the start of each reply.
        stop: The stop strings of every reply.
    """
    prefill = prefill or {}
    router = team.agent(orchestrator, ORCHESTRATOR_PROMPT.format(names=", ".join(specialists)))
    router_message: Messages = build_task_prompt(task)
    replies: list[Turn] = []
    for _ in range(max_calls):
        route_turn = await router.ask(
            router_message, prefill=prefill.get(orchestrator, ""), stop=stop, after=replies[-1:]
        )
        route = parse_route(route_turn.content, specialists)
        if route == STOP_ROUTE:
            break
        if route is None:
            team.count("bad_routes")
            router_message = f"Reply with one of: {', '.join(specialists)}, {STOP_ROUTE}."
            continue
        message = build_task_prompt(task, format_turns(replies))
        specialist = team.agent(route)
        reply = await specialist.ask(message, prefill=prefill.get(route, ""), stop=stop, after=[route_turn, *replies])
        replies.append(reply)
        router_message = format_turns([reply])
    else:
        team.count("capped")
    return replies[-1].content if replies else ""


def parse_route(text: str, specialists: Sequence[str]) -> str | None:
    """Return the first word of `text` that is a specialist or `done`. Ignore letter case."""
    routes = {route.casefold(): route for route in (STOP_ROUTE, *specialists)}
    words = re.findall(r"\w+(?:-\w+)*", text.casefold())
    return next((routes[word] for word in words if word in routes), None)
