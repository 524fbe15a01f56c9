"""Write an inverted index with precomputed BM25 impacts as flat arrays, using an external sort.

A row is the index of a passage. A posting stores its term's impact, the contribution to the row's score, as an integer:

    idf = ln((row count + 1) / (document frequency + 0.5))
    length_norm = K1 * (1 - B + B * row length / mean row length)
    impact = max(1, round(IMPACT_SCALE * idf * term frequency / (term frequency + length_norm)))

Frequent terms have dense postings, one byte for every row. All other terms have sparse postings.
"""

import hashlib
import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.errors import UserError
from marl.retrieval.bm25.analyzer import extract_terms, split_words

K1 = 1.2
B = 0.75
IMPACT_SCALE = 26
"""At this scale, the score of the longest query of the rarest terms still fits in 16 bits."""
ID_BITS = 28
"""The width of a term ID and of a row. With 8 bits for the term frequency, a posting sorts as one 64-bit integer."""
POSTINGS_PER_RUN = 2**23
"""The number of postings that are sorted in memory at a time."""
MAX_CACHED_WORDS = 2**20
DENSE_TERM_RATIO = 24
"""A term has dense postings if it occurs in more than 1 / DENSE_TERM_RATIO of the rows."""
MIN_DENSE_FREQUENCY = 256
"""It must also occur in more rows than this, or every word of a corpus of a few long passages would qualify."""

Array = NDArray[Any]
ARRAY_DTYPES = {
    "hashes": "<u8",  # term hashes, sorted
    "numbers": "<i8",  # the term ID of each hash
    "starts": "<i8",  # the offset of each term's sparse postings
    "common": "<i8",  # the IDs of the terms with dense postings
    "rows": "<i4",  # the row of each sparse posting, ascending within a term
    "shares": "<u2",  # the impact of each sparse posting
    "tables": "u1",  # dense postings, with shape (dense term count, row count)
}
"""The element type of each array, by file name."""


def hash_term(term: str) -> bytes:
    """Return the 8-byte hash under which `term` is stored."""
    return hashlib.blake2b(term.encode(), digest_size=8).digest()


def map_array(path: Path, dtype: str) -> Array:
    """Memory-map `path` as a read-only array, whose pages processes share."""
    # `asarray` drops the `memmap` subclass, which runs Python code for every slice.
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def write_postings(texts: Iterable[str], directory: Path) -> None:
    """Index `texts`, one per row, and write the files of `ARRAY_DTYPES` to `directory`."""

    def append_array(file_name: str, values: Array) -> None:
        with (directory / file_name).open("ab") as file:
            file.write(values.astype(ARRAY_DTYPES[file_name]).data)

    for file_name in ARRAY_DTYPES:
        append_array(file_name, np.empty(0))
    vocabulary = _Vocabulary()
    sorter = _PostingSorter(directory)
    sorter.write_runs(map(vocabulary.encode_text, texts))
    row_lengths = np.array(sorter.row_lengths)
    document_frequencies = sorter.document_frequencies
    row_count = len(row_lengths)
    term_count = len(document_frequencies)
    if max(row_count, term_count) >= 2**ID_BITS:
        raise UserError(
            f"search.corpus has {row_count:,} passages and {term_count:,} distinct terms, but an index supports fewer "
            f"than {2**ID_BITS:,} of each. Use a smaller corpus, or a remote retriever in search.url."
        )
    hashes = np.frombuffer(b"".join(map(hash_term, vocabulary.term_ids)), ARRAY_DTYPES["hashes"])
    del vocabulary
    is_dense = document_frequencies > max(row_count / DENSE_TERM_RATIO, MIN_DENSE_FREQUENCY)
    append_array("hashes", np.sort(hashes))
    append_array("numbers", hashes.argsort())
    append_array("common", np.flatnonzero(is_dense))
    append_array("starts", np.concatenate([[0], np.where(is_dense, 0, document_frequencies).cumsum()]))

    scaled_idf = (IMPACT_SCALE * np.log((row_count + 1) / (document_frequencies + 0.5))).astype(np.float32)
    length_norm = (K1 * (1 - B + B * row_lengths / (row_lengths.mean() or 1))).astype(np.float32)
    offsets = np.concatenate([[0], document_frequencies.cumsum()])
    # Merge the runs in ranges of terms that have about POSTINGS_PER_RUN postings each.
    term_boundaries = np.unique([*offsets.searchsorted(np.arange(0, offsets[-1], POSTINGS_PER_RUN)), term_count])
    for start_term, end_term in itertools.pairwise(term_boundaries.tolist()):
        term_ids, rows, term_frequencies = sorter.read_postings(start_term, end_term)
        impacts = np.rint(scaled_idf[term_ids] * term_frequencies / (term_frequencies + length_norm[rows])).clip(1)
        is_sparse = ~is_dense[term_ids]
        append_array("rows", rows[is_sparse])
        append_array("shares", impacts[is_sparse])
        for term_id in start_term + np.flatnonzero(is_dense[start_term:end_term]):
            term_slice = slice(*offsets[term_id : term_id + 2] - offsets[start_term])
            dense_postings = np.zeros(row_count, np.uint8)
            dense_postings[rows[term_slice]] = impacts[term_slice]
            append_array("tables", dense_postings)
    for run_path in sorter.run_paths:
        run_path.unlink()


