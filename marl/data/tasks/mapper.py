"""Conversion of rows to tasks by the user's `data.mapper`, in place of the detection of a layout."""

from collections.abc import Callable, Mapping
from typing import Any

from marl.data.columns import Row, format_scalar
from marl.data.tasks.messages import get_last_user_text, parse_messages
from marl.data.tasks.multiple_choice import set_options
from marl.data.tasks.options import LETTERS, Choices
from marl.data.tasks.table import Record, Table
from marl.errors import UserError, suggest_name
from marl.plugins.loader import import_object

MAPPER_FIELDS = ("id", "question", "answers", "messages", "options", "metadata", "source")


def apply_mapper(table: Table, import_path: str) -> list[Mapping[str, Any]]:
    """Set each record's fields from the mapper's result, and return the results of the rows that it keeps."""
    mapper: Callable[[Row], Any] = import_object(import_path, "data.mapper")
    if not callable(mapper):
        raise UserError(f"data.mapper={import_path} must be a function of one row")
    results = {}
    for record in table.iter_records():
        try:
            fields = mapper(dict(record.row))
        except Exception as error:
            error.add_note(f"Raised by data.mapper on {table.path}, {record.location}.")
            raise
        if fields is not None:
            _set_fields(record, fields)
            results[record.index] = fields
    table.skip_records(lambda record: record.index not in results, "None from data.mapper")
    return list(results.values())


def _set_fields(record: Record, fields: Any) -> None:
    """Validate the result of the mapper, and copy it to `record`."""
    if not isinstance(fields, Mapping):
        raise UserError(f"data.mapper must return a dict with some of {', '.join(MAPPER_FIELDS)}, not {fields!r:.60}")
    for name in fields.keys() - MAPPER_FIELDS:
        hint = suggest_name(str(name), MAPPER_FIELDS) or " Put other values under `metadata`."
        raise UserError(f"data.mapper returned {name!r}, which is not one of {', '.join(MAPPER_FIELDS)}.{hint}")
    if not isinstance(fields.get("metadata", {}), Mapping):
        raise UserError(f"data.mapper must return a dict as `metadata`, not {fields['metadata']!r:.60}")
    if fields.get("messages"):
        record.messages = parse_messages(_convert_to_list(fields["messages"]))
    record.question = format_scalar(fields.get("question")) or get_last_user_text(record.messages).strip()
    if fields.get("answers") is not None:
        record.answers = tuple(dict.fromkeys(map(format_scalar, _convert_to_list(fields["answers"]))))
        record.is_labeled = True
        if "" in record.answers:
            raise UserError("data.mapper returned an empty answer; return None to skip the row, or [] if none is right")
    if fields.get("options"):
        options = [format_scalar(option) for option in _convert_to_list(fields["options"])]
        if not 2 <= len(options) <= len(LETTERS):
            raise UserError(f"data.mapper must return 2 to {len(LETTERS)} `options`, not {len(options)}")
        set_options(record, Choices(options))


def _convert_to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
