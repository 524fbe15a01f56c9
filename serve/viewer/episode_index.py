"""Searches episodes in numbered Parquet files, using an in-memory index of their small columns.

Each search indexes new files for a limited time, and reports how many are left. The first episodes of a long run
therefore appear immediately, and the page repeats the search until every file is indexed.
"""

import contextlib
import math
import os
import re
import threading
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from marl.runs.episode_store import EPISODE_SCHEMA

PAGE_SIZE = 100
INDEXING_SECONDS = 0.25
FILES_PER_EXTRA_INTERVAL = 4000
"""A search indexes for INDEXING_SECONDS, plus that interval for every this many files that are indexed already.
Each search lists all files, so with a constant limit the total indexing time would be quadratic in their number."""
PREVIEW_LENGTH = 300
"""The number of characters of a question or an answer in a search result."""
INDEXED_COLUMNS = ["draw", "dropped", "id", "question", "answer", "reward", "error", "counts"]
FileSignature = tuple[int, int, int]
"""Inode, modification time and size. It distinguishes a file from the one that had its name before a rollback."""


class StepRange(BaseModel):
    """The query parameters of an inclusive range of training steps."""

    first: float = -math.inf
    last: float = math.inf


class EpisodeQuery(StepRange):
    """The query parameters of /api/episodes."""

    min_reward: float | None = None
    max_reward: float | None = None
    question: str = Field("", max_length=2000)
    """A case-insensitive substring of the question, or the exact task id."""
    only: Literal["", "failed", "dropped", "capped"] = ""
    order: Literal["newest", "oldest", "best", "worst"] = "newest"
    page: int = Field(0, ge=0, le=10**9)


class EpisodeIndex:
    """A thread-safe index of one split: the files in `directory` that are named `prefix` and a file number.

    The file number is the training step, unless `prefix` is empty.
    """

    def __init__(self, directory: Path, prefix: str) -> None:
        self.directory = directory
        self._prefix = prefix
        self._lock = threading.Lock()
        self._table = _build_index_table({0: EPISODE_SCHEMA.empty_table().select(INDEXED_COLUMNS)})
        self._signatures: dict[int, FileSignature] = {}
        self._corrupt_files: set[int] = set()

    def get_file_path(self, file_number: int) -> Path:
        return self.directory / f"{self._prefix}{file_number:06}.parquet"

    def search_episodes(self, query: EpisodeQuery) -> dict[str, Any]:
        """Return one page of the episodes that match `query`, the match and page counts, and the corrupt files."""
        with self._lock:
            unread_count = self._update_index(query)
            table = self._table
            corrupt_names = [self.get_file_path(file_number).name for file_number in sorted(self._corrupt_files)]
        matches = _sort_rows(table, np.flatnonzero(_compute_match_mask(table, query)), query.order)
        page_count = max(1, math.ceil(len(matches) / PAGE_SIZE))
        page_index = min(query.page, page_count - 1)
        rows = table.take(matches[page_index * PAGE_SIZE : (page_index + 1) * PAGE_SIZE]).to_pylist()
        return {
            "count": len(matches),
            "page": page_index,
            "pages": page_count,
            "unread": unread_count,
            "episodes": [row | {"question": row["question"][:PREVIEW_LENGTH]} for row in rows],
            "corrupt": corrupt_names,
        }

    def _update_index(self, query: EpisodeQuery) -> int:
        """Index new files in the query's step range until the time limit, and return how many remain unread."""
        signatures = self._scan_directory()
        self._remove_stale_files(signatures)
        new_files = signatures.keys() - self._signatures.keys()
        unread_files = [file_number for file_number in new_files if query.first <= file_number <= query.last]
        unread_files.sort(reverse=query.order == "oldest")
        tables = {}
        deadline = time.monotonic() + INDEXING_SECONDS * (1 + len(self._signatures) / FILES_PER_EXTRA_INTERVAL)
        while unread_files:
            file_number = unread_files.pop()
            self._signatures[file_number] = signatures[file_number]
            try:
                with pq.ParquetFile(self.get_file_path(file_number), page_checksum_verification=True) as file:
                    tables[file_number] = file.read(INDEXED_COLUMNS, use_threads=False).select(INDEXED_COLUMNS)
            except (OSError, KeyError, pa.ArrowInvalid):
                self._corrupt_files.add(file_number)
            if time.monotonic() > deadline:
                break
        if tables:
            self._table = pa.concat_tables([self._table, _build_index_table(tables)]).combine_chunks()
        return len(unread_files)

    def _remove_stale_files(self, current_signatures: dict[int, FileSignature]) -> None:
        """Remove from the index the files that have been deleted or replaced."""
        stale_files = {
            file_number
            for file_number, signature in self._signatures.items()
            if current_signatures.get(file_number) != signature
        }
        if stale_files:
            self._table = self._table.filter(~np.isin(self._table["file"], list(stale_files)))
            self._corrupt_files -= stale_files
            for file_number in stale_files:
                del self._signatures[file_number]

    def _scan_directory(self) -> dict[int, FileSignature]:
        """Return the signature of each episode file by file number. Symlinks are skipped."""
        name_pattern = re.compile(rf"{self._prefix}([0-9]{{6,9}})\.parquet")
        signatures = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.directory) as entries:
            for entry in entries:
                match = name_pattern.fullmatch(entry.name)
                if match and not entry.is_symlink():
                    with contextlib.suppress(FileNotFoundError):
                        signatures[int(match[1])] = get_file_signature(entry.stat())
        return signatures


