"""Conversion of the chat messages in a dataset to OpenAI's format."""

import json
from collections.abc import Sequence
from typing import Any

from marl.data.columns import Row, format_scalar
from marl.errors import UserError
from marl.text.unicode import replace_surrogates

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def is_chat(value: Any) -> bool:
    """Return whether a cell is a non-empty list of messages."""
    return isinstance(value, list) and bool(value) and all(isinstance(message, dict) for message in value)


def parse_messages(value: Any) -> list[Row]:
    """Return a list of OpenAI's or ShareGPT's messages in OpenAI's format, with each content as one string."""
    if not is_chat(value):
        raise UserError(f"expected a list of messages, each with a role and a content, found {value!r:.60}")
    return [_parse_message(message) for message in value]


def get_last_user_text(messages: Sequence[Row]) -> str:
    """Return the content of the last user message, or "" if there is none."""
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


def has_media_part(value: Any) -> bool:
    """Return whether a cell is a chat with a content part that is not text, such as an image."""
    return is_chat(value) and any(
        isinstance(part, dict) and part.get("type", "text") != "text"
        for message in value
        if isinstance(message.get("content"), list)
        for part in message["content"]
    )


def _parse_message(message: Row) -> Row:
    role = format_scalar(message.get("role", message.get("from"))).lower()
    if not role:
        raise UserError(f"a message has no role: {json.dumps(message, default=str):.60}")
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        content = "\n".join(format_scalar(part.get("text") if isinstance(part, dict) else part) for part in content)
    # Whitespace is kept, so that the prompt has the same tokens as in other trainers.
    text = replace_surrogates(content) if isinstance(content, str) else format_scalar(content)
    # Parquet gives every message the fields of all, such as `tool_calls`, as nulls.
    fields = {key: value for key, value in message.items() if value is not None and key not in ("from", "value")}
    return fields | {"role": _SHAREGPT_ROLES.get(role, role), "content": text}
