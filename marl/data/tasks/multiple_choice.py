"""Resolution of the answers of multiple-choice questions to their options."""

import re
from collections.abc import Callable, Sequence

from marl.data.columns import Column
from marl.data.tasks.options import LETTERS, Choices, list_options, read_choices
from marl.data.tasks.prompts import prepend_column
from marl.data.tasks.table import Record, Table
from marl.errors import UserError

MIN_ROWS_TO_EXPECT_ZERO = 30
"""Among this many zero-based indices, one is almost certainly 0."""

_PASSAGE = Column("question", ("context", "passage flores_passage", "article story"))
_LETTER_PATTERN = re.compile(r"\(?([A-Za-z])(?:[).:]\s*(.*))?", re.DOTALL)

OptionFinder = Callable[[str, Choices], int | None]
"""Return the index of the option that an answer refers to, or None if there is none."""


def read_multiple_choice(table: Table) -> None:
    """Set the `options` of each record that has some, list them in its question, and make its letters the answers."""
    all_choices = read_choices(table)
    questions = [
        (record, choices)
        for record, choices in zip(table.records, all_choices, strict=False)
        if choices.texts and record.is_labeled
    ]
    answer_format = _decide_answer_format(table, questions)
    find_option, description = _ANSWER_FORMATS[answer_format]
    if questions:
        table.add_transformation(f"each answer is {description}")
    for record, choices in zip(table.iter_records() if all_choices else (), all_choices, strict=True):
        if choices.texts and set_options(record, choices, find_option, description):
            table.add_transformation("listed the options after the question")
    if questions and not table.options.is_version_1 and not table.options.question_column:
        prepend_column(table, _PASSAGE, "\n\n")


def find_option_by_label(answer: str, choices: Choices) -> int | None:
    """Return the index of the option whose label, text or letter is `answer`. A letter may be written as `(b)`."""
    if answer in choices.labels[: len(choices.texts)]:
        return choices.labels.index(answer)
    if answer in choices.texts:
        return choices.texts.index(answer)
    if match := _LETTER_PATTERN.fullmatch(answer):
        index = LETTERS.index(match[1].upper())
        if index < len(choices.texts) and match[2] in (None, "", choices.texts[index]):
            return index
    return None


def set_options(
    record: Record, choices: Choices, find_option: OptionFinder = find_option_by_label, description: str = ""
) -> bool:
    """Set the options of `record`, and replace its answers by the letters and texts of the options that they name.

    Return whether the options were appended to the question. `description` says what `find_option` accepts.
    """
    if record.is_labeled and not record.answers:
        raise UserError("the question has options but no answer; if another column has it, set data.answer_column")
    record.options = tuple(choices.texts)
    letters = LETTERS[: len(record.options)]
    accepted_answers = []
    for answer in record.answers:
        index = find_option(answer, choices)
        if index is None:
            expected = description or _ANSWER_FORMATS["label"][1]
            raise UserError(f"the answer {answer!r:.40} is not {expected}; correct it, or convert it with data.mapper")
        accepted_answers.append(letters[index])
        if record.options[index].upper() not in letters:  # A text such as "B" would reward a wrong option's letter.
            accepted_answers.append(record.options[index])
    record.answers = tuple(dict.fromkeys(filter(None, accepted_answers)))
    return list_options(record)


def _find_option_by_text(answer: str, choices: Choices) -> int | None:
    texts = (text for text in (answer, answer.removesuffix(".0"), f"{answer}.0") if text in choices.texts)
    return next(map(choices.texts.index, texts), None)


def _find_option_by_number(answer: str, choices: Choices, first_number: int) -> int | None:
    digits = answer.removesuffix(".0")
    index = int(digits) - first_number if digits.isascii() and digits.isdigit() and len(digits) <= 2 else -1
    return index if 0 <= index < len(choices.texts) else None


_ANSWER_FORMATS: dict[str, tuple[OptionFinder, str]] = {
    "zero_based": (lambda answer, choices: _find_option_by_number(answer, choices, 0), "an option's index from 0"),
    "text": (_find_option_by_text, "an option's text"),
    "one_based": (lambda answer, choices: _find_option_by_number(answer, choices, 1), "an option's number from 1"),
    "label": (find_option_by_label, "an option's label or text"),
}


def _decide_answer_format(table: Table, questions: Sequence[tuple[Record, Choices]]) -> str:
    """Return the key of `_ANSWER_FORMATS` that fits every answer. Raise UserError if several fit and disagree."""
    if table.options.answer_format in _ANSWER_FORMATS:
        return table.options.answer_format
    answers = [(answer, choices) for record, choices in questions for answer in record.answers]
    if all(answer in choices.labels[: len(choices.texts)] for answer, choices in answers):
        return "label"
    if not all(answer.removesuffix(".0").isdigit() for answer, _ in answers):
        return "text" if all(answer in choices.texts for answer, choices in answers) else "label"

    indices = {
        name: [find_option(answer, choices) for answer, choices in answers]
        for name, (find_option, _) in _ANSWER_FORMATS.items()
        if name != "label"
    }
    fitting_names = [name for name in indices if None not in indices[name]]
    if not fitting_names:  # The error is raised at the first row that the closest format does not fit.
        return min(indices, key=lambda name: indices[name].count(None))
    if all(indices[name] == indices[fitting_names[0]] for name in fitting_names):
        return fitting_names[0]
    if all(_has_integer_answer(record) for record, _ in questions):
        is_plausible = 0 in indices["zero_based"] or len(answers) < MIN_ROWS_TO_EXPECT_ZERO
        if all(choices.list_item_type is str for _, choices in questions) and is_plausible:
            return fitting_names[0]
        if "text" in fitting_names and all(choices.list_item_type is float for _, choices in questions):
            return "text"
    if table.options.is_version_1:
        return fitting_names[0]
    alternatives = " or ".join(f"{name} for {_ANSWER_FORMATS[name][1]}" for name in fitting_names)
    raise UserError(f"the answers, such as {answers[0][0]!r}, are ambiguous; set data.answer_format to {alternatives}")


def _has_integer_answer(record: Record) -> bool:
    cells = record.answer_cell if isinstance(record.answer_cell, list) else [record.answer_cell]
    return all(type(cell) is int for cell in cells)
