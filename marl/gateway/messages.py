"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from marl.gateway.protocol import (
    ApiRequest,
    FunctionDefinition,
    JsonObject,
    OutputFormat,
    PositiveCount,
    Session,
    StopStrings,
    format_typed_events,
    generate_id,
    join_text,
)
from marl.gateway.records import FunctionCall, HistoryMessage, ModelReply, ModelRequest, RequestError

ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 413: "request_too_large"}


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


Text = Annotated[list[TextBlock], Field(fail_fast=True)] | str | None


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = None


Block = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


def _normalize_content(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class InputMessage(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Block], Field(fail_fast=True), BeforeValidator(_normalize_content)]

    def to_history_messages(self) -> list[HistoryMessage]:
        """Return a `tool` message for each result in this message, followed by one message with its other blocks."""
        messages = []
        texts = []
        calls = []
        reasoning = ""
        for block in self.content:
            if block.type == "text":
                texts.append(block)
            elif block.type == "tool_result":
                messages.append(HistoryMessage("tool", join_text(block.content), call_id=block.tool_use_id))
            elif block.type == "tool_use":
                calls.append(FunctionCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False)))
            else:
                reasoning += block.thinking
        if texts or not messages:
            messages.append(HistoryMessage(self.role, join_text(texts), tuple(calls), reasoning=reasoning))
        return messages


class ClientTool(FunctionDefinition):
    type: Literal["custom"] | None = None
    parameters: JsonObject | None = Field(default=None, alias="input_schema")


class ToolChoice(BaseModel):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputConfig(BaseModel):
    format: OutputFormat | None = None


class MessagesRequest(ApiRequest):
    unsupported_parameters = ("mcp_servers", "container")

    messages: list[InputMessage] = Field(min_length=1, fail_fast=True)
    system: Text = None
    tools: Annotated[list[ClientTool], Field(fail_fast=True)] | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    max_tokens: PositiveCount | None = None
    stop_sequences: StopStrings | None = None
    thinking: JsonObject | None = None

    async def create_response(self, session: Session) -> JsonObject:
        reply = await session.create_reply(self._build_model_request())
        return {
            "id": f"msg_{generate_id()}",
            "type": "message",
            "role": "assistant",
            "model": session.model,
            "content": list(self._build_blocks(reply.message)),
            "stop_reason": _get_stop_reason(reply),
            "stop_sequence": reply.stop_string,
            "usage": {
                "input_tokens": reply.usage.prompt - reply.cached_tokens,
                "cache_read_input_tokens": reply.cached_tokens,
                "output_tokens": reply.usage.reply,
            },
        }

    def format_stream(self, response: JsonObject) -> str:
        stop_fields = {name: response[name] for name in ("stop_reason", "stop_sequence")}
        events: list[JsonObject] = [
            {"type": "message_start", "message": response | dict.fromkeys(stop_fields) | {"content": []}}
        ]
        for index, block in enumerate(response["content"]):
            empty_block, delta = _split_block(block)
            events.append({"type": "content_block_start", "index": index, "content_block": empty_block})
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
            events.append({"type": "content_block_stop", "index": index})
        events.append({"type": "message_delta", "delta": stop_fields, "usage": response["usage"]})
        return format_typed_events([*events, {"type": "message_stop"}])

    @staticmethod
    def build_error_body(error: RequestError) -> JsonObject:
        return {"type": "error", "error": {"type": ERROR_TYPES.get(error.status, "api_error"), "message": str(error)}}

    def _build_model_request(self) -> ModelRequest:
        messages = [HistoryMessage("system", join_text(self.system))] if self.system else []
        for message in self.messages:
            messages += message.to_history_messages()
        has_prefill = messages[-1].role == "assistant" and not messages[-1].calls
        prefill = messages.pop().content if has_prefill else ""
        choice = self.tool_choice or ToolChoice()
        output_format = self.output_config and self.output_config.format
        return ModelRequest(
            messages=messages,
            tools=tuple(tool.to_spec() for tool in self.tools or ()),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            required_tool=choice.name,
            allows_parallel_calls=not choice.disable_parallel_tool_use,
            max_tokens=self.max_tokens,
            stop=tuple(filter(None, self.stop_sequences or ())),
            schema=output_format.to_schema() if output_format else None,
            prefill=prefill,
            sets_sampling=self.sets_sampling,
        )

    def _build_blocks(self, message: HistoryMessage) -> Iterator[JsonObject]:
        # A client that did not ask for thinking expects the text in the first block.
        if message.reasoning and self.thinking and self.thinking.get("type") != "disabled":
            yield {"type": "thinking", "thinking": message.reasoning, "signature": ""}
        if message.content or not message.calls:
            yield {"type": "text", "text": message.content}
        for call in message.calls:
            yield {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}


def _get_stop_reason(reply: ModelReply) -> str:
    if reply.message.calls:
        return "tool_use"
    if reply.is_truncated:
        return "max_tokens"
    return "stop_sequence" if reply.stop_string else "end_turn"


def _split_block(block: JsonObject) -> tuple[JsonObject, JsonObject]:
    """Return `block` without its content, and the stream delta that adds the content."""
    block_type = block["type"]
    if block_type == "tool_use":
        return block | {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return block | {block_type: ""}, {"type": f"{block_type}_delta", block_type: block[block_type]}
