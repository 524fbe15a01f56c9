"""OpenAI's Chat Completions API. `marl serve` shares its message types and its stream chunks."""

import asyncio
import json
import time
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from marl.gateway.protocol import (
    ApiRequest,
    FunctionDefinition,
    JsonObject,
    OutputFormat,
    PositiveCount,
    Session,
    StopStrings,
    generate_id,
    join_text,
)
from marl.gateway.records import FunctionCall, HistoryMessage, ModelReply, ModelRequest

MAX_CHOICES = 128


class ContentPart(BaseModel):
    type: Literal["text", "refusal"]
    text: str = ""


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[ContentPart], Field(fail_fast=True)] | str | None = None

    @property
    def text(self) -> str:
        """The content as one string, with its parts joined by newlines."""
        return join_text(self.content)


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class CalledFunction(BaseModel):
    name: str
    arguments: str


class MessageToolCall(BaseModel):
    id: str = ""
    function: CalledFunction


class ToolUseMessage(ChatMessage):
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def to_history_message(self) -> HistoryMessage:
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        calls = [FunctionCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        return HistoryMessage(role, self.text, tuple(calls), self.tool_call_id or "", self.reasoning_content or "")


class FunctionTool(BaseModel):
    """An item of `tools`, or a `tool_choice` that names a tool."""

    type: Literal["function"] = "function"
    function: FunctionDefinition


class ResponseFormat(OutputFormat):
    definition: OutputFormat | None = Field(default=None, alias="json_schema")

    def to_schema(self) -> JsonObject | None:
        return self.definition.to_schema() if self.definition else super().to_schema()


class ChatCompletionsRequest(ApiRequest):
    unsupported_parameters = ("functions", "logprobs", "audio", "web_search_options")

    messages: list[ToolUseMessage] = Field(min_length=1, fail_fast=True)
    tools: Annotated[list[FunctionTool], Field(fail_fast=True)] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    max_tokens: PositiveCount | None = None
    max_completion_tokens: PositiveCount | None = None
    stop: StopStrings | str | None = None
    n: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions | None = None

    async def create_response(self, session: Session) -> JsonObject:
        request = self._build_model_request()
        if self.n in (None, 1):
            replies = [await session.create_reply(request)]
        else:
            replies = await asyncio.gather(*(session.create_reply(request) for _ in range(self.n or 1)))
        prompt_tokens = replies[0].usage.prompt
        completion_tokens = sum(reply.usage.reply for reply in replies)
        return {
            "id": f"chatcmpl-{generate_id()}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": session.model,
            "choices": [_build_choice(index, reply) for index, reply in enumerate(replies)],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": replies[0].cached_tokens},
            },
        }

    def format_stream(self, response: JsonObject) -> str:
        return format_completion_stream(response, self.stream_options)

    def _build_model_request(self) -> ModelRequest:
        choice = self.tool_choice or "auto"
        return ModelRequest(
            messages=[message.to_history_message() for message in self.messages],
            tools=tuple(tool.function.to_spec() for tool in self.tools or ()),
            tool_choice=choice if isinstance(choice, str) else "required",
            required_tool=None if isinstance(choice, str) else choice.function.name,
            allows_parallel_calls=self.parallel_tool_calls is not False,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=parse_stop_strings(self.stop),
            schema=self.response_format.to_schema() if self.response_format else None,
            sets_sampling=self.sets_sampling,
        )


def parse_stop_strings(stop: list[str] | str | None) -> tuple[str, ...]:
    """Return the non-empty strings in the parameter `stop`."""
    return tuple(filter(None, stop if isinstance(stop, list) else [stop]))


def format_completion_stream(completion: JsonObject, options: StreamOptions | None) -> str:
    """Return `completion` as server-sent events: each choice's message and finish reason, and optionally the usage."""
    include_usage = bool(options and options.include_usage)
    common_fields = {name: value for name, value in completion.items() if name not in ("choices", "usage")}
    common_fields["object"] = "chat.completion.chunk"
    if include_usage:
        common_fields["usage"] = None
    chunks = []
    for choice in completion["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        for chunk_delta, finish_reason in ((delta, None), ({}, choice["finish_reason"])):
            chunk_choice = {"index": choice["index"], "delta": chunk_delta, "finish_reason": finish_reason}
            chunks.append(common_fields | {"choices": [chunk_choice]})
    if include_usage:
        chunks.append(common_fields | {"choices": [], "usage": completion["usage"]})
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def _build_choice(index: int, reply: ModelReply) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": reply.message.content, "refusal": None}
    finish_reason = "length" if reply.is_truncated else "stop"
    if reply.message.reasoning:
        message["reasoning_content"] = reply.message.reasoning
    if reply.message.calls:
        finish_reason = "tool_calls"
        message["content"] = reply.message.content or None
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.message.calls
        ]
    return {"index": index, "message": message, "logprobs": None, "finish_reason": finish_reason}
