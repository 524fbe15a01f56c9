"""Streaming of rows from any supported file format, with errors that name the file and the line."""

import gzip
import io
import json
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, cast

from pydantic_core import from_json

from marl.data.columns import Row
from marl.data.readers.json_layouts import extract_rows
from marl.data.readers.tabular import read_csv, read_parquet
from marl.errors import UserError

CSV_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", *CSV_SUFFIXES, ".parquet")
MAX_LINE_LENGTH = 2**26
"""In characters."""
MAX_JSON_LENGTH = 2**30
"""In characters, for a JSON document, which is parsed in one piece."""

_TAR_MAGIC_OFFSET = 257
_TAR_MAGICS = (b"ustar\0", b"ustar ")

LocatedRows = Iterator[tuple[str, Any]]
"""Pairs of a location in a file, such as "line 3", and the value decoded there."""


def parse_rows[T](path: Path, parse_row: Callable[[Row], Iterable[T]]) -> Iterator[T]:
    """Yield the items that `parse_row` returns for each row of `path`.

    A UserError from `parse_row` is raised again with the path and the row's location as a prefix.
    """
    for location, row in iter_rows(path):
        try:
            yield from parse_row(row)
        except UserError as error:
            raise UserError(f"{path}: {location}: {error}") from None
        except RecursionError:
            raise UserError(f"{path}: {location}: the row is nested too deeply") from None


def iter_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Yield each row of `path` after its location, such as "line 3". Raise UserError if the file has none."""
    location = ""
    for location, row in _read_file(path):
        if not isinstance(row, dict):
            raise UserError(f"{path}: {location}: expected an object with named fields, found {row!r:.60}")
        if len(row) > 1 or "header" not in row:  # The first line of an MRQA file is metadata.
            yield location, row
    if not location:
        raise UserError(f"{path}: the file is empty: it has no rows")


def get_table_suffix(path: Path) -> str:
    """Return the suffix that names the format of `path`, such as ".csv" for `Data.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path) -> LocatedRows:
    """Yield the rows of a file that may be gzipped. Convert I/O and decoding errors to UserError."""
    name = path.name.lower()
    try:
        with cast(IO[bytes], gzip.open(path) if name.endswith((".gz", ".tgz")) else path.open("rb")) as stream:
            yield from _read_stream(stream, get_table_suffix(path))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except FileNotFoundError:
        raise UserError(f"{path}: no such file") from None
    except IsADirectoryError:
        raise UserError(f"{path}: is a directory; specify a file in it, or a glob like {path / '*.jsonl'}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8, or add the suffix .gz if it is gzipped") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: corrupt gzip file ({error})") from None
    except tarfile.TarError as error:
        raise UserError(f"{path}: corrupt tar archive ({error})") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error})") from None


def _read_stream(stream: IO[bytes], suffix: str) -> LocatedRows:
    """Return the rows of `stream`, in the format that its first bytes and `suffix` indicate."""
    first_bytes = stream.read(_TAR_MAGIC_OFFSET + len(_TAR_MAGICS[0]))
    stream.seek(0)
    if first_bytes[_TAR_MAGIC_OFFSET:] in _TAR_MAGICS:
        return _read_tar(stream)
    if first_bytes.startswith(b"version https://git-lfs"):
        raise UserError("this is a Git LFS pointer file; download its content with `git lfs pull`")
    if suffix not in TABLE_SUFFIXES:
        raise UserError(f"unknown format; the name must end in one of {', '.join(TABLE_SUFFIXES)}, with or without .gz")
    if suffix == ".parquet":
        return read_parquet(stream)
    text_stream = io.TextIOWrapper(stream, encoding="utf-8-sig")
    if suffix in CSV_SUFFIXES:
        return read_csv(_iter_lines(text_stream, MAX_LINE_LENGTH))
    if suffix == ".json" or first_bytes.lstrip().startswith(b"["):
        return _read_json(_iter_lines(text_stream, MAX_JSON_LENGTH))
    return _read_json_lines(_iter_lines(text_stream, MAX_LINE_LENGTH))


def _read_tar(stream: IO[bytes]) -> LocatedRows:
    """Yield the rows of the only table in a tar archive, without extracting it to disk.

    wiki-18's .jsonl.gz file is such an archive, despite its name.
    """
    table_name = ""
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            member_path = Path(member.name.lower())
            if not member.isfile() or member_path.suffix not in TABLE_SUFFIXES or member_path.name.startswith("."):
                continue
            if table_name:
                raise UserError(
                    f"the tar archive contains both {table_name!r} and {member.name!r}; extract it and specify one"
                )
            table_name = member.name
            yield from _read_stream(cast(IO[bytes], archive.extractfile(member)), member_path.suffix)
    if not table_name:
        raise UserError(f"the tar archive contains no file that ends in one of {', '.join(TABLE_SUFFIXES)}; extract it")


def _iter_lines(text_stream: IO[str], max_length: int) -> Iterator[str]:
    """Yield each line. Raise UserError for one that exceeds `max_length` characters, before reading all of it."""
    for line_number, line in enumerate(iter(lambda: text_stream.readline(max_length + 1), ""), 1):
        if len(line) > max_length:
            raise UserError(f"line {line_number}: longer than the limit of {max_length:,} characters")
        yield line


def _read_json_lines(lines: Iterable[str]) -> LocatedRows:
    for line_number, line in enumerate(lines, 1):
        if not line.isspace():
            yield f"line {line_number}", _decode_json(line, line_number)


def _read_json(lines: Iterator[str]) -> LocatedRows:
    """Return the rows of a JSON document, or of JSON Lines if a one-line object is followed by another object.

    Hugging Face and Spark write JSON Lines with the suffix .json.
    """
    peeked_lines = []
    nonblank_lines = []
    for line in lines:
        peeked_lines.append(line)
        if line.strip():
            nonblank_lines.append(line.strip())
        if len(nonblank_lines) == 2:
            break
    all_lines = chain(peeked_lines, lines)
    match nonblank_lines:
        case []:
            return _read_json_lines(all_lines)
        case [first, second] if first.startswith("{") and first.endswith("}") and second.startswith("{"):
            return _read_json_lines(all_lines)
    buffer = io.StringIO()
    for line in all_lines:
        if buffer.tell() + len(line) > MAX_JSON_LENGTH:
            raise UserError(f"longer than the limit of {MAX_JSON_LENGTH:,} characters; save it as JSON Lines")
        buffer.write(line)
    rows = extract_rows(_decode_json(buffer.getvalue(), first_line_number=1))
    return ((f"item {item_number}", row) for item_number, row in enumerate(rows, 1))


def _decode_json(text: str, first_line_number: int) -> Any:
    """Decode `text`, which starts at `first_line_number` of its file. Raise UserError if it is invalid."""
    try:
        return from_json(text)
    except ValueError:
        pass  # The slower standard parser accepts lone surrogates, and reports the position of an error.
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line_number = first_line_number + error.lineno - 1
        raise UserError(f"line {line_number}: invalid JSON ({error.msg}, column {error.colno})") from None
    except (RecursionError, ValueError):
        raise UserError(
            f"line {first_line_number}: the JSON is nested too deeply, or has a number with thousands of digits"
        ) from None
