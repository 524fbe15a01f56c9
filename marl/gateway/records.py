"""The request and the reply of a model call, in a form that is independent of the client's API."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from marl.records import ToolSpec, Usage


class RequestError(Exception):
    """An error to send to the client with the HTTP `status`. `code` is a machine-readable identifier."""

    def __init__(self, message: str, status: int = 400, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class FunctionCall(NamedTuple):
    """A tool call in an assistant message."""

    id: str
    name: str
    arguments: str
    """A JSON object, as text."""


class HistoryMessage(NamedTuple):
    """One message of the history that a client sent."""

    role: str
    """`system`, `user`, `assistant` or `tool`."""
    content: str
    calls: tuple[FunctionCall, ...] = ()
    call_id: str = ""
    """In a `tool` message, the id of the call that it answers."""
    reasoning: str = ""


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """A request for the next assistant message."""

    messages: Sequence[HistoryMessage]
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    """With `tool_choice="required"`, the only tool that may be called."""
    allows_parallel_calls: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    schema: dict[str, object] | None = None
    """A JSON Schema that constrains the reply."""
    prefill: str = ""
    sets_sampling: bool = False
    """Whether the client set a parameter of the sampling distribution, such as `top_p`."""


@dataclass(frozen=True, slots=True)
class ModelReply:
    """A sampled assistant message."""

    message: HistoryMessage
    is_truncated: bool
    stop_string: str | None
    """The stop string that ended the reply, if one did."""
    usage: Usage
    cached_tokens: int


CreateReply = Callable[[ModelRequest], Awaitable[ModelReply]]
