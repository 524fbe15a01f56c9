"""Top-k BM25 search. Every row is scored in a 16-bit accumulator, and dense postings are added as whole vectors."""

import math
from pathlib import Path

import numpy as np

from marl.retrieval.bm25.analyzer import extract_query_terms
from marl.retrieval.bm25.index_writer import (
    ARRAY_DTYPES,
    DENSE_TERM_RATIO,
    IMPACT_SCALE,
    K1,
    Array,
    hash_term,
    map_array,
)

DENSE_TERMS_PER_BYTE = int(255 / (IMPACT_SCALE * np.log(DENSE_TERM_RATIO)))
"""The number of dense terms whose impacts can be summed in 8 bits without overflow."""


class Bm25Searcher:
    """A thread-safe searcher of the arrays that `write_postings` wrote to `directory` for `row_count` rows."""

    def __init__(self, directory: Path, row_count: int) -> None:
        arrays = {file_name: map_array(directory / file_name, dtype) for file_name, dtype in ARRAY_DTYPES.items()}
        self._sorted_hashes = arrays["hashes"]
        self._term_ids = arrays["numbers"]
        self._sparse_offsets = arrays["starts"]
        self._sparse_rows = arrays["rows"]
        self._sparse_impacts = arrays["shares"]
        self._dense_postings = dict(
            zip(arrays["common"].tolist(), arrays["tables"].reshape(-1, row_count), strict=True)
        )
        self._row_count = row_count
        # Buffers are reused, because the page faults of a new array take longer than a search.
        self._buffer_pool: list[tuple[Array, Array]] = []

    def search_top_k(self, query: str, top_k: int) -> list[tuple[int, float]]:
        """Return `(row, score)` for the `top_k` best rows that share a term with `query`. Ties are in row order."""
        term_ids = self._look_up_terms(extract_query_terms(query))
        if top_k <= 0 or not term_ids:
            return []
        score_grid, scratch = self._acquire_buffers()
        self._accumulate_scores(term_ids, score_grid.reshape(-1)[: self._row_count], scratch)
        rows, scores = _select_top_k(score_grid, top_k)
        self._buffer_pool.append((score_grid, scratch))
        return [(row, round(score * (K1 + 1) / IMPACT_SCALE, 2)) for row, score in zip(rows, scores, strict=True)]

    def _acquire_buffers(self) -> tuple[Array, Array]:
        """Return a 2-D, zero-padded array for the rows' scores, and a scratch array of one byte per row."""
        try:
            return self._buffer_pool.pop()
        except IndexError:
            height = 1 + math.isqrt(self._row_count) // 4
            return np.zeros((height, self._row_count // height + 1), np.uint16), np.empty(self._row_count, np.uint8)

    def _look_up_terms(self, terms: list[str]) -> list[int]:
        """Return the IDs of the `terms` that occur in the corpus."""
        if not len(self._sorted_hashes):
            return []
        hashes = np.frombuffer(b"".join(map(hash_term, terms)), ARRAY_DTYPES["hashes"])
        indices = self._sorted_hashes.searchsorted(hashes)
        is_known = self._sorted_hashes.take(indices, mode="clip") == hashes
        return self._term_ids[indices[is_known]].tolist()

    def _accumulate_scores(self, term_ids: list[int], scores: Array, scratch: Array) -> None:
        """Overwrite `scores` with each row's sum of impacts over `term_ids`."""
        dense_postings = [self._dense_postings[term_id] for term_id in term_ids if term_id in self._dense_postings]
        if not dense_postings:
            scores.fill(0)
        # 8-bit addition is the fastest, so sum as many terms as cannot overflow before widening to 16 bits.
        for start in range(0, len(dense_postings), DENSE_TERMS_PER_BYTE):
            partial_sum, *remaining_postings = dense_postings[start : start + DENSE_TERMS_PER_BYTE]
            for impacts in remaining_postings:
                partial_sum = np.add(partial_sum, impacts, out=scratch)
            if start:
                scores += partial_sum
            else:
                scores[:] = partial_sum
        for term_id in term_ids:
            if term_id not in self._dense_postings:
                term_slice = slice(*self._sparse_offsets[term_id : term_id + 2].tolist())
                np.add.at(scores, self._sparse_rows[term_slice], self._sparse_impacts[term_slice])


def _select_top_k(score_grid: Array, top_k: int) -> tuple[list[int], list[int]]:
    """Return the flat indices and the values of the `top_k` largest positive elements of the 2-D `score_grid`.

    They must lie in the `top_k` columns with the largest maxima, so only those columns are sorted.
    """
    column_maxima = score_grid.max(axis=0)
    column_count = len(column_maxima)
    threshold = max(1, np.partition(column_maxima, -top_k)[-top_k]) if top_k < column_count else 1
    candidate_columns = (column_maxima >= threshold).nonzero()[0]
    scores = score_grid.take(candidate_columns, axis=1).reshape(-1)
    indices = (scores >= threshold).nonzero()[0]
    indices = indices[(~scores[indices]).argsort(kind="stable")[:top_k]]  # `~` reverses the order of unsigned values.
    grid_rows, candidate_indices = np.divmod(indices, len(candidate_columns))
    return (grid_rows * column_count + candidate_columns[candidate_indices]).tolist(), scores[indices].tolist()
