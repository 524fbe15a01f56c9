"""Dense retrieval with a FAISS index that has one row for each passage of a `PassageIndex`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from marl.config.data import SearchConfig
from marl.errors import UserError
from marl.records import FloatArray, Passage
from marl.retrieval.encoder import TextEncoder
from marl.retrieval.index import (
    PassageIndex,
    ProgressCallback,
    compute_file_signature,
    compute_short_hash,
    lock_index_directory,
    make_missing_index_error,
)
from marl.system.atomic_write import TEMPORARY_SUFFIX, remove_path, write_atomically

try:
    import faiss
except ImportError:
    raise UserError("Dense search needs marl's `dense` extra: pip install 'marl-agents[dense]'.") from None

EMBEDDING_CHUNK_SIZE = 512
VALIDATION_SAMPLE_SIZE = 8
"""The number of passages that are embedded again to validate an index from `search.faiss`."""


def ensure_vector_index(config: SearchConfig, index: PassageIndex, progress: ProgressCallback) -> None:
    """Embed the passages of `index`, or validate `config.faiss` against them, unless that has been done already."""
    path = get_vector_index_path(config, index)
    if path.exists():
        return
    with lock_index_directory(path.parent):
        if path.exists():
            return
        for existing_path in [*path.parent.glob("*.faiss"), *path.parent.glob(f".*{TEMPORARY_SUFFIX}")]:
            if not existing_path.name.startswith(index.digest):
                remove_path(existing_path)
        if config.faiss:
            _validate_external_index(config, index)
            path.touch()
        else:
            _write_vector_index(config, index, path, progress)


class DenseRetriever:
    """Search by the cosine similarity of embeddings. `ensure_vector_index` must have run first."""

    def __init__(self, config: SearchConfig, index: PassageIndex) -> None:
        path = get_vector_index_path(config, index)
        if not path.exists():
            raise make_missing_index_error(path)
        self._passage_index = index
        self._vector_index = _read_vector_index(Path(config.faiss).expanduser() if config.faiss else path)
        self._encoder = TextEncoder(config.encoder)

    def search_batch(self, queries: list[str], top_k: int) -> list[list[Passage]]:
        """Return the `top_k` nearest passages for each query, scored by cosine similarity."""
        query_vectors = self._encoder.encode(queries, "query")
        scores, rows = self._vector_index.search(query_vectors, min(top_k, self._passage_index.passage_count))
        if self._vector_index.metric_type == faiss.METRIC_L2:
            scores = 1 - scores / 2  # For unit vectors, the squared distance is 2 - 2 cos.
        return [
            [
                self._passage_index.get_passage(row, round(score, 4))
                for row, score in zip(query_rows, query_scores, strict=True)
                if row >= 0
            ]
            for query_rows, query_scores in zip(rows.tolist(), scores.tolist(), strict=True)
        ]


def get_vector_index_path(config: SearchConfig, index: PassageIndex) -> Path:
    """Return the path of the FAISS index for these passages and this encoder.

    The name depends on the passages' content, not on the corpus's modification time, so embeddings that took hours
    stay valid when the corpus is touched or copied. With `search.faiss`, the file is an empty marker of validation.
    """
    files = sorted(Path(config.encoder).expanduser().glob("*.safetensors"))
    model_name = "" if files else config.encoder
    if config.faiss:
        external_path = Path(config.faiss).expanduser()
        if not external_path.is_file():
            raise UserError(f"search.faiss: this machine has no file {config.faiss}. Check the path.")
        files.append(external_path)
    signature = compute_short_hash(model_name + compute_file_signature(files))
    return index.directory.with_name(f"{index.digest}-{signature}.faiss")


def _write_vector_index(config: SearchConfig, index: PassageIndex, path: Path, progress: ProgressCallback) -> None:
    """Embed all passages, and write them to `path` as an exact inner-product index."""
    encoder = TextEncoder(config.encoder, use_gpu=True)
    vector_index = faiss.IndexFlatIP(encoder.dimension)
    for start in range(0, index.passage_count, EMBEDDING_CHUNK_SIZE):
        rows = range(start, min(start + EMBEDDING_CHUNK_SIZE, index.passage_count))
        vector_index.add(_embed_passages(encoder, index, rows))
        progress(vector_index.ntotal)
    with write_atomically(path) as temporary_path:
        try:
            faiss.write_index(vector_index, str(temporary_path))
        except RuntimeError as error:
            raise OSError(0, str(error).splitlines()[0]) from None


def _read_vector_index(path: Path) -> Any:
    """Memory-map a FAISS index, so that processes share its pages."""
    try:
        return faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC)
    except RuntimeError:
        raise UserError(f"{path} is not a complete FAISS index. If it came in parts, join them with `cat`.") from None


def _embed_passages(encoder: TextEncoder, index: PassageIndex, rows: Iterable[int]) -> FloatArray:
    passages = map(index.get_passage, rows)
    return encoder.encode([f"{passage.title}\n{passage.text}" for passage in passages], "passage")


def _validate_external_index(config: SearchConfig, index: PassageIndex) -> None:
    """Raise `UserError` if `config.faiss` was built from another corpus, row order or encoder.

    Such an index would silently return unrelated passages.
    """
    assert config.faiss
    vector_index = _read_vector_index(Path(config.faiss).expanduser())
    if vector_index.ntotal != index.passage_count:
        raise UserError(
            f"search.faiss has {vector_index.ntotal:,} rows, but search.corpus has {index.passage_count:,}. "
            "Use the corpus that the index was built from."
        )
    encoder = TextEncoder(config.encoder)
    hint = "Set search.encoder to the model that built the index: for Search-R1's wiki-18, intfloat/e5-base-v2."
    if vector_index.d != encoder.dimension:
        raise UserError(
            f"search.faiss has {vector_index.d} dimensions, but {config.encoder} has {encoder.dimension}. {hint}"
        )
    sample_rows = np.unique(np.linspace(0, index.passage_count - 1, VALIDATION_SAMPLE_SIZE).astype(int)).tolist()
    _, nearest_rows = vector_index.search(_embed_passages(encoder, index, sample_rows), 1)
    match_count = sum(
        nearest_row >= 0 and index.get_passage(nearest_row).text == index.get_passage(row).text
        for row, nearest_row in zip(sample_rows, nearest_rows[:, 0].tolist(), strict=True)
    )
    if match_count < len(sample_rows) / 2:  # An approximate index misses some nearest neighbors.
        raise UserError(f"The rows of search.faiss are not the passages of search.corpus, in order. {hint}")
