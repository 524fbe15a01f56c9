"""Reading of the options of multiple-choice questions, and listing of them in the question."""

import hashlib
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from marl.data.columns import ANSWER, QUESTION, Column, format_scalar, is_blank, normalize_name
from marl.data.tasks.answers import BEST_ANSWER, INCORRECT_ANSWERS
from marl.data.tasks.prompts import append_to_last_message, append_to_question
from marl.data.tasks.serialized import parse_list
from marl.data.tasks.table import Record, Table
from marl.errors import UserError
from marl.text.listed_options import parse_listed_options

LETTERS = tuple(string.ascii_uppercase)
CHOICES = Column("options", ("choices", "options", "answer_choices endings"))
_LABELS = Column("options", ("labels choice_labels option_labels",))
_OPTION_KEY_PATTERN = re.compile(r"(|option|choice|answer|op)([a-j])|(option|choice|mcanswer|sol|ending)(\d\d?)")
_DISTRACTOR_KEY_PATTERN = re.compile(r"(incorrectanswer|wronganswer|distractor)\d\d?")
_LETTER_ANSWER_PATTERN = re.compile(r"\(?([A-Z])\)?")


class Choices(NamedTuple):
    """The options of one question."""

    texts: Sequence[str] = ()
    labels: Sequence[str] = LETTERS
    """The names by which the dataset's answers refer to the options."""
    list_item_type: type[str | float] | None = None
    """The options' type if they are stored as a list. An integer answer then indexes strings, and equals a number."""


_NO_CHOICES = Choices()


def read_choices(table: Table) -> list[Choices]:
    """Return each record's options, from the first layout that the file's columns match, or [] if it has none."""
    is_version_1 = table.options.is_version_1
    keys = CHOICES.find_keys(table.keys)
    if keys and not (is_version_1 and normalize_name(keys[0]) not in ("choices", "options")):
        cells = zip(table.read_cells(CHOICES), table.read_cells(_LABELS), strict=True)
        return [_parse_choices(record, *pair, table) for record, pair in zip(table.iter_records(), cells, strict=True)]
    for key in QUESTION.find_keys(table.keys):
        if any(isinstance(record.row.get(key), dict) and "choices" in record.row[key] for record in table.records):
            table.mark_used(CHOICES.label, f"{key}.choices")  # ARC and CommonsenseQA
            return [
                _parse_choices(record, CHOICES.get_value_by_name(record.row, f"{key}.choices"), None, table)
                for record in table.iter_records()
            ]
    if option_keys := _find_option_keys(table):
        table.mark_used(CHOICES.label, *option_keys)
        return [Choices(_read_option_cells(record, option_keys)) for record in table.iter_records()]
    return [] if is_version_1 else _read_distractors(table) or _read_listed_options(table)


def list_options(record: Record) -> bool:
    """Append the lettered options of `record` to its question, unless it lists them. Return whether they were added."""
    lines = "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, record.options, strict=False))
    if record.question.endswith(lines) or parse_listed_options(record.question) == list(record.options):
        return False
    append_to_question(record, lines)
    if record.messages and not all(option in record.messages[-1]["content"] for option in record.options):
        append_to_last_message(record, lines)
    return True


def _parse_choices(record: Record, cell: Any, labels_cell: Any, table: Table) -> Choices:
    """Return the options in a list, in a mapping by label, or in ARC's objects with a label and a text."""
    match cell:
        case {"text": texts}:
            labels = parse_list(cell.get("label"))
        case dict():
            # Parquet gives every row the labels of all, as nulls.
            labels = [label for label, text in cell.items() if text is not None]
            texts = [cell[label] for label in labels]
        case [{"label": _}, *_] if all(isinstance(choice, dict) for choice in cell):
            labels = [format_scalar(choice.get("label")) for choice in cell]
            texts = cell
        case _:
            labels = parse_list(labels_cell)
            texts = cell
    options = parse_list(texts, keep_empty=True)
    if len(options) > len(LETTERS) and not table.options.is_version_1:
        raise UserError(f"{len(options)} options exceed the limit of {len(LETTERS)}; list them with data.mapper")
    if not 2 <= len(options) <= len(LETTERS):
        if isinstance(texts, str) and any(options) and any(answer.upper() in LETTERS for answer in record.answers):
            raise UserError(
                f'the options ({texts!r:.40}) are not a list; write them as ["one", "two"], or use data.mapper'
            )
        return _NO_CHOICES
    if options[0][:2] in ("A)", "A.", "A:", "(A") and not table.options.is_version_1:
        unlabeled_options = parse_listed_options("\n".join(option.replace("\n", " ") for option in options))
        options = unlabeled_options if len(unlabeled_options) == len(options) else options
    item_type = float if isinstance(texts, list) and isinstance(texts[0], int | float) else str
    return Choices(options, labels if len(labels) == len(options) else LETTERS, item_type)


