"""Create the index, the retriever and the `search` tool from the `search` settings."""

import asyncio
import functools
import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from marl.config.data import SearchConfig
from marl.data.corpus import Corpus
from marl.data.sources import locate_source
from marl.errors import Outage, UserError
from marl.network.retry import call_with_backoff
from marl.records import Passage
from marl.retrieval.batching import BatchingRetriever
from marl.retrieval.index import PassageIndex, ProgressCallback, build_index, compute_short_hash, lock_index_directory
from marl.system.cache import get_cache_directory
from marl.system.event_loop import run_blocking

MAX_CONCURRENT_REMOTE_BATCHES = 16
REMOTE_TIMEOUT_SECONDS = 60
"""For each attempt of `search_blocking`."""
MIN_FUSION_DEPTH = 50
"""The minimum number of candidates that hybrid search requests from each of its two retrievers."""
RANK_OFFSET = 60
"""The constant k of reciprocal rank fusion."""
EXPORTED_INDEX_PATH = "marl.d/index"
"""The location of the index inside an export."""


def is_search_configured(config: SearchConfig) -> bool:
    """Return whether a corpus or a remote retriever is set."""
    return bool(config.corpus or config.url)


def build_corpus_index(config: SearchConfig, progress: ProgressCallback | None = None) -> Path:
    """Return the directory of the BM25 index of `config.corpus`, building it unless it is cached."""
    assert config.corpus
    corpus = Corpus(
        locate_source(config.corpus),
        config.text_column,
        config.title_column,
        keep_all_rows=bool(config.faiss),
        keep_all_html_text=config.html_text == "all",
    )
    if warning := corpus.describe_skipped_files():
        _warn_once(warning)
    return build_index(corpus, get_cache_directory(), progress)


@functools.cache
def _warn_once(message: str) -> None:
    """Log `message` unless it was logged before, since one command may look up its index several times."""
    logging.getLogger("marl").warning(message)


def ensure_index(config: SearchConfig, progress: ProgressCallback | None = None) -> Path | None:
    """Build the indexes that `config` needs and return their directory. Call this once, before any worker starts.

    For a remote retriever, check that it responds and return None.
    """
    if config.url:
        search_blocking(config, None, "test", 1)
    if not config.corpus:
        return None
    index_directory = _find_exported_index(config) or build_corpus_index(config, progress)
    if config.kind != "bm25":
        from marl.retrieval.dense import ensure_vector_index

        ensure_vector_index(config, PassageIndex(index_directory), progress or (lambda passage_count: None))
    return index_directory


def read_corpus_digest(index_directory: Path) -> str:
    """Return the content hash of the indexed corpus."""
    return PassageIndex(index_directory).digest


def create_search_tool(config: SearchConfig, index_directory: Path | None) -> Callable[..., Any]:
    """Return a tool function that retrieves `config.top_k` passages."""
    retriever = open_retriever(config, index_directory)

    # The docstring and the parameter name are part of the model's prompt.
    async def search_passages(query: str) -> list[Passage]:
        """Finds passages by keywords."""
        return await retriever.search(query, config.top_k)

    return search_passages


def open_retriever(config: SearchConfig, index_directory: Path | None) -> BatchingRetriever:
    """Return a retriever for `config.url`, or for the `index_directory` that `ensure_index` returned."""
    if config.url:
        from marl.retrieval.remote import search_remote

        return BatchingRetriever(functools.partial(search_remote, config.url), MAX_CONCURRENT_REMOTE_BATCHES)
    assert index_directory
    search_batch = _create_local_search(config, PassageIndex(index_directory))
    return BatchingRetriever(lambda queries, top_k: asyncio.to_thread(search_batch, queries, top_k), max_concurrency=1)


def search_blocking(config: SearchConfig, index_directory: Path | None, query: str, top_k: int) -> list[Passage]:
    """Run one search from synchronous code. Raise `UserError` if the remote retriever is unavailable."""
    search = functools.partial(open_retriever(config, index_directory).search, query, top_k)
    timeout_seconds = REMOTE_TIMEOUT_SECONDS if config.url else None
    try:
        return run_blocking(call_with_backoff(search, timeout=timeout_seconds, name="The retriever"))
    except Outage as outage:
        raise UserError(f"search.url: {outage} Check that the retriever is running.") from None


def fuse_rankings(rankings: list[list[Passage]], top_k: int) -> list[Passage]:
    """Merge `rankings` by reciprocal rank fusion (Cormack et al. 2009) and return the `top_k` passages.

    A passage's score is the sum over the rankings of 1 / (RANK_OFFSET + rank), with ranks starting at 1.
    """
    scores: Counter[Any] = Counter()
    for ranking in rankings:
        scores.update({(hit.id, hit.title, hit.text): 1 / (RANK_OFFSET + rank) for rank, hit in enumerate(ranking, 1)})
    return [
        Passage(passage_id, title, text, round(score, 5))
        for (passage_id, title, text), score in scores.most_common(top_k)
    ]


def _find_exported_index(config: SearchConfig) -> Path | None:
    """Return the index directory if `config.corpus` points into an export, which has an index but no corpus."""
    index_directory = Path(str(config.corpus))
    if not index_directory.match(EXPORTED_INDEX_PATH):
        return None
    if config.kind == "bm25":
        return PassageIndex(index_directory).directory
    # Dense search writes a marker file next to the index, and an export may be read-only, so use a link in the cache.
    link_path = get_cache_directory() / "indexes" / compute_short_hash(str(index_directory)) / "index"
    with lock_index_directory(link_path.parent):
        if not link_path.is_symlink():
            link_path.symlink_to(index_directory)
    return link_path


def _create_local_search(config: SearchConfig, index: PassageIndex) -> Callable[[list[str], int], list[list[Passage]]]:
    """Return a blocking function of `(queries, top_k)` that runs BM25, dense or hybrid search, by `config.kind`."""
    if config.kind == "bm25":
        return lambda queries, top_k: [index.search(query, top_k) for query in queries]

    from marl.retrieval.dense import DenseRetriever

    dense_retriever = DenseRetriever(config, index)

    def search_hybrid(queries: list[str], top_k: int) -> list[list[Passage]]:
        depth = max(top_k, MIN_FUSION_DEPTH)
        dense_rankings = dense_retriever.search_batch(queries, depth)
        return [
            fuse_rankings([dense_ranking, index.search(query, depth)], top_k)
            for query, dense_ranking in zip(queries, dense_rankings, strict=True)
        ]

    return search_hybrid if config.kind == "hybrid" else dense_retriever.search_batch
