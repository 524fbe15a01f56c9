"""The endpoints of one run of a workflow: their API keys, their requests in flight and their errors."""

import asyncio
import contextvars
import functools
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from marl.agents.budget import OutOfBudget
from marl.agents.endpoint import Endpoint
from marl.agents.team import Team
from marl.errors import BadCall, ContextFull, Outage, UserError
from marl.gateway.records import ModelReply, ModelRequest, RequestError
from marl.records import Turn

if TYPE_CHECKING:
    from marl.gateway.role_sampler import RoleSampler

MODEL_ERROR_CODES = {ContextFull: "context_length_exceeded", OutOfBudget: "out_of_budget", BadCall: "bad_call"}
"""The errors that the model's own replies can cause. An agent may recover from them."""
TURN_LIMIT_ERRORS = ("agents.exceptions.MaxTurnsExceeded", "langgraph.errors.GraphRecursionError")
"""What the OpenAI Agents SDK and LangGraph raise if a model does not stop calling tools."""
BAD_REPLY_ERRORS = ("agents.exceptions.ModelBehaviorError", "openai.LengthFinishReasonError")
"""What the Agents SDK and the `openai` client raise for an unusable reply, such as a truncated one."""
EPISODE_ENDED_MESSAGE = "The episode of this API key has ended."


@runtime_checkable
class RequestLoop(Protocol):
    """An event loop that can run a request while one of its own callbacks is blocked on the response."""

    def submit_request[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Like `asyncio.run_coroutine_threadsafe`. It is called in the context of the request's episode."""


class EndpointScope:
    """Creates endpoints until `close`. It must be constructed in the task that runs the workflow."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._endpoints: dict[tuple[Team, str], Endpoint] = {}
        self._samplers: list[RoleSampler] = []
        self._turns: list[Turn] = []
        self._request_tasks: set[asyncio.Task[Any]] = set()
        self._last_errors: dict[RoleSampler, Exception] = {}
        """The last error of each endpoint, unless a request that started after it has succeeded."""
        self._errors_by_message: dict[str, Exception] = {}
        """All errors of requests, by the message that the client received."""
        self._lock = threading.Lock()
        """Keeps `get_endpoint` from creating a second API key for a role, or one that `close` does not revoke."""
        self._is_closed = False

    def get_endpoint(self, team: Team, role: str) -> Endpoint:
        """Return the endpoint of `role` on `team`. Any thread may call it."""
        # Imported here because most workflows need no HTTP server.
        from marl.gateway.protocol import Session
        from marl.gateway.role_sampler import RoleSampler
        from marl.gateway.server import get_server

        server = get_server()
        with self._lock:
            if self._is_closed:
                raise UserError("team.get_endpoint was called after its workflow had ended.")
            if (team, role) not in self._endpoints:
                sampler = RoleSampler(team, role, self._turns)
                self._samplers.append(sampler)
                api_key = server.add_session(Session(role, functools.partial(self._submit_request, sampler)))
                self._endpoints[team, role] = Endpoint(server.base_url, api_key, role)
            return self._endpoints[team, role]

    def close(self) -> None:
        """Revoke the API keys, and cancel the requests in flight."""
        with self._lock:
            self._is_closed = True
        while self._endpoints:
            from marl.gateway.server import get_server

            _, endpoint = self._endpoints.popitem()
            get_server().remove_session(endpoint.api_key)
        for task in list(self._request_tasks):
            task.cancel()

    def find_cause(self, workflow_error: Exception | None) -> Exception | None:
        """Return the exception that a workflow without endpoints would have ended with, if that differs.

        A client turns every failed request into an exception of its own, which agents often catch and ignore.
        `workflow_error` is None if the workflow returned an answer.
        """
        for error in self._last_errors.values():
            if type(error) not in MODEL_ERROR_CODES:
                return error
        if workflow_error is None or isinstance(workflow_error, (Outage, UserError)) or not self._samplers:
            return None
        # With parallel requests, others can succeed before the agent raises the error of one that failed.
        for message, error in self._errors_by_message.items():
            if message in str(workflow_error) or repr(message) in str(workflow_error):
                return error
        if self._last_errors:
            return next(iter(self._last_errors.values()))
        error_name = f"{type(workflow_error).__module__}.{type(workflow_error).__name__}"
        if error_name in TURN_LIMIT_ERRORS:
            return OutOfBudget()
        if error_name in BAD_REPLY_ERRORS:
            return BadCall(str(workflow_error))
        for sampler in self._samplers:
            if reply_error := sampler.find_last_reply_error():
                return BadCall(f"{reply_error} The agent then raised {workflow_error!r}.")
        return None

    async def _submit_request(self, sampler: "RoleSampler", request: ModelRequest) -> ModelReply:
        """Run `request` on the workflow's event loop. It is called on the server's."""
        coroutine = self._run_request(sampler, request)
        result = await asyncio.wrap_future(self._context.copy().run(_get_submit_function(self._loop), coroutine))
        if isinstance(result, RequestError):
            raise result
        return result

    async def _run_request(self, sampler: "RoleSampler", request: ModelRequest) -> ModelReply | RequestError:
        """Return the reply or the error. If it were raised, asyncio would log it whenever the client has left."""
        task = asyncio.current_task()
        if self._is_closed or task is None:
            return RequestError(EPISODE_ENDED_MESSAGE, 401, "invalid_api_key")
        self._request_tasks.add(task)
        earlier_error = self._last_errors.get(sampler)
        try:
            reply = await sampler.create_reply(request)
        except asyncio.CancelledError:
            return RequestError(EPISODE_ENDED_MESSAGE, 401, "invalid_api_key")
        except Exception as error:
            self._last_errors[sampler] = error
            request_error = _convert_error(error)
            self._errors_by_message[str(request_error)] = error
            return request_error
        finally:
            self._request_tasks.remove(task)
        if self._last_errors.get(sampler) is earlier_error:
            self._last_errors.pop(sampler, None)
        return reply


def _get_submit_function(loop: asyncio.AbstractEventLoop) -> Any:
    if isinstance(loop, RequestLoop):
        return loop.submit_request
    return functools.partial(asyncio.run_coroutine_threadsafe, loop=loop)


def _convert_error(error: Exception) -> RequestError:
    if code := MODEL_ERROR_CODES.get(type(error)):
        return RequestError(str(error) or "The team's budget of calls or tokens is spent.", code=code)
    if isinstance(error, UserError):
        return RequestError(str(error))
    return RequestError(f"{type(error).__name__}: {error}", 503 if isinstance(error, Outage) else 500, "server_error")