class _Vocabulary(dict[str, bytes]):
    """Assign term IDs, and cache each word's encoded IDs so that a word is stemmed once, not at every occurrence."""

    def __init__(self) -> None:
        self.term_ids: dict[str, int] = defaultdict(itertools.count().__next__)

    def encode_text(self, text: str) -> bytes:
        """Return the term IDs of `text` as packed 32-bit integers."""
        return b"".join(map(self.__getitem__, split_words(text)))

    def __missing__(self, word: str) -> bytes:
        if len(self) >= MAX_CACHED_WORDS:
            self.clear()
        encoded_ids = array("I", map(self.term_ids.__getitem__, extract_terms(word))).tobytes()
        self[word] = encoded_ids
        return encoded_ids


class _PostingSorter:
    """An external sort of postings. Each run is a file that covers a range of rows and is sorted by term."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.run_paths: list[Path] = []
        self.row_lengths = array("I")
        """The number of terms in each row."""
        self.document_frequencies: Array = np.zeros(0, np.int64)
        """The number of rows that contain each term."""

    def write_runs(self, encoded_rows: Iterator[bytes]) -> None:
        """Consume rows of packed 32-bit term IDs, and write a run for about every `POSTINGS_PER_RUN` terms."""
        buffer = bytearray()
        start_row = 0
        for encoded_row in encoded_rows:
            buffer += encoded_row
            self.row_lengths.append(len(encoded_row) // 4)
            if len(buffer) >= 4 * POSTINGS_PER_RUN:
                self._write_run(buffer, start_row)
                buffer = bytearray()
                start_row = len(self.row_lengths)
        if buffer:
            self._write_run(buffer, start_row)

    def read_postings(self, start_term: int, end_term: int) -> tuple[Array, Array, Array]:
        """Return the term IDs, rows and term frequencies of the terms in `[start_term, end_term)`, in sorted order."""
        bounds = np.array([start_term, end_term], np.uint64) << (ID_BITS + 8)
        runs = (map_array(path, "u8") for path in self.run_paths)
        postings = np.concatenate([run[slice(*run.searchsorted(bounds))].copy() for run in runs])
        postings.sort()
        term_ids = (postings >> (ID_BITS + 8)).astype(np.int32)
        rows = ((postings >> 8) & (2**ID_BITS - 1)).astype(np.int32)
        return term_ids, rows, postings.astype(np.uint8)

    def _write_run(self, buffer: bytearray, start_row: int) -> None:
        """Sort the term IDs of the rows from `start_row` on into a run, and update the document frequencies."""
        keys = np.frombuffer(buffer, np.uint32).astype(np.uint64) << ID_BITS
        keys |= np.arange(start_row, len(self.row_lengths), dtype=np.uint64).repeat(self.row_lengths[start_row:])
        keys, term_frequencies = np.unique(keys, return_counts=True)
        known_term_count = len(self.document_frequencies)
        document_frequencies = np.bincount((keys >> ID_BITS).view(np.int64), minlength=known_term_count)
        document_frequencies[:known_term_count] += self.document_frequencies
        self.document_frequencies = document_frequencies
        run_path = self._directory / f"run-{len(self.run_paths)}"
        self.run_paths.append(run_path)
        run_path.write_bytes((keys << 8 | term_frequencies.clip(max=255).astype(np.uint8)).data)