def get_file_signature(stat: os.stat_result) -> FileSignature:
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _build_index_table(file_tables: dict[int, pa.Table]) -> pa.Table:
    """Return one index row per episode in `file_tables`, which maps file numbers to their INDEXED_COLUMNS."""
    table = pa.concat_tables(file_tables.values()).combine_chunks()
    row_counts = [len(file_table) for file_table in file_tables.values()]
    columns = {name: table[name] for name in ("draw", "id", "question", "reward")}
    columns["answer"] = pc.utf8_slice_codeunits(table["answer"], 0, PREVIEW_LENGTH)
    columns["file"] = np.repeat(list(file_tables), row_counts)
    columns["row"] = np.concatenate([np.arange(row_count) for row_count in row_counts])
    columns["failed"] = table["error"].is_valid()
    columns["dropped"] = table["dropped"].is_valid()
    columns["capped"] = pc.greater(pc.map_lookup(table["counts"], "capped", "first").fill_null(0), 0)
    return pa.table(columns)


def _compute_match_mask(table: pa.Table, query: EpisodeQuery) -> np.ndarray:
    """Return a boolean mask of the rows of `table` that pass all filters of `query`."""
    file_numbers = np.asarray(table["file"])
    rewards = np.asarray(table["reward"])
    mask = (query.first <= file_numbers) & (file_numbers <= query.last)
    if query.min_reward is not None:
        mask &= rewards >= query.min_reward
    if query.max_reward is not None:
        mask &= rewards <= query.max_reward
    if query.only:
        mask &= np.asarray(table[query.only])
    search_text = query.question.strip()
    if search_text:
        in_question = pc.match_substring(table["question"], search_text, ignore_case=True)
        mask &= np.asarray(pc.or_(in_question, pc.equal(table["id"], search_text)))
    return mask


def _sort_rows(table: pa.Table, row_indices: np.ndarray, order: str) -> np.ndarray:
    """Return `row_indices` sorted by `order`.

    The sort is stable, so a group's episodes stay adjacent where possible. Failed episodes have a NaN reward, which
    sorts last in both reward orders.
    """
    file_numbers = np.asarray(table["file"])[row_indices]
    rewards = np.asarray(table["reward"])[row_indices]
    sort_keys = {
        "newest": [-file_numbers],
        "oldest": [file_numbers],
        "best": [-file_numbers, -rewards],
        "worst": [-file_numbers, rewards],
    }
    return row_indices[np.lexsort(sort_keys[order])]
