"""Readers of CSV, TSV and Parquet files. Each yields pairs of a location, such as "line 3", and a row."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

from marl.data.columns import Row, count_known_columns
from marl.errors import UserError

DELIMITERS = ",\t;|"
HEADER_SEARCH_LINES = 50
MAX_CELL_LENGTH = 2**26
HEADERLESS_FORMATS = {
    r"[^\t]+\t\"?\[.*\]\"?\s*": ["question", "answers"],  # DPR's questions
    r"\d+\t\S[^\t]*": ["id", "text"],  # MS MARCO's passages
}
"""For each TSV dataset that is published without a header: a pattern of its first line, and its column names."""
MMLU_HEADER = ["question", "A", "B", "C", "D", "answer"]
"""The columns of MMLU's CSV files, which have no header."""


def read_csv(lines: Iterator[str]) -> Iterator[tuple[str, Row]]:
    """Yield the rows of a CSV or TSV file. The delimiter and the header line are detected from the first lines."""
    first_lines = list(islice(lines, HEADER_SEARCH_LINES))
    header = _get_implicit_header(first_lines[0]) if first_lines else []
    records: Iterator[tuple[int, list[str]]]
    if _is_mmlu_file(first_lines):
        header = MMLU_HEADER
        records = _iter_records(chain(first_lines, lines), ",", 0)
    elif header:
        # Each line is parsed separately: MS MARCO uses no quoting, and a passage may start with an unmatched quote.
        records = chain.from_iterable(
            _iter_records(iter([line]), "\t", line_index) for line_index, line in enumerate(chain(first_lines, lines))
        )
    else:
        header_index, delimiter = _find_header(first_lines)
        records = _iter_records(chain(first_lines[header_index:], lines), delimiter, header_index)
    for line_number, cells in records:
        if not any(cells):
            continue
        if not header:
            _validate_header(cells)
            header = cells
        # Files concatenated with `cat` repeat their header, and its byte order mark.
        elif cells[1:] != header[1:] or cells[0].lstrip("\ufeff").strip('"') != header[0]:
            yield f"line {line_number}", _build_row(cells, header, line_number)


def _get_implicit_header(first_line: str) -> list[str]:
    """Return the column names of the headerless format that `first_line` matches, or [] if there is none."""
    return next((names for pattern, names in HEADERLESS_FORMATS.items() if re.fullmatch(pattern, first_line)), [])


def _is_mmlu_file(first_lines: list[str]) -> bool:
    """Return whether the first record, which would be the header, is a question, four options and a letter."""
    try:
        cells = next(csv.reader(first_lines), [])
    except csv.Error:
        return False
    letters = MMLU_HEADER[1:5]
    return len(cells) == len(MMLU_HEADER) and cells[-1] in letters and cells[2:] != letters


def _iter_records(lines: Iterator[str], delimiter: str, line_offset: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its cells. `line_offset` lines of the file precede `lines`."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    record_lines: list[str] = []

    def track_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    reader = csv.reader(track_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    header_cell_count = 0
    while True:
        line_number = line_offset + reader.line_num + 1
        record_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter != "\t" or (len(record_lines) > 1 and not _are_complete_rows(record_lines, header_cell_count)):
                raise UserError(
                    f"line {line_number}: invalid quoting ({error}); quote the cell and double the quotes inside it"
                ) from None
        else:
            if delimiter != "\t" or len(record_lines) == 1 or not _are_complete_rows(record_lines, header_cell_count):
                header_cell_count = header_cell_count or len(cells)
                yield line_number, list(map(str.strip, cells))
                continue
        # Many TSV files use no quoting, so a quote at the start of a cell is literal, and joins no lines.
        for line_index, line in enumerate(record_lines):
            yield line_number + line_index, list(map(str.strip, line.split("\t")))


def _are_complete_rows(lines: list[str], cell_count: int) -> bool:
    """Return whether each of the TSV `lines` that is not blank has `cell_count` cells, which is more than one."""
    return cell_count > 1 and all(line.count("\t") + 1 == cell_count for line in lines if line.strip())


def _find_header(first_lines: list[str]) -> tuple[int, str]:
    """Return the index of the header line, and the delimiter.

    The header is the first line that splits into two known column names, such as a question and an answer. Without
    such a line, it is the first with one known name, preferably among several cells.
    """

    def score_candidate(candidate: tuple[int, str]) -> tuple[int, bool]:
        line_index, delimiter = candidate
        cells = first_lines[line_index][:10_000].split(delimiter)
        return min(count_known_columns(cells), 2), len(cells) > 1

    candidates = ((line_index, delimiter) for line_index in range(len(first_lines)) for delimiter in DELIMITERS)
    return max(candidates, key=score_candidate, default=(0, ","))


def _validate_header(header: list[str]) -> None:
    """Raise UserError if a known column name occurs more than once."""
    for name, count in Counter(header).items():
        if count > 1 and count_known_columns([name]):
            raise UserError(f"two columns are named {name!r}; rename or remove one")


def _build_row(cells: list[str], header: list[str], line_number: int) -> Row:
    if any(cells[len(header) :]):
        raise UserError(
            f"line {line_number}: {len(cells)} cells for {len(header)} columns; quote cells that contain the delimiter"
        )
    return dict(zip(header, cells, strict=False))


def read_parquet(stream: IO[bytes]) -> Iterator[tuple[str, Row]]:
    """Yield the rows of a Parquet file, reading one batch at a time."""
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(batch_size=1024)
        for row_number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"row {row_number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"corrupt Parquet file ({str(error).splitlines()[0]:.120})") from None
