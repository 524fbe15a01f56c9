"""Reads and validates conversations: rows of `messages`, or of `prompt` and `completion`."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.config.data import Sources
from marl.data.readers.rows import parse_rows
from marl.data.sources import list_source_files
from marl.data.tasks import messages as dataset_messages
from marl.errors import UserError
from marl.inference.messages import Message, parse_messages
from marl.plugins.tool_specs import parse_tools
from marl.records import ToolSpec

MESSAGES_COLUMNS = ("messages", "conversations")
"""The names of a column of whole conversations, in OpenAI's format and in ShareGPT's."""


@dataclass(frozen=True, slots=True)
class RowMessage:
    """A message of a conversation. The fields after `message` apply only to an assistant message."""

    message: Message
    is_trained: bool = False
    prefill: str = ""
    """The start of the content, which the workflow wrote and the model did not sample."""
    has_end_token: bool = True
    """False if the reply ended at a stop string or at the token limit."""


@dataclass(frozen=True, slots=True)
class ConversationRow:
    """One agent's conversation. It has at least one trained message."""

    role: str | None
    messages: tuple[RowMessage, ...]
    tools: tuple[ToolSpec, ...] = ()
    group: str | None = None
    """The key of the rows to train in the same step. By default it is the first prompt."""


def read_conversations[T](
    sources: Sources, convert: Callable[[ConversationRow], T], is_eval: bool = False
) -> Iterator[T]:
    """Yield `convert(row)` for each row of `sources`. A UserError is raised again with the row's file and line."""
    for path in _iter_files(sources, is_eval):
        yield from parse_rows(path, lambda row: [convert(_parse_row(row))])


def has_conversations(eval_sources: Sources) -> bool:
    """Return whether the first row of `eval_sources` is a conversation that ends with a reply, and not a question."""
    row = next(parse_rows(next(_iter_files(eval_sources, is_eval=True)), lambda row: [row]))
    if column := _find_messages_column(row):
        return _parse_column(row, column, None)[-1].message.role == "assistant"
    return "prompt" in row and "completion" in row


def _iter_files(sources: Sources, is_eval: bool) -> Iterator[Path]:
    for source in sources.values() if isinstance(sources, dict) else filter(None, [sources]):
        yield from list_source_files(source, is_eval)


def _find_messages_column(row: Mapping[str, Any]) -> str | None:
    return next((column for column in MESSAGES_COLUMNS if row.get(column)), None)


def _parse_row(row: Mapping[str, Any]) -> ConversationRow:
    if column := _find_messages_column(row):
        messages = _parse_column(row, column, None)
    elif row.get("prompt") is not None and row.get("completion") is not None:
        prompt = [RowMessage(item.message) for item in _parse_column(row, "prompt", "user")]
        messages = prompt + _parse_column(row, "completion", "assistant")
    else:
        raise UserError(
            f"a conversation needs `messages`, or `prompt` and `completion`, but the row has {', '.join(row):.200}."
        )
    if not any(item.is_trained for item in messages):
        raise UserError("the conversation has no assistant message to train on.")
    if messages[0].message.role == "assistant":
        raise UserError("the conversation starts with an assistant message. Put its prompt before it.")
    role = row.get("role") or None
    if not isinstance(role, str | None):
        raise UserError(f"`role` must be the name of a role, not {role!r:.60}.")
    tools = _decode_list(row.get("tools") or [], "tools")
    group = None if row.get("group") in (None, "") else str(row["group"])
    return ConversationRow(role, tuple(messages), parse_tools(tools), group)


def _parse_column(row: Mapping[str, Any], column: str, text_role: str | None) -> list[RowMessage]:
    """Return the messages in `column`. If `text_role` is set, a string is one message with that role."""
    value = row[column]
    if text_role and isinstance(value, str):
        value = [{"role": text_role, "content": value}]
    messages = _decode_list(value, column)
    if dataset_messages.has_media_part(messages):
        raise UserError(f"`{column}` has an image or other media, but only text can be trained on.")
    return list(map(_parse_message, dataset_messages.parse_messages(messages)))


def _decode_list(value: Any, column: str) -> list[Mapping[str, Any]]:
    """Return `value` as a list of objects. Tabular formats store such a list as JSON text."""
    try:
        items = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        raise UserError(f"`{column}` must be a list of objects, not {value!r:.60}.")
    return items


def _parse_message(fields: Mapping[str, Any]) -> RowMessage:
    """Parse a message in OpenAI's format, with the optional fields of an assistant message."""
    (message,) = parse_messages([fields])
    if message.role != "assistant":
        return RowMessage(message)
    weight = fields.get("weight")
    if weight not in (None, 0, 1):
        raise UserError(f"a message's `weight` must be 0 or 1, not {weight!r:.60}.")
    if any(call.is_malformed for call in message.tool_calls):
        raise UserError("each tool call needs a `name`, and `arguments` that are a JSON object.")
    prefill = fields.get("prefill") or ""
    if not isinstance(prefill, str) or not message.content.startswith(prefill):
        raise UserError(f"a message's content must start with its `prefill`, {prefill!r:.60}.")
    has_end_token = fields.get("end_token") is not False
    if (prefill or not has_end_token) and (message.reasoning or message.tool_calls):
        raise UserError("a message with `prefill` or `end_token` must have its reasoning and tool calls in `content`.")
    if not has_end_token and message.content == prefill:
        raise UserError("a message with `end_token: false` needs content after its `prefill`.")
    return RowMessage(message, weight != 0, prefill, has_end_token)
