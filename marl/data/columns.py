"""The column names that datasets use, and lookup of a column in a row."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from marl.errors import UserError
from marl.text.unicode import replace_surrogates

Row = dict[str, Any]

MAX_LISTED_NAMES = 20


@dataclass(frozen=True, eq=False)
class Column:
    """A logical column, such as the question, and the names under which datasets store it.

    Names match regardless of letter case, spaces and punctuation.
    """

    label: str
    """What error messages call the column."""
    name_tiers: tuple[str, ...]
    """Space-separated synonyms, in tiers of decreasing priority. Only the first tier that a row has is used."""
    setting: str = ""
    """The config key that overrides the column's name, if there is one."""

    @property
    def canonical_name(self) -> str:
        return self.name_tiers[0].split()[0]

    @cached_property
    def normalized_tiers(self) -> list[set[str]]:
        return [set(map(normalize_name, tier.split())) for tier in self.name_tiers]

    def find_keys(self, keys: Iterable[str]) -> tuple[str, ...]:
        """Return those of `keys`, such as the keys of a row, that name this column."""
        return _find_matching_keys(self, tuple(keys))

    def get_value(self, row: Row, keys: tuple[str, ...] | None = None) -> Any:
        """Return the column's value in `row`, or None. Raise UserError if two synonyms hold different values.

        `keys` are the synonyms to read. By default they are those that `row` has.
        """
        value = None
        for key in keys or _find_matching_keys(self, tuple(row)):
            cell = row.get(key)
            if is_blank(value):
                value = cell
                value_key = key
            elif not is_blank(cell) and cell not in (value, [value]) and [cell] != value:
                raise UserError(f"both {value_key!r} and {key!r} could be the {self.label} {self.format_hint(row)}")
        return value

    def require_value(self, row: Row) -> Any:
        """Return the column's value in `row`, which may be None. Raise UserError if `row` lacks the column."""
        value = self.get_value(row)
        if value is None and not self.find_keys(row):
            raise UserError(f"no {self.label} column {self.format_hint(row)}")
        return value

    def get_value_by_name(self, row: Row, name: str) -> Any:
        """Return the value under the user-specified `name`. A dotted name selects a field of a nested object."""
        value: Any = row
        for field in [name] if name in row else name.split("."):
            keys = list(value) if isinstance(value, dict) else []
            if field not in keys:
                matching_keys = [key for key in keys if normalize_name(key) == normalize_name(field)]
                if not matching_keys:
                    raise UserError(f"no column {name!r} {self.format_hint(row)}")
                field = matching_keys[0]
            value = value[field]
        return value

    def format_hint(self, keys: Iterable[str]) -> str:
        """Return the end of an error message: the `keys` that exist, and how to select this column."""
        key_list = " ".join(", ".join(keys).split())[:200] or "none"
        fix = f"choose one with {self.setting}=NAME" if self.setting else f"name one {self.canonical_name!r}"
        return f"(found: {key_list}); {fix}"


def apply_column_overrides(row: Row, overrides: dict[Column, str]) -> Row:
    """Return `row` with each user-specified column under its canonical name, and without that name's synonyms."""
    replaced_keys = {key for column in overrides for key in column.find_keys(row)}
    selected = {column.canonical_name: column.get_value_by_name(row, name) for column, name in overrides.items()}
    return {key: value for key, value in row.items() if key not in replaced_keys} | selected


QUESTION = Column(
    "question",
    ("question questions question_text question_stem", "query problem", "input instruction"),
    "data.question_column",
)
PROMPT = Column("question", ("prompt", "messages conversations"), "data.question_column")
ANSWER = Column(
    "answer",
    (
        "answers answer golden_answers golden_answer gold_answers gold_answer ground_truth ground_truths"
        " correct_answer final_answer expected_answer reference_answer possible_answers answer_text short_answers",
        "correct_answers answer_key answers_spans",
        "reward_model reward_spec",
        "gold gt gts target targets reference references",
        "solution output label",
        "completion response",
        "correct_choice correct_option correct_answer_num answer_index answer_idx correct cop",
    ),
    "data.answer_column",
)
ALIASES = Column("aliases", ("aliases answer_aliases",))
PREDICTION = Column("prediction", ("prediction predictions pred predicted_answer prediction_text model_answer",))
TASK_ID = Column("id", ("id", "question_id", "qid", "query_id", "uid", "example_id", "task_id", "unique_id"))
SOURCE = Column("source", ("data_source",))
TEXT = Column(
    "text",
    (
        "text passage passage_text paragraph paragraph_text body content",
        "contents",
        "ctxs",
        "context contexts",
        "paragraphs passages documents",
        "document abstract sentences positive_ctxs",
    ),
    "search.text_column",
)
TITLE = Column("title", ("title", "wikipedia_title", "heading"), "search.title_column")
PASSAGE_ID = Column("id", ("id", "passage_id", "pid", "doc_id"))


def count_known_columns(names: list[str]) -> int:
    """Return how many of the question, prompt, answer, prediction, text and title columns occur in `names`."""
    normalized_names = set(map(normalize_name, names))
    columns = (QUESTION, PROMPT, ANSWER, PREDICTION, TEXT, TITLE)
    return sum(any(tier & normalized_names for tier in column.normalized_tiers) for column in columns)


def format_names(names: Sequence[str]) -> str:
    """Return the first `MAX_LISTED_NAMES` of `names` in quotes, and the number of the others."""
    listed = ", ".join(f"{name[-80:]!r}" for name in names[:MAX_LISTED_NAMES])
    return listed if len(names) <= MAX_LISTED_NAMES else f"{listed} and {len(names) - MAX_LISTED_NAMES:,} more"


def is_blank(value: Any) -> bool:
    """Return whether a cell is empty: None, whitespace, or the NaN by which pandas marks a missing value."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def format_scalar(value: Any) -> str:
    """Return a cell's value as text: "18" for 18.0, "yes" for True, and "" for None or NaN.

    Raise UserError if `value` is a container or bytes.
    """
    if isinstance(value, str):
        return replace_surrogates(value).strip()
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, list | dict | tuple | bytes):
        raise UserError(f"expected a string or a number, found {value!r:.60}")
    return "" if value is None else str(value)


@lru_cache(maxsize=1024)
def _find_matching_keys(column: Column, keys: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `keys` that match the first tier of `column` that any of them matches."""
    for tier in column.normalized_tiers:
        if matching_keys := tuple(key for key in keys if normalize_name(key) in tier):
            return matching_keys
    return ()


@lru_cache(maxsize=2**14)
def normalize_name(name: str) -> str:
    """Return a column name in lowercase, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())
