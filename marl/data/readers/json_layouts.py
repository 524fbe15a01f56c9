"""Extraction of rows from a JSON document."""

from typing import Any

from marl.data.columns import PROMPT, QUESTION, Row, count_known_columns
from marl.errors import UserError


def extract_rows(document: Any) -> list[Any]:
    """Return the rows of an array, of an object that wraps one, of a table that pandas saved, or of a single row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if rows := _extract_data_frame_rows(document):
        return rows
    array_keys = [
        key for key, value in document.items() if isinstance(value, list) and all(type(item) is dict for item in value)
    ]
    array_keys = [key for key in array_keys if document[key]] or array_keys[:1]
    other_keys = [key for key in document if key not in array_keys and key != "title"]
    if not array_keys or count_known_columns(other_keys):
        return [document]
    if len(array_keys) > 1:
        raise UserError(f"contains several lists of rows ({', '.join(array_keys):.200}); save one in a separate file")
    return document[array_keys[0]]


def _extract_data_frame_rows(document: Row) -> list[Row]:
    """Return the rows of a table in pandas' `columns`, `index`, `split` or `list` orientation, or else []."""
    values = list(document.values())
    if values and all(isinstance(value, dict) for value in values):
        first_keys = values[0].keys()
        has_same_keys = all(value.keys() == first_keys for value in values)
        if count_known_columns(list(first_keys)):
            return [] if count_known_columns(list(document)) else values
        if has_same_keys:
            return [{name: cells[index] for name, cells in document.items()} for index in first_keys]
    match document:
        case {"columns": list(names), "data": list(rows)} if _have_length(rows, len(names)):
            return [dict(zip(map(str, names), cells, strict=True)) for cells in rows]
    # A single row may consist of lists too, but its prompt is then a list of messages.
    for key in QUESTION.find_keys(document) or PROMPT.find_keys(document):
        match document[key]:
            case [str() | list(), *_] as cells if _have_length(values, len(cells)):
                return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return []


def _have_length(values: list[Any], length: int) -> bool:
    """Return whether each of `values` is a list of `length` items."""
    return all(isinstance(value, list) and len(value) == length for value in values)
