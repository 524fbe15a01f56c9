"""Lists and objects that were saved as text, as in a CSV file."""

import ast
import json
import re
from typing import Any

from marl.data.columns import format_scalar
from marl.errors import UserError

_OBJECT_PATTERN = re.compile(
    r"""\[?\{["'](?:text|answer_start|aliases|spans|ground_truth|style|target|role|content)["']:|array\(\[["']"""
)
_STRING_LITERAL_PATTERN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_LIST_PATTERN = re.compile(rf"\[\s*(?:(?:{_STRING_LITERAL_PATTERN.pattern})[\s,]*)*\]")


def is_serialized_list(value: Any) -> bool:
    """Return whether `value` is a list of strings as JSON, Python or NumPy prints it."""
    return isinstance(value, str) and value.startswith("[") and bool(_LIST_PATTERN.fullmatch(value))


def parse_list(value: Any, keep_empty: bool = False) -> list[str]:
    """Return the items of a list, or of a serialized list, as strings. Any other value is one item."""
    if is_serialized_list(value):
        # Parsed per item, because NumPy prints no commas and Python would concatenate ['a' 'b'] to ['ab'].
        value = [_parse_string_literal(literal) for literal in _STRING_LITERAL_PATTERN.findall(value)]
    items = value if isinstance(value, list) else [value]
    texts = (format_scalar(item.get("text", item) if isinstance(item, dict) else item) for item in items)
    return [text for text in texts if text or keep_empty]


def reject_serialized_object(text: str, column_label: str) -> None:
    """Raise UserError if `text` is the Python repr of an object, which is how a nested column is saved to CSV."""
    if _OBJECT_PATTERN.match(text):
        raise UserError(
            f"the {column_label} is an object serialized as a string ({text!r:.40}); "
            "save it as a nested value in JSON Lines or Parquet, or parse it with data.mapper"
        )


def _parse_string_literal(literal: str) -> str:
    """Return the value of a JSON or Python string literal."""
    try:
        return json.loads(literal)
    except ValueError:
        try:
            return ast.literal_eval(literal)
        except (SyntaxError, ValueError):
            raise UserError(f"the list item {literal!r:.40} is not a valid JSON or Python string") from None
