"""Reading of gold answers, in the many representations that datasets use, as tuples of strings."""

import json
import re
from typing import Any

from marl.data.columns import ALIASES, ANSWER, Column, format_scalar, is_blank, normalize_name
from marl.data.tasks.serialized import is_serialized_list, parse_list, reject_serialized_object
from marl.data.tasks.solutions import extract_final_answers
from marl.data.tasks.table import Table, fill_blank_cells
from marl.errors import UserError

BEST_ANSWER = Column("answer", ("best_answer",))
INCORRECT_ANSWERS = Column("options", ("incorrect_answers",))
_NESTED_ANSWER = Column(
    "answer", ("text", "value", "ground_truth", "target", "answer answers", "spans", "aliases", "content")
)
"""The field that holds the answer when the answer column is an object."""
_FALLBACK_ANSWER = Column("answer", ("reward_model reward_spec", "solution"), ANSWER.setting)
"""Read if the answer column is empty: a table that merges datasets has all their columns, and each row fills some."""
_SEED_ANSWER = Column("answer", ANSWER.name_tiers[:3], ANSWER.setting)
"""The answer of a row without a question. A name such as `target` is then a parameter of the environment."""

_INTEGRAL_FLOAT_PATTERN = re.compile(r"-?[0-9]+\.0")
_MARKUP_PATTERN = re.compile(r"[\[{<]")
"""A string without any of these characters is a single answer, and needs no parsing."""
_ANSWER_SEPARATOR = "<|answer_split|>"
_TRUE_VALUES = (True, "True", "true", "TRUE")
_FALSE_VALUES = (False, "False", "false", "FALSE")
_MS_MARCO_NO_ANSWER = "No Answer Present."
_TRIVIAQA_WITHHELD_ANSWER = "<unk>"


class _UnknownObjectError(Exception):
    """An answer is an object without a known field, such as the arguments of a custom reward."""


def read_answers(table: Table, is_seed_file: bool) -> None:
    """Set each record's `answers` and `is_labeled`, and skip the rows whose answer is missing.

    `is_seed_file` says that the rows have no question, and only seed an environment.
    """
    _read_answer_cells(table, _SEED_ANSWER if is_seed_file else ANSWER)
    if not table.options.is_version_1:
        if all(is_blank(record.answer_cell) for record in table.records):
            table.add_transformation("no gold answers")
            return
        table.skip_records(lambda record: is_blank(record.answer_cell), "an empty answer")
    lists_are_alternatives = _decide_list_format(table)
    for record, aliases in zip(table.iter_records(), table.read_cells(ALIASES), strict=True):
        try:
            record.answers = _parse_answers(record.answer_cell, aliases, lists_are_alternatives, table)
            record.is_labeled = True
        except _UnknownObjectError:
            table.add_transformation("answers that are objects are left to a custom reward")
    extract_final_answers(table)


def _read_answer_cells(table: Table, column: Column) -> None:
    """Set each record's `answer_cell`, to [] if the row is marked as unanswerable."""
    if name := table.options.answer_column:
        cells = table.read_named_cells(column, name)
    elif keys := column.find_keys(table.keys):
        fallback_keys = _FALLBACK_ANSWER.find_keys(table.keys)
        cells = fill_blank_cells(table.read_cells(column, keys), lambda: table.read_cells(column, fallback_keys))
    else:
        cells = [record.answer_cell for record in table.records]
        if not all(map(is_blank, cells)):
            table.add_transformation("the answer is the chat's final assistant message")
    if BEST_ANSWER.find_keys(table.keys) and INCORRECT_ANSWERS.find_keys(table.keys):
        best_answers = table.read_cells(column, BEST_ANSWER.find_keys(table.keys))
        cells = list(map(_merge_truthfulqa_answers, best_answers, cells))
    for record, cell in zip(table.records, cells, strict=True):
        record.answer_cell = cell
    for key, values in (("is_impossible", _TRUE_VALUES), ("answerable", _FALSE_VALUES)):
        if key in table.keys:
            table.mark_used("unanswerable", key)
            for record in table.records:
                if record.row.get(key) in values:
                    record.answer_cell = []


def _merge_truthfulqa_answers(best_answer: Any, correct_answers: Any) -> list[Any]:
    """Return both in one list. TruthfulQA's CSV file joins the correct answers with semicolons."""
    if isinstance(correct_answers, str) and correct_answers != best_answer and not is_serialized_list(correct_answers):
        correct_answers = correct_answers.split(";")
    return [best_answer, *parse_list(correct_answers)]


