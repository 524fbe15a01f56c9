"""Reading of tasks and predictions from files. Each file gets one layout, which is decided from all of its rows."""

import contextlib
import functools
import gc
import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from marl.data.columns import ANSWER, PREDICTION, QUESTION, SOURCE, TASK_ID, Row, format_scalar
from marl.data.readers.paths import expand_glob
from marl.data.readers.rows import iter_rows
from marl.data.tasks import dataset_formats, prompts
from marl.data.tasks.answers import read_answers
from marl.data.tasks.gold_columns import find_gold_columns
from marl.data.tasks.mapper import apply_mapper
from marl.data.tasks.multiple_choice import read_multiple_choice
from marl.data.tasks.table import ReadOptions, Record, Table, fill_blank_cells, format_count
from marl.errors import UserError
from marl.records import Task

METADATA_KEY = "task_metadata"
"""The column in which `format_task_row` stores a task's metadata."""

_DEFAULT_OPTIONS = ReadOptions()
_logger = logging.getLogger("marl")


def read_tasks(
    path: Path | list[Path],
    options: ReadOptions = _DEFAULT_OPTIONS,
    source: str = "",
    report_layout: Callable[[str], None] = _logger.info,
) -> list[Task]:
    """Return the tasks of a file, a glob or a list of files in order, and log a warning for the rows that are skipped.

    A task without an id gets its zero-based row index.

    Args:
        source: The tasks' source. If it is empty, they take theirs from verl's `data_source` column, if there is one.
        report_layout: Receives a description of each distinct layout.
    """
    files = path if isinstance(path, list) else expand_glob(path)
    tasks: list[Task] = []
    task_counts = Counter[str]()
    file_counts = Counter[str]()
    row_indices = itertools.count()
    for file in files:
        with _open_table(file, options, row_indices) as table:
            if options.mapper:
                file_tasks = _build_mapped_tasks(table, options.mapper, source)
                layout = f"converted by {Path(options.mapper).name}"
            else:
                dataset_formats.skip_rows_with_media(table)
                _parse_table(table, may_be_seeds=True)
                file_tasks = _build_tasks(table, source)
                layout = table.describe_layout()
        tasks += file_tasks
        task_counts[layout] += len(file_tasks)
        file_counts[layout] += 1
    for layout, task_count in task_counts.items():
        file_count = f" in {format_count(file_counts[layout], 'file')}" if len(files) > 1 else ""
        report_layout(f"{format_count(task_count, 'task')}{file_count}: {layout}")
    return tasks


def read_predictions(path: Path) -> list[tuple[str, Task]]:
    """Return each row's prediction with the task to score it against. The question column is optional."""
    results: list[tuple[str, Task]] = []
    row_indices = itertools.count()
    try:
        for file in expand_glob(path):
            with _open_table(file, _DEFAULT_OPTIONS, row_indices) as table:
                if not PREDICTION.find_keys(table.keys):
                    raise UserError(f"no prediction column {PREDICTION.format_hint(table.keys)}")
                _parse_table(table, may_be_seeds=False)
                if not any(record.is_labeled or record.answer_cell for record in table.records):
                    raise UserError(f"no answer column {ANSWER.format_hint(table.keys)}")
                cells = zip(table.iter_records(), table.read_cells(PREDICTION), strict=True)
                predictions = [format_scalar(cell) for _, cell in cells]
                results += zip(predictions, _build_tasks(table, source=""), strict=True)
    except UserError as error:
        # `marl score` has no column settings, so the hint must not suggest one.
        message = re.sub(r"choose one with data\.(\w+)_column=NAME", r"keep one, named '\1'", str(error))
        raise UserError(message) from None
    return results


def format_task_row(task: Task) -> Row:
    """Return a row that `read_tasks` reads as `task`."""
    row: Row = {"id": task.id, "question": task.question} if task.question else {"id": task.id}
    if task.is_labeled:
        row["answers"] = task.answers
    prompt: Any = task.messages
    if task.has_text_prompt and len(prompt) == 1 and task.question in prompt[0]["content"]:
        prompt = prompt[0]["content"]
    optional_cells = {"options": task.options, "prompt": prompt, METADATA_KEY: task.metadata}
    return row | {key: cell for key, cell in optional_cells.items() if cell} | {"data_source": task.source}


