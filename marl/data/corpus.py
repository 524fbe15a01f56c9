"""Reading of passages from corpora and from question files that include their context."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.data.chunking import DOCUMENT_TYPES, iter_document_passages
from marl.data.columns import (
    PASSAGE_ID,
    PROMPT,
    QUESTION,
    TEXT,
    TITLE,
    Row,
    apply_column_overrides,
    format_names,
    format_scalar,
)
from marl.data.readers.paths import expand_glob, find_existing_ancestor, list_files
from marl.data.readers.rows import TABLE_SUFFIXES, get_table_suffix, parse_rows
from marl.errors import UserError
from marl.records import Passage

MAX_TITLE_LENGTH = 300


@dataclass(frozen=True)
class Corpus:
    """A collection of passages on disk."""

    path: Path
    """A file, a glob, or a directory of documents."""
    text_column: str | None = None
    title_column: str | None = None
    keep_all_rows: bool = False
    """Keep duplicate and empty passages, so that row indices match those of an externally built index."""
    keep_all_html_text: bool = True
    """Keep the navigation, asides and comments of HTML documents."""

    def list_files(self) -> list[Path]:
        """Return the corpus's files. In a directory only documents count."""
        if not self.path.is_dir():
            return expand_glob(self.path)
        files = list_files(self.path, "**")
        documents = [file for file in files if file.suffix.lower() in DOCUMENT_TYPES]
        tables = [file for file in files if get_table_suffix(file) in TABLE_SUFFIXES]
        # Tables with only a README are a dataset repository, whose tables could be questions as well as passages.
        if tables and all(file.stem.lower() in ("readme", "license") for file in documents):
            raise UserError(
                f"{self.path}: the directory contains tables and no documents; "
                f"specify one table, such as {tables[0]}, or a glob"
            )
        if not documents:
            raise UserError(f"{self.path}: the directory has no file that ends in one of {', '.join(DOCUMENT_TYPES)}")
        return documents

    def describe_skipped_files(self) -> str | None:
        """Return a warning that names the files in the directory that are not documents, or None if there is none."""
        files = list_files(self.path, "**") if self.path.is_dir() else []
        names = [str(file.relative_to(self.path)) for file in files if file.suffix.lower() not in DOCUMENT_TYPES]
        if not names:
            return None
        return (
            f"{self.path}: skipped {len(names):,} of {len(files):,} files, because only {', '.join(DOCUMENT_TYPES)} "
            f"files are indexed in a directory: {format_names(names)}"
        )

    def iter_passages(self) -> Iterator[Passage]:
        """Yield each distinct, non-empty passage once, with a unique id, unless `keep_all_rows` is set.

        A hash of the passage's content replaces a missing id, and is appended to a duplicate one.
        """
        seen_hashes: set[bytes] = set()
        seen_ids: set[str] = set()
        for passage in self._iter_raw_passages():
            content_hash = hashlib.blake2b(f"{passage.title}\0{passage.text}".encode(), digest_size=12).digest()
            passage_id = passage.id or content_hash.hex()
            if not self.keep_all_rows:
                if not passage.text or content_hash in seen_hashes:
                    continue
                while passage_id in seen_ids:
                    passage_id += f"#{content_hash.hex()[:8]}"
            seen_hashes.add(content_hash)
            seen_ids.add(passage_id)
            yield passage if passage_id == passage.id else Passage(passage_id, passage.title, passage.text)
        if not seen_hashes:
            raise UserError(f"{self.path}: the corpus is empty: it has no passages")

    def _iter_raw_passages(self) -> Iterator[Passage]:
        """Yield the passages of all files as they are stored, before deduplication."""
        root = find_existing_ancestor(self.path)
        overrides = {column: name for column, name in [(TEXT, self.text_column), (TITLE, self.title_column)] if name}

        def parse_row(row: Row) -> Iterator[Passage]:
            return _parse_passages(apply_column_overrides(row, overrides) if overrides else row)

        for file in self.list_files():
            if file.suffix.lower() in DOCUMENT_TYPES:
                name = format_scalar(file.relative_to(root).as_posix())
                yield from iter_document_passages(file, name, self.keep_all_html_text)
            else:
                yield from parse_rows(file, parse_row)


def parse_passage_row(row: Row) -> Passage:
    """Return the passage of a row that holds exactly one."""
    (passage,) = _parse_passages(row)
    return passage


def _parse_passages(value: Any, title: str = "") -> Iterator[Passage]:
    """Yield the passages in a row or in a value nested in one. Those without a title get `title`."""
    match value:
        case {"title": list(titles), "sentences": list(texts)} | {"title": list(titles), "content": list(texts)}:
            # HotpotQA on Hugging Face stores parallel lists.
            if len(titles) != len(texts):
                raise UserError(f"found {len(titles)} titles for {len(texts)} passages; the counts must be equal")
            yield from _parse_passages(list(zip(titles, texts, strict=True)))
        case [str(passage_title), list(sentences)]:
            yield Passage("", format_scalar(passage_title), _join_sentences(sentences))
        case list():
            for item in value:
                yield from _parse_passages(item, title)
        case dict():
            yield from _parse_text_column(value, format_scalar(TITLE.get_value(value)) or title)
        case _:
            yield Passage("", title, format_scalar(value))


def _parse_text_column(row: Row, title: str) -> Iterator[Passage]:
    """Yield the passage, or the nested passages, in the text column of `row`."""
    value = TEXT.require_value(row)
    key = TEXT.find_keys(row)[0].lower()
    if isinstance(value, str) and value.startswith(('[["', '[{"', '{"title"')) and QUESTION.find_keys(row):
        with contextlib.suppress(ValueError):  # CSV files and 2WikiMultihopQA's Parquet store the list as JSON text.
            value = json.loads(value)
    if key in ("text", "sentences") and isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = _join_sentences(value)
    if isinstance(value, list | dict):
        yield from _parse_passages(value, title)
        return
    text = format_scalar(value)
    if key == "contents":
        title, text = _split_title_line(title, text)
    # In a row with a question, the id column identifies the question and not the passage.
    has_question = QUESTION.find_keys(row) or PROMPT.find_keys(row)
    passage_id = "" if has_question else format_scalar(PASSAGE_ID.get_value(row))
    yield Passage(passage_id, title, text)


def _join_sentences(sentences: list[Any]) -> str:
    return " ".join(filter(None, map(format_scalar, sentences)))


def _split_title_line(title: str, contents: str) -> tuple[str, str]:
    """Return the title and text of a wiki-18 `contents` value, whose first line is the title, quoted as in CSV."""
    first_line, _, body = contents.partition("\n")
    first_line = first_line.strip()
    if len(first_line) > 1 and first_line[0] == first_line[-1] == '"':
        first_line = first_line[1:-1].replace('""', '"')
    if body and len(first_line) <= MAX_TITLE_LENGTH and title in ("", first_line):
        return first_line, body.strip()
    return title, contents
