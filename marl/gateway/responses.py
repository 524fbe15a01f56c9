"""OpenAI's Responses API."""

import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from marl.gateway.protocol import (
    ApiRequest,
    FunctionDefinition,
    JsonObject,
    OutputFormat,
    PositiveCount,
    Session,
    format_typed_events,
    generate_id,
    join_text,
)
from marl.gateway.records import FunctionCall, HistoryMessage, ModelReply, ModelRequest, RequestError


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "text", "refusal"]
    text: str = ""


Content = Annotated[list[TextPart], Field(fail_fast=True)] | str


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def to_history_message(self) -> HistoryMessage:
        return HistoryMessage("system" if self.role == "developer" else self.role, join_text(self.content))


class FunctionCallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def to_history_message(self) -> HistoryMessage:
        return HistoryMessage("assistant", "", (FunctionCall(self.call_id, self.name, self.arguments),))


class FunctionOutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content

    def to_history_message(self) -> HistoryMessage:
        return HistoryMessage("tool", join_text(self.output), call_id=self.call_id)


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Content | None = None

    def to_history_message(self) -> HistoryMessage:
        return HistoryMessage("assistant", "", reasoning=join_text(self.content))


def _normalize_input(value: Any) -> Any:
    """Expand the two short forms of `input`: a string for one user message, and a message without a `type`."""
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        return value
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in value]


InputItem = Annotated[MessageItem | FunctionCallItem | FunctionOutputItem | ReasoningItem, Field(discriminator="type")]


class ToolType(BaseModel):
    type: Literal["function"]


class FunctionTool(FunctionDefinition, ToolType):
    """An item of `tools`, or a `tool_choice` that names a tool. A hosted tool's error names its `type` first."""


class TextOptions(BaseModel):
    format: OutputFormat | None = None


class ResponsesRequest(ApiRequest):
    unsupported_parameters = ("conversation", "background", "prompt", "top_logprobs")

    input: Annotated[list[InputItem], Field(fail_fast=True), BeforeValidator(_normalize_input)]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Annotated[list[FunctionTool], Field(fail_fast=True)] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    max_output_tokens: PositiveCount | None = None

    async def create_response(self, session: Session) -> JsonObject:
        history = [*self._get_previous_history(session), *_merge_items(self.input)]
        reply = await session.create_reply(self._build_model_request(history))
        response_id = f"resp_{generate_id()}"
        session.stored_histories[response_id] = [*history, reply.message]
        return {
            **self.model_dump(include={"instructions", "previous_response_id", "max_output_tokens"}),
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": session.model,
            "status": "incomplete" if reply.is_truncated else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_truncated else None,
            "output": list(_build_output_items(reply)),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": self.model_dump(include={"tool_choice"}, exclude_none=True).get("tool_choice", "auto"),
            "tools": [tool.model_dump() for tool in self.tools or ()],
            "usage": {
                "input_tokens": reply.usage.prompt,
                "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": reply.usage.reply,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": sum(reply.usage),
            },
        }

    def format_stream(self, response: JsonObject) -> str:
        started: JsonObject = response | {
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
        }
        events: list[JsonObject] = [
            {"type": f"response.{name}", "response": started} for name in ("created", "in_progress")
        ]
        for output_index, item in enumerate(response["output"]):
            events += [event | {"output_index": output_index} for event in _build_item_events(item)]
        events.append({"type": f"response.{response['status']}", "response": response})
        return format_typed_events(event | {"sequence_number": index} for index, event in enumerate(events))

    def _get_previous_history(self, session: Session) -> list[HistoryMessage]:
        if self.previous_response_id is None:
            return []
        if self.previous_response_id not in session.stored_histories:
            message = "previous_response_id does not name a response that was created with this API key."
            raise RequestError(message, code="previous_response_not_found")
        return session.stored_histories[self.previous_response_id]

    def _build_model_request(self, history: list[HistoryMessage]) -> ModelRequest:
        choice = self.tool_choice or "auto"
        return ModelRequest(
            messages=[HistoryMessage("system", self.instructions), *history] if self.instructions else history,
            tools=tuple(tool.to_spec() for tool in self.tools or ()),
            tool_choice=choice if isinstance(choice, str) else "required",
            required_tool=None if isinstance(choice, str) else choice.name,
            allows_parallel_calls=self.parallel_tool_calls is not False,
            max_tokens=self.max_output_tokens,
            schema=self.text.format.to_schema() if self.text and self.text.format else None,
            sets_sampling=self.sets_sampling,
        )


def _merge_items(items: Iterable[InputItem]) -> list[HistoryMessage]:
    """Convert `items` to messages. One reply's reasoning, text and calls are separate items, but form one message."""
    messages: list[HistoryMessage] = []
    for item in items:
        message = item.to_history_message()
        previous = messages[-1] if messages else None
        is_same_role = previous is not None and previous.role == message.role == "assistant"
        if previous and is_same_role and not message.reasoning and not (previous.content and message.content):
            content = previous.content or message.content
            messages[-1] = previous._replace(content=content, calls=previous.calls + message.calls)
        else:
            messages.append(message)
    return messages


def _build_output_items(reply: ModelReply) -> Iterator[JsonObject]:
    message = reply.message
    suffix = generate_id()
    if message.reasoning:
        part: JsonObject = {"type": "reasoning_text", "text": message.reasoning}
        yield {"type": "reasoning", "id": f"rs_{suffix}", "summary": [], "content": [part]}
    if message.content or not message.calls:
        part = {"type": "output_text", "text": message.content, "annotations": [], "logprobs": []}
        status = "incomplete" if reply.is_truncated else "completed"
        yield {"type": "message", "id": f"msg_{suffix}", "role": "assistant", "status": status, "content": [part]}
    for call in message.calls:
        fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments, "status": "completed"}
        yield {"type": "function_call", "id": f"fc_{call.id}"} | fields


def _build_item_events(item: JsonObject) -> Iterator[JsonObject]:
    """Yield the stream events of one output item, without their output index and sequence number."""
    reference = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield {"type": "response.output_item.added", "item": item | {"arguments": "", "status": "in_progress"}}
        yield reference | {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
        fields = {"name": item["name"], "arguments": item["arguments"]}
        yield reference | {"type": "response.function_call_arguments.done"} | fields
    else:
        (part,) = item["content"]
        reference["content_index"] = 0
        yield {"type": "response.output_item.added", "item": item | {"content": [], "status": "in_progress"}}
        yield reference | {"type": "response.content_part.added", "part": part | {"text": ""}}
        yield reference | {"type": f"response.{part['type']}.delta", "delta": part["text"], "logprobs": []}
        yield reference | {"type": f"response.{part['type']}.done", "text": part["text"], "logprobs": []}
        yield reference | {"type": "response.content_part.done", "part": part}
    yield {"type": "response.output_item.done", "item": item}
