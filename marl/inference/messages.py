"""Chat messages, and their conversion from OpenAI's format."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from marl.errors import UserError
from marl.records import ParsedToolCall

ROLES = ("system", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The keys under which services and chat templates store an assistant message's reasoning."""
TEXT_PART_TYPES = ("text", "input_text", "output_text")


@dataclass(frozen=True, slots=True)
class Message:
    """An input message for an agent."""

    role: str
    """`user`, `tool` for the result of a tool call, or `system` or `assistant` in a given history."""
    content: str
    reasoning: str = ""
    tool_calls: tuple[ParsedToolCall, ...] = ()
    tool_call_id: str = ""
    """The `id` of the call that a tool message answers. Without it, results answer the calls in order."""


def parse_messages(messages: Iterable[Message | Mapping[str, Any]]) -> tuple[Message, ...]:
    """Return `messages`, which are `Message` objects or dicts in OpenAI's chat format, as `Message` objects."""
    return tuple(message if isinstance(message, Message) else _parse_message(message) for message in messages)


def parse_tool_call(call: Any) -> ParsedToolCall:
    """Convert `{"name": ..., "arguments": ...}`, which OpenAI's format nests under `function`. Never raise."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        return ParsedToolCall("", is_malformed=True)
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "args") if function.get(key)), {})
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, strict=False)
        except (ValueError, RecursionError):
            arguments = None
    call_id = str(call.get("id") or "")
    if not name or not isinstance(arguments, dict):
        return ParsedToolCall(name, is_malformed=True, id=call_id)
    return ParsedToolCall(name, arguments, id=call_id)


def get_reasoning(message: Mapping[str, Any]) -> str:
    """Return the reasoning that `message` stores beside its content, or ""."""
    return next((message[key] for key in REASONING_KEYS if message.get(key) and isinstance(message[key], str)), "")


def format_json_call(call: ParsedToolCall) -> str:
    """Return `call` in the syntax of models that have no tool call format of their own."""
    return f"<tool_call>{json.dumps({'name': call.name, 'arguments': call.arguments}, ensure_ascii=False)}</tool_call>"


def _parse_message(message: Mapping[str, Any]) -> Message:
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in ROLES:
        raise UserError(f"A message has the role {role!r}. Use one of: {', '.join(ROLES)}.")
    tool_calls = tuple(map(parse_tool_call, message.get("tool_calls") or ()))
    content = _parse_content(message.get("content"))
    return Message(role, content, get_reasoning(message), tool_calls, message.get("tool_call_id") or "")


def _parse_content(content: Any) -> str:
    """Return the text of a message's `content`, which is None, a string or a list of text parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") in TEXT_PART_TYPES and isinstance(part.get("text"), str)
        for part in content
    ):
        return "".join(part["text"] for part in content)
    raise UserError(f"A message's content must be a string or a list of text parts, not {content!r:.80}.")
