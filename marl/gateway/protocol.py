"""What the three model APIs have in common: their interface, and the parts of their request bodies."""

import json
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from marl.gateway.records import CreateReply, HistoryMessage, RequestError
from marl.records import ToolSpec

MAX_STOP_STRINGS = 16
OPENAI_ERROR_TYPES = {429: "rate_limit_error"}
JsonObject = dict[str, Any]
PositiveCount = Annotated[int, Field(ge=1, le=1 << 31)]
StopStrings = Annotated[list[str], Field(max_length=MAX_STOP_STRINGS)]

NEUTRAL_SAMPLING_VALUES: dict[str, Any] = {
    "temperature": None,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
}
"""The parameters that would change the sampling distribution, each with the value at which it has no effect."""

_id_generator = random.Random()


@dataclass(frozen=True)
class Session:
    """What an API key gives access to: one role in one episode."""

    model: str
    create_reply: CreateReply
    stored_histories: dict[str, list[HistoryMessage]] = field(default_factory=dict)
    """The messages up to the end of each response, by its id, for `previous_response_id`."""


class ApiRequest(BaseModel):
    """The body of a request to one API. Parameters that cannot affect the response are ignored."""

    model_config = ConfigDict(extra="allow")
    unsupported_parameters: ClassVar[tuple[str, ...]] = ()
    """The parameters that are rejected unless they are empty, because the response would lack what they ask for."""

    stream: bool | None = False

    async def create_response(self, session: Session) -> JsonObject:
        """Sample the reply, and return the body of a response that is not streamed."""
        raise NotImplementedError

    def format_stream(self, response: JsonObject) -> str:
        """Return the server-sent events that make up `response`."""
        raise NotImplementedError

    @staticmethod
    def build_error_body(error: RequestError) -> JsonObject:
        return build_openai_error(error.status, error.code, str(error))

    def validate_parameters(self) -> None:
        """Raise `RequestError` if the request uses one of `unsupported_parameters`."""
        for name in self.unsupported_parameters:
            if (self.model_extra or {}).get(name):
                raise RequestError(f"The parameter {name} is not supported. Remove it.", code="unsupported_parameter")

    @property
    def sets_sampling(self) -> bool:
        """Whether a parameter asks for a sampling distribution other than the configured one."""
        parameters = self.model_extra or {}
        return any(parameters.get(name) not in (None, neutral) for name, neutral in NEUTRAL_SAMPLING_VALUES.items())


class FunctionDefinition(BaseModel):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None

    def to_spec(self) -> ToolSpec:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return ToolSpec(self.name, self.description or "", json.dumps(parameters))


class OutputFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    json_schema: JsonObject | None = Field(default=None, alias="schema")

    def to_schema(self) -> JsonObject | None:
        """Return the JSON Schema that the reply must match, or None for free text."""
        return None if self.type == "text" else self.json_schema or {"type": "object"}


def generate_id() -> str:
    """Return the unique part of a response's id. `secrets` would release the GIL for a system call."""
    return _id_generator.randbytes(12).hex()


def join_text(content: str | Iterable[Any] | None) -> str:
    """Return a message's content as one string. Its parts, which have the attribute `text`, are joined by newlines."""
    if content is None or isinstance(content, str):
        return content or ""
    parts: Iterable[Any] = content
    return "\n".join(part.text for part in parts)


def build_openai_error(status: int, code: str, message: str, param: str | None = None) -> JsonObject:
    """Return an error body in the format of OpenAI's APIs. `param` names the invalid request parameter."""
    error_type = "server_error" if status >= 500 else OPENAI_ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}


def format_typed_events(events: Iterable[Mapping[str, Any]]) -> str:
    """Return `events` as server-sent events, each named by its `type`."""
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