@contextlib.contextmanager
def _open_table(path: Path, options: ReadOptions, row_indices: Iterator[int]) -> Iterator[Table]:
    """Yield the rows of `path` as a table. A UserError in the block is raised again with its file and location."""
    # Rows have no reference cycles, and the collector would traverse the growing lists repeatedly.
    with _disable_garbage_collection():
        records = []
        for location, row in iter_rows(path):
            if ("qas" in row or "paragraphs" in row) and not options.mapper:
                records += [Record(child, location, next(row_indices)) for child in _flatten_squad_row(row)]
            else:
                records.append(Record(row, location, next(row_indices)))
        if not records:
            raise UserError(f"{path}: the file is empty: it has no questions")
        table = Table(path, records, options)
        try:
            if options.is_version_1:
                table.add_transformation("data.reader_version=1 leaves out chat prompts and metadata")
            elif table.is_csv:
                _reject_short_rows(table)
            yield table
        except (UserError, RecursionError) as error:
            message = error if isinstance(error, UserError) else "the row is nested too deeply"
            raise UserError(": ".join(filter(None, (str(path), table.location, str(message))))) from None
    if not table.records:
        raise UserError(f"{path}: no task remains after skipping {'; '.join(table.skipped)}")
    if table.skipped:
        _logger.warning("%s: skipped %s", path, "; ".join(table.skipped))


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _flatten_squad_row(row: Row) -> Iterator[Row]:
    """Yield the question rows of a SQuAD article or paragraph, or `row` itself if it is a question row."""
    children = row.get("qas", row.get("paragraphs"))
    if (
        isinstance(children, list)
        and all(isinstance(child, dict) for child in children)
        and not QUESTION.find_keys(row)
    ):
        for child in children:
            yield from _flatten_squad_row(child)
    else:
        yield row


def _reject_short_rows(table: Table) -> None:
    """Raise UserError for a CSV row with fewer cells than another, since its cells may be in the wrong columns."""
    named_keys = [key for key in table.keys if key]
    for record in table.iter_records():
        if named_keys and named_keys[-1] not in record.row:
            raise UserError(f"{len(record.row)} cells for {len(named_keys)} columns; add the missing delimiters")


def _parse_table(table: Table, may_be_seeds: bool) -> None:
    """Set the fields of every record. With `may_be_seeds`, either all rows have a question or none has."""
    dataset_formats.decrypt_rows(table)
    prompts.read_prompts(table)
    is_seed_file = may_be_seeds and not table.used_keys.get(QUESTION.label)
    if is_seed_file:
        table.add_transformation("no question, so each row only seeds an environment")
    elif may_be_seeds:
        for record in table.iter_records():
            if not record.question and not record.messages:
                raise UserError("the question is empty; fill it, or skip the row with data.mapper")
    if not dataset_formats.read_unit_tests(table):
        read_answers(table, is_seed_file)
        if not is_seed_file:
            read_multiple_choice(table)
        if not table.options.is_version_1:
            _compose_accents(table)
    if not table.options.is_version_1:
        prompts.add_system_and_history(table)


def _compose_accents(table: Table) -> None:
    """Convert questions and answers to NFC, in which models write, from the decomposed form that macOS may save."""
    compose = functools.partial(unicodedata.normalize, "NFC")
    for record in table.records:
        if not (record.question.isascii() and all(map(str.isascii, record.answers))):
            record.question = compose(record.question)
            record.answers = tuple(map(compose, record.answers))
            record.options = tuple(map(compose, record.options))


def _build_tasks(table: Table, source: str) -> list[Task]:
    """Return the task of each parsed record. The row, without the column of its prompt, becomes its metadata."""
    id_cells = fill_blank_cells(table.read_cells(TASK_ID), lambda: table.read_extra_info(TASK_ID.label, "index"))
    source_cells = [source] * len(table.records) if source else table.read_cells(SOURCE)
    if table.options.is_version_1:
        metadata: list[Row] = [{} for _ in table.records]
        for record in table.records:
            record.messages = ()
    elif METADATA_KEY in table.keys:
        metadata = [dict(record.row.get(METADATA_KEY) or {}) for record in table.records]
    else:
        metadata = [record.row for record in table.records]
        for key in list(table.used_keys.get("prompt") or table.used_keys.get(QUESTION.label) or ())[:1]:
            for row in metadata:
                row.pop(key, None)
    return _assemble_tasks(table, id_cells, source_cells, metadata)


def _build_mapped_tasks(table: Table, mapper: str, source: str) -> list[Task]:
    """Return the task of each row that the mapper keeps. The metadata is the row unless the mapper returns its own."""
    results = apply_mapper(table, mapper)
    id_cells = [fields.get("id") for fields in results]
    source_cells = [source or fields.get("source") for fields in results]
    metadata = [dict(fields.get("metadata", record.row)) for record, fields in zip(table.records, results, strict=True)]
    is_metadata_explicit = all("metadata" in fields for fields in results)
    return _assemble_tasks(table, id_cells, source_cells, metadata, is_metadata_explicit)


def _assemble_tasks(
    table: Table, id_cells: list[Any], source_cells: list[Any], metadata: list[Row], is_metadata_explicit: bool = False
) -> list[Task]:
    """Return a task for each record and its cells."""
    gold_columns = find_gold_columns(table, metadata, by_name_only=is_metadata_explicit)
    return [
        Task(
            id=format_scalar(id_cell) or str(record.index),
            question=record.question,
            answers=record.answers,
            source=format_scalar(source_cell),
            messages=list(record.messages),
            options=record.options,
            metadata=row,
            gold_columns=gold_columns,
            is_labeled=record.is_labeled,
            has_text_prompt=record.has_text_prompt,
        )
        for record, id_cell, source_cell, row in zip(
            table.iter_records(), id_cells, source_cells, metadata, strict=True
        )
    ]
