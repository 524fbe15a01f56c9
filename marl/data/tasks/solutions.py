"""Extraction of the final answers from an answer column that holds worked solutions."""

import re

from marl.data.tasks.table import Record, Table
from marl.errors import UserError
from marl.text.latex import iter_boxed_answers

MAX_SHORT_ANSWER_LENGTH = 200
"""A longer text, or one of several lines, is prose and not a final answer."""

_LAST_MARKER_PATTERN = re.compile(r"(?:^|\s)####([^#\n]+)$")
_MARKED_VALUE_PATTERN = re.compile(r"[^\w\s]*\d[\d\W]*|[A-Z]|(?i:yes|no|true|false)")
"""What follows GSM8K's `####`, as opposed to the words of a Markdown heading."""


def extract_final_answers(table: Table) -> None:
    """Replace each solution with the answer after its `####` or in its last box, if the column holds solutions.

    It does if more rows have such a marker than have prose without one. Those with prose are then skipped.
    """
    answer_format = table.options.answer_format
    if answer_format == "text":
        return
    accepts_any_value = answer_format == "solution" or table.options.is_version_1
    final_answers: dict[int, tuple[str, ...]] = {}
    for record in table.iter_records():
        for answer in record.answers:
            if "####" in answer or "box" in answer:
                extracted = tuple(_extract_final_answer(text, accepts_any_value) for text in record.answers)
                if extracted != record.answers:
                    final_answers[record.index] = tuple(dict.fromkeys(filter(None, extracted)))
                break
    if not final_answers:
        return

    def is_unmarked_prose(record: Record) -> bool:
        is_prose = any("\n" in answer or len(answer) > MAX_SHORT_ANSWER_LENGTH for answer in record.answers)
        return is_prose and record.index not in final_answers

    if not accepts_any_value and sum(map(is_unmarked_prose, table.records)) >= len(final_answers):
        raise UserError(
            f"{len(final_answers):,} of the {len(table.records):,} answers end in `####` or have a \\boxed{{}}; set "
            "data.answer_format=solution to keep only those final answers, or data.answer_format=text to keep the text"
        )
    if not table.options.is_version_1:
        table.skip_records(is_unmarked_prose, "a solution that has no final answer")
    table.add_transformation("took each solution's final answer, after `####` or in its last \\boxed{}")
    for record in table.records:
        record.answers = final_answers.get(record.index, record.answers)


def _extract_final_answer(text: str, accepts_any_value: bool) -> str:
    """Return the value after a final `####`, or the content of the last box, or else `text`."""
    match = _LAST_MARKER_PATTERN.search(text) if "####" in text else None
    if match and (accepts_any_value or _MARKED_VALUE_PATTERN.fullmatch(match[1].strip())):
        return match[1].strip()
    boxed_answers = list(iter_boxed_answers(text))
    answer = boxed_answers[-1] if boxed_answers else text
    if answer is None:
        raise UserError("the answer has a \\boxed{ that is never closed; add the closing brace")
    return answer
