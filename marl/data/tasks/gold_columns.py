"""Detection of the columns that hold a gold answer or its solution, which workflows must not see."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from marl.data.columns import ANSWER, Row, format_scalar, is_blank, normalize_name
from marl.data.tasks.options import CHOICES
from marl.data.tasks.table import ReadOptions, Record, Table
from marl.records import ColumnPath

MAX_COMPARED_ROWS = 200

_GOLD_WORD_PATTERN = re.compile(
    r"answer|solution|ground_?truth|rationale|explanation|correct|distractor|alias|decomposition|supporting|reward_?"
    r"(?:model|spec)|(?:^|_)(?:is_?)?(?:gold|golden|gt|gts|ans|cot|expected)(?:_|$)"
)
_FORMAT_SUFFIX_PATTERN = re.compile(r"_(?:type|format|unit)$")
"""A column such as `answer_format` describes the answer without giving it."""
_OUTPUT_NAME_PATTERN = re.compile(
    r"(?:mc\d)?targets?|targetscores|labels?|references?|outputs?|completions?|responses?|generations?|chosen|rejected"
    r"|messages|conversations|reasoning|thinking|trajectory|proof|steps|equation|(?:linear|annotated)?formula|program"
    r"|code|(?:test)?patch|(?:challenge|private|hidden|unit)?test(?:s|list|cases)?|inputoutput|evidences?|support|cop|exp"
)
"""Whole names that mean the gold output. In the seed of an environment, `_SEED_PARAMETER_NAMES` do not."""
_SERIALIZED_KEY_PATTERN = re.compile(r"""["'](\w+)["']: ?""")
_SEED_PARAMETER_NAMES = ("target", "targets", "steps")


def find_gold_columns(table: Table, metadata: Sequence[Row], by_name_only: bool = False) -> frozenset[ColumnPath]:
    """Return the paths in `metadata`, which has one row for each record, of the columns that give away an answer.

    Such a column was read as the answer, has a name like `solution`, or ends with the gold answer in most of the rows
    that fill it. With `by_name_only`, only a name that can mean nothing else counts.
    """
    is_seed_file = not any(record.question for record in table.records)
    answer_names = {normalize_name(key) for key in table.used_keys.get(ANSWER.label, ())}
    option_keys = table.used_keys.get(CHOICES.label, ())

    def iter_gold_paths(path: ColumnPath, owners: Sequence[Record], objects: Sequence[Row]) -> Iterator[ColumnPath]:
        for key in set().union(*objects):
            hides_outputs = not by_name_only and not (is_seed_file and key in _SEED_PARAMETER_NAMES)
            if _is_gold_name(str(key), hides_outputs) or normalize_name(f"{path}{key}") in answer_names:
                yield (*path, key)
                continue
            cells = [row.get(key) for row in objects]
            is_gold_content = not by_name_only and key not in option_keys and _is_gold_content(owners, cells)
            if is_gold_content or _has_serialized_gold_key(cells):
                yield (*path, key)
            elif not {list, dict}.isdisjoint(map(type, cells)):
                pairs = zip(owners, cells, strict=True)
                nested = [(owner, item) for owner, cell in pairs for item in _iter_objects(cell)]
                yield from iter_gold_paths((*path, key), [owner for owner, _ in nested], [item for _, item in nested])

    return frozenset(iter_gold_paths((), table.records, metadata))


def find_row_gold_columns(question: str, metadata: Row) -> frozenset[ColumnPath]:
    """Return the gold columns of one row that is not from a file. Only names count: a value can match by chance."""
    table = Table(Path("metadata.json"), [Record(metadata, "", 0, question)], ReadOptions())
    return find_gold_columns(table, [metadata])


@lru_cache(maxsize=2**12)
def _is_gold_name(name: str, hides_outputs: bool) -> bool:
    snake_case_name = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _GOLD_WORD_PATTERN.search(snake_case_name):
        return not _FORMAT_SUFFIX_PATTERN.search(snake_case_name)
    return hides_outputs and bool(_OUTPUT_NAME_PATTERN.fullmatch(normalize_name(name)))


def _has_serialized_gold_key(cells: Sequence[Any]) -> bool:
    """Return whether a sampled cell is an object written as text, as in a CSV file, that has a key like `answer`."""
    sample = cells[:: len(cells) // MAX_COMPARED_ROWS + 1]
    texts = [cell for cell in sample if isinstance(cell, str) and cell.startswith(("{", "[{"))]
    return any(_is_gold_name(key, False) for text in texts for key in _SERIALIZED_KEY_PATTERN.findall(text))


def _is_gold_content(records: Sequence[Record], cells: Sequence[Any]) -> bool:
    """Return whether most of an evenly spaced sample of the filled `cells` end with their record's answer."""
    filled_indices = [index for index, cell in enumerate(cells) if cell is not None and cell != ""]
    sample = filled_indices[:: len(filled_indices) // MAX_COMPARED_ROWS + 1]
    return 2 * sum(_ends_with_answer(cells[index], records[index]) for index in sample) > len(sample)


def _ends_with_answer(cell: Any, record: Record) -> bool:
    """Return whether `cell`, or its last item, is an answer of `record` or a text that concludes with one."""
    if isinstance(cell, list) and cell and len(cell) != len(record.options):
        cell = cell[-1]
    if isinstance(cell, list | dict | tuple | bytes) or is_blank(cell):
        return False
    text = format_scalar(cell)
    if text in record.answers:
        return True
    conclusions = (text, text.rstrip(".$ "), text.rstrip(".$ ").removesuffix("}"))
    return text not in record.question and any(
        conclusion.endswith(answer) and conclusion[-len(answer) - 1 :][:1] in " \n{$>=("
        for answer in record.answers
        for conclusion in conclusions
    )


def _iter_objects(cell: Any) -> Iterator[Row]:
    """Yield `cell` if it is an object, or the objects in it if it is a list."""
    if isinstance(cell, dict):
        yield cell
    elif isinstance(cell, list):
        for item in cell:
            if isinstance(item, dict | list):
                yield from _iter_objects(item)
