"""The rows of one file while they are converted to tasks, and the record of how they were read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.data.columns import Column, Row, format_names, is_blank, normalize_name
from marl.data.readers.rows import CSV_SUFFIXES, get_table_suffix


@dataclass(frozen=True)
class ReadOptions:
    """The `data` settings that apply to one dataset."""

    question_column: str | None = None
    answer_column: str | None = None
    answer_format: str | None = None
    mapper: str | None = None
    reader_version: int = 2

    @property
    def is_version_1(self) -> bool:
        """Whether to omit the rules that would change the tasks of a run that release 0.1.0 stored."""
        return self.reader_version == 1


@dataclass(slots=True)
class Record:
    """A row, and the fields of its task that have been parsed so far."""

    row: Row
    location: str
    index: int
    """The row's index in its dataset, counting the skipped rows."""
    question: str = ""
    messages: Sequence[Row] = ()
    answer_cell: Any = None
    """The unparsed gold answer."""
    answers: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    is_labeled: bool = False
    has_text_prompt: bool = False


class Table:
    """The records of one file. Each step of the reader selects its columns from `keys`, and applies to all records."""

    def __init__(self, path: Path, records: list[Record], options: ReadOptions) -> None:
        self.path = path
        self.records = records
        self.options = options
        self.is_csv = get_table_suffix(path) in CSV_SUFFIXES
        key_tuples = dict.fromkeys(tuple(record.row) for record in records)
        self.keys = tuple(dict.fromkeys(key for keys in key_tuples for key in keys))
        """The keys that any row has."""
        self.location = ""
        """The location of the record that `iter_records` is yielding, for error messages."""
        self.used_keys: dict[str, dict[str, None]] = {}
        """The ordered set of the keys that each field of a task is read from, by the field's label."""
        self.transformations: dict[str, None] = {}
        """An ordered set of descriptions."""
        self.skipped: list[str] = []
        """A description of each set of skipped rows."""

    def iter_records(self) -> Iterator[Record]:
        """Yield each record, and keep `location` current. The caller must exhaust the iterator or raise."""
        for record in self.records:
            self.location = record.location
            yield record
        self.location = ""

    def read_cells(self, column: Column, keys: tuple[str, ...] | None = None) -> list[Any]:
        """Return each record's cell under `keys`, by default the file's names for `column`, and mark them as used."""
        keys = column.find_keys(self.keys) if keys is None else keys
        if not keys:
            return [None] * len(self.records)
        self.mark_used(column.label, *keys)
        if len(keys) == 1:
            return [record.row.get(keys[0]) for record in self.records]
        return [column.get_value(record.row, keys) for record in self.iter_records()]

    def read_named_cells(self, column: Column, name: str) -> list[Any]:
        """Return each record's cell under the user-specified `name`, and mark it as used for `column`."""
        matching_keys = (key for key in self.keys if normalize_name(key) == normalize_name(name))
        self.mark_used(column.label, name if name in self.keys else next(matching_keys, name))
        return [column.get_value_by_name(record.row, name) for record in self.iter_records()]

    def read_extra_info(self, label: str, key: str) -> list[Any]:
        """Return each record's cell under `key` in verl's `extra_info` object, and mark it as used for `label`."""
        objects = (record.row.get("extra_info") for record in self.records)
        cells = [extra_info.get(key) if isinstance(extra_info, dict) else None for extra_info in objects]
        if not all(map(is_blank, cells)):
            self.mark_used(label, f"extra_info.{key}")
        return cells

    def mark_used(self, label: str, *keys: str) -> None:
        self.used_keys.setdefault(label, {}).update(dict.fromkeys(keys))

    def add_transformation(self, description: str) -> None:
        self.transformations[description] = None

    def skip_records(self, predicate: Callable[[Record], Any], reason: str) -> None:
        """Remove the records that satisfy `predicate`. `reason` completes "rows with"."""
        kept_records: list[Record] = []
        skipped_records: list[Record] = []
        for record in self.records:
            (skipped_records if predicate(record) else kept_records).append(record)
        if skipped_records:
            count = format_count(len(skipped_records), "row")
            self.skipped.append(f"{count} with {reason} (first at {skipped_records[0].location})")
            self.records = kept_records

    def describe_layout(self) -> str:
        """Return the columns that were used, those that were not, and the transformations."""
        parts = [f"{label} from {format_names(list(keys))}" for label, keys in self.used_keys.items() if keys]
        used_keys = {key for keys in self.used_keys.values() for key in keys}
        if unused_keys := [key for key in self.keys if key and key not in used_keys]:
            parts.append(f"ignored except as task.metadata: {format_names(unused_keys)}")
        return "; ".join([*parts, *self.transformations])


def fill_blank_cells(cells: list[Any], read_fallback: Callable[[], list[Any]]) -> list[Any]:
    """Return `cells` with each blank one replaced by that of `read_fallback()`, which is called only if needed."""
    if not any(map(is_blank, cells)):
        return cells
    return [fallback if is_blank(cell) else cell for cell, fallback in zip(cells, read_fallback(), strict=True)]


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
