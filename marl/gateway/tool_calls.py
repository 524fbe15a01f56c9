"""Starts a forced tool call in the model's own syntax, and checks sampled values against their JSON Schemas."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import jsonschema
import referencing
import referencing.exceptions

from marl.agents.conversation import EMPTY_TOKEN_IDS
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.messages import Message
from marl.records import ParsedToolCall, ToolSpec

NAME_PLACEHOLDER = "marl0name0mark"
ARGUMENT_PLACEHOLDER = "marl0argument0mark"
CACHE_SIZE = 256


@functools.lru_cache(CACHE_SIZE)
def build_call_prefill(tokenizer: ChatTokenizer, tools: tuple[ToolSpec, ...]) -> str:
    """Return the text that every call to one of `tools` starts with, or "" if a prefill cannot start a call."""
    if tokenizer.parser.syntax.has_channels:  # A prefill starts the content, which is another channel.
        return ""
    call = ParsedToolCall(NAME_PLACEHOLDER, {ARGUMENT_PLACEHOLDER: ""})
    text = tokenizer.decode(
        tokenizer.encode_reply(EMPTY_TOKEN_IDS, Message("assistant", "", tool_calls=(call,))).tolist()
    )
    before_name, has_name, after_name = text.partition(NAME_PLACEHOLDER)
    if not has_name:
        return ""
    if len(tools) > 1:
        return before_name
    has_arguments = json.loads(tools[0].parameters).get("required") and ARGUMENT_PLACEHOLDER in after_name
    before_arguments = after_name.partition(ARGUMENT_PLACEHOLDER)[0] if has_arguments else ""
    return before_name + tokenizer.escape(tools[0].name) + before_arguments


def find_call_error(call: ParsedToolCall, tools: Sequence[ToolSpec]) -> str | None:
    """Return why `call` is not a valid call to one of `tools`, or None if it is valid."""
    if call.is_malformed:
        return "The tool call cannot be parsed."
    tool = next((tool for tool in tools if tool.name == call.name), None)
    if tool is None:
        return f"There is no tool named {call.name}."
    return _find_value_error(call.arguments, json.dumps(build_arguments_schema(tool)))


def find_json_error(text: str, schema: dict[str, Any]) -> str | None:
    """Return why `text` is not JSON that matches `schema`, or None if it is."""
    try:
        return _find_value_error(json.loads(text), json.dumps(schema))
    except (ValueError, RecursionError):
        return "The reply is not valid JSON."


def build_arguments_schema(tool: ToolSpec) -> dict[str, Any]:
    """Return the schema of `tool`'s arguments. Unless it says otherwise, it allows only the names that it lists."""
    schema = {"type": "object"} | json.loads(tool.parameters)
    return {"additionalProperties": False} | schema if "properties" in schema else schema


def _find_value_error(value: Any, schema: str) -> str | None:
    try:
        error = next(_create_validator(schema).iter_errors(value), None)
    except (jsonschema.exceptions.UnknownType, referencing.exceptions.Unresolvable):
        return None  # The schema is at fault, not the value.
    return error and f"The value does not match its schema: {error.message}"


@functools.lru_cache(CACHE_SIZE)
def _create_validator(schema: str) -> jsonschema.Draft202012Validator:
    # The empty registry keeps the validator from downloading references.
    return jsonschema.Draft202012Validator(json.loads(schema), registry=referencing.Registry())