def _find_option_keys(table: Table) -> list[str]:
    """Return the keys of a series of columns such as `A`, `option_a` or `Choice 1`, in order, or else []."""
    series: dict[str, dict[int, str]] = {}
    for key in table.keys:
        if match := _OPTION_KEY_PATTERN.fullmatch(normalize_name(key)):
            if table.options.is_version_1 and match[1] not in ("", "option", "choice"):
                continue
            index = ord(match[2]) - ord("a") if match[2] else int(match[4])
            series.setdefault(match[1] or match[3] or "", {})[index] = key
    for prefix, keys_by_index in series.items():
        has_letter_answer = any(answer in LETTERS for record in table.records for answer in record.answers)
        # Without a letter as the answer or a fourth column, `a` and `b` may be the operands of a sum.
        min_count = 2 if has_letter_answer or (prefix and not table.options.is_version_1) else 4
        indices = sorted(keys_by_index)
        if len(indices) >= min_count and indices[0] <= 1 and indices[-1] - indices[0] == len(indices) - 1:
            return [keys_by_index[index] for index in indices]
    return []


def _read_option_cells(record: Record, keys: list[str]) -> list[str]:
    """Return the cells under `keys` without the empty ones at the end, or [] if fewer than two remain."""
    options = [format_scalar(record.row.get(key)) for key in keys]
    while options and not options[-1]:
        options.pop()
    return options if len(options) > 1 else []


def _read_distractors(table: Table) -> list[Choices]:
    """Return the options of a file that stores the wrong answers beside the right one, as GPQA and SciQ do."""
    keys = [key for key in table.keys if _DISTRACTOR_KEY_PATTERN.fullmatch(normalize_name(key))]
    if not BEST_ANSWER.find_keys(table.keys):  # TruthfulQA's questions are open-ended.
        keys += INCORRECT_ANSWERS.find_keys(table.keys)
    if not keys or not table.used_keys.get(ANSWER.label):
        return []
    table.mark_used(CHOICES.label, *keys)
    choices = []
    for record in table.iter_records():
        cells = (record.row.get(key) for key in keys)
        distractors = (text for cell in cells if not is_blank(cell) for text in parse_list(cell))
        options = list(dict.fromkeys([*record.answers[:1], *distractors]))[: len(LETTERS)]
        listed_options = parse_listed_options(record.question)
        if not set(record.answers[:1]) & set(listed_options):
            table.add_transformation("shuffled the options by a hash of their text")
            listed_options = sorted(
                options, key=lambda text: hashlib.sha256(f"{record.question}{text}".encode()).digest()
            )
        # The answer is the text of an option, even if it looks like a letter or an index.
        choices.append(Choices(listed_options, listed_options) if len(options) > 1 else _NO_CHOICES)
    return choices


def _read_listed_options(table: Table) -> list[Choices]:
    """Return the options that each question lists itself, if its answer is the letter or the text of one."""
    choices = [_match_listed_options(record) if "\n" in record.question else _NO_CHOICES for record in table.records]
    return choices if any(choice.texts for choice in choices) else []


def _match_listed_options(record: Record) -> Choices:
    options = parse_listed_options(record.question) if record.answers else []
    if not options or not set(record.answers[1:]) <= set(options):
        return _NO_CHOICES
    match = _LETTER_ANSWER_PATTERN.fullmatch(record.answers[0])
    if match and match[1] in LETTERS[: len(options)]:
        return Choices(options)
    return Choices(options, options) if record.answers[0] in options else _NO_CHOICES
