"""Calls a workflow, which may be a plain function, with endpoints that last as long as the call."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from marl.agents.team import Team, Workflow
from marl.gateway.endpoint_scope import EndpointScope
from marl.records import Task
from marl.rollout.episode_scope import CURRENT_SCOPE
from marl.system.threads import run_in_daemon_thread


def make_async(function: Callable[[Task, Team], Any]) -> Workflow:
    """Return `function` as an async workflow. With a plain function, each episode runs in its own thread."""
    if inspect.iscoroutinefunction(function):
        return function

    async def run_in_thread(task: Task, team: Team) -> str:
        call = functools.partial(contextvars.copy_context().run, function, task, team)
        answer = await run_in_daemon_thread(call, interrupt_on_cancel=True)
        # A decorator can hide an async function behind a plain one.
        return await answer if inspect.isawaitable(answer) else answer

    return run_in_thread


@contextlib.contextmanager
def open_endpoints(team: Team) -> Iterator[None]:
    """Enable `team.get_endpoint` within the block. If a request failed, raise its error instead of the client's."""
    endpoints = EndpointScope()
    team.set_endpoint_factory(endpoints.get_endpoint)
    # A workflow can ignore its cancellation, and so never leave the block.
    failure_callbacks = CURRENT_SCOPE.get().failure_callbacks
    failure_callbacks.add(endpoints.close)
    try:
        yield
    except Exception as error:
        if cause := endpoints.find_cause(error):
            raise cause from None
        raise
    finally:
        failure_callbacks.discard(endpoints.close)
        endpoints.close()
    if cause := endpoints.find_cause(None):
        raise cause