def _decide_list_format(table: Table) -> bool:
    """Return whether a list in the answer column holds alternative answers, as opposed to being the answer.

    Raise UserError if the file does not show which.
    """
    if table.options.is_version_1 or table.options.answer_format in ("text", "alternatives"):
        return table.options.answer_format != "text"
    names = list(table.used_keys.get(ANSWER.label, ()))
    if any(normalize_name(name).endswith("s") for name in names):
        return True
    cells = [_unwrap_ground_truth(record.answer_cell) for record in table.records if record.answer_cell != []]
    lists = [cell for cell in cells if isinstance(cell, list)]
    serialized_count = sum(map(is_serialized_list, cells))
    if not lists and serialized_count < max(len(cells), 1):
        return False
    if not lists and (table.is_csv or len(cells) == 1):
        return table.is_csv  # A CSV file has no other way to store a list, and any other format does.
    long_lists = [cell for cell in lists if len(cell) > 1]
    has_only_text = all(isinstance(item, str | dict) for cell in long_lists for item in cell)
    if lists and has_only_text and (len(lists) == len(cells) or not long_lists):
        return True
    example = next(iter(long_lists), cells[0])
    raise UserError(
        f"the list {example!r:.60} could be one answer or several; "
        "set data.answer_format=text for one answer, or data.answer_format=alternatives if each item is accepted"
    )


def _unwrap_ground_truth(cell: Any) -> Any:
    """Return the `ground_truth` of verl's `reward_model` object if it is text, and any other cell unchanged."""
    return cell["ground_truth"] if isinstance(cell, dict) and isinstance(cell.get("ground_truth"), str) else cell


def _parse_answers(cell: Any, aliases: Any, lists_are_alternatives: bool, table: Table) -> tuple[str, ...]:
    """Return the distinct accepted answers in a cell, in order."""
    answers: dict[str, None] = {}  # An ordered set.
    if isinstance(cell, list) and cell and not lists_are_alternatives:
        answers[json.dumps(cell, ensure_ascii=False, default=str)] = None
    else:
        _collect_answers(cell, answers, lists_are_alternatives, table)
    if isinstance(cell, str) and cell.endswith(".0") and not aliases and _INTEGRAL_FLOAT_PATTERN.fullmatch(cell):
        # The cell "18.0" may be an integer saved as a float, or a version number. Both forms are accepted.
        answers[cell.removesuffix(".0")] = None
    if aliases and cell != []:
        _collect_answers(aliases, answers, True, table)
    answers.pop("", None)
    answers.pop(_MS_MARCO_NO_ANSWER, None)
    if _TRIVIAQA_WITHHELD_ANSWER in answers:
        del answers[_TRIVIAQA_WITHHELD_ANSWER]
        if not answers:
            raise UserError(
                f"the answer is withheld ({_TRIVIAQA_WITHHELD_ANSWER}), as in TriviaQA's test split; "
                "use a split with answers"
            )
    if len(answers) > 1 and not isinstance(cell, str):
        table.add_transformation("each item of a list is an accepted answer")
    return tuple(answers)


def _collect_answers(value: Any, answers: dict[str, None], parses_lists: bool, table: Table) -> None:
    """Add the answers in `value`, which may be nested in lists and objects, to the keys of `answers`."""
    if isinstance(value, str) and value.isascii() and not _MARKUP_PATTERN.search(value):
        answers[value.strip()] = None
    elif isinstance(value, list):
        for item in value:
            _collect_answers(item, answers, parses_lists and table.options.is_version_1, table)
    elif isinstance(value, dict):
        # Some outputs in KILT have a provenance and no answer.
        if not _NESTED_ANSWER.find_keys(value) and "provenance" not in value:
            raise _UnknownObjectError
        _collect_answers(_NESTED_ANSWER.get_value(value), answers, parses_lists, table)
        _collect_answers(ALIASES.get_value(value), answers, True, table)
    else:
        text = format_scalar(value)
        if parses_lists and is_serialized_list(text):
            table.add_transformation("each item of a list is an accepted answer")
            answers.update(dict.fromkeys(parse_list(text)))
        elif _ANSWER_SEPARATOR in text:
            table.add_transformation(f"split answers at {_ANSWER_SEPARATOR}")
            answers.update(dict.fromkeys(map(str.strip, text.split(_ANSWER_SEPARATOR))))
        else:
            if table.is_csv and table.options.answer_format != "text":
                reject_serialized_object(text, "answer")
            answers[text] = None
