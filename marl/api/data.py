"""Inspect datasets, and index and search corpora."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.config import Config, Overrides, load_config
from marl.data import sources
from marl.errors import UserError
from marl.records import Passage, Task
from marl.reporting.console import Console
from marl.retrieval.factory import build_corpus_index, ensure_index, search_blocking
from marl.retrieval.index import PassageIndex

DEFAULT_TOP_K = 10


@dataclass(frozen=True)
class IndexInfo:
    """The directory of a search index, and the number of passages in it."""

    dir: Path
    passages: int


def index(corpus: str | Path, *overrides: Overrides, quiet: bool = False) -> IndexInfo:
    """Build the search index of `corpus` as training would, unless it is up to date.

    `overrides` are search settings, such as `search.kind=dense`.
    """
    config = _load_config_for_path("search.corpus", corpus, overrides).search
    console = Console(quiet)
    with console.show_progress("Indexing passages") as progress:
        passage_index = PassageIndex(build_corpus_index(config, progress))
    if config.kind != "bm25":
        with console.show_progress("Embedding passages", passage_index.passage_count) as progress:
            ensure_index(config, progress)
    return IndexInfo(passage_index.directory, passage_index.passage_count)


def search(corpus: str | Path, query: str, *overrides: Overrides, top_k: int | None = None) -> list[Passage]:
    """Return the `top_k` passages, 10 by default, for `query`. `corpus` may also be the URL of a retrieval server."""
    is_url = str(corpus).startswith(("http://", "https://"))
    overrides = ({"search.top_k": DEFAULT_TOP_K}, *overrides)
    if top_k is not None:
        overrides = (*overrides, {"search.top_k": top_k})
    config = _load_config_for_path("search.url" if is_url else "search.corpus", corpus, overrides).search
    index_directory = None if is_url else index(corpus, *overrides).dir
    return search_blocking(config, index_directory, query, config.top_k)


def data_show(file: str | Path | Iterable[Mapping[str, Any]], *overrides: Overrides, quiet: bool = False) -> list[Task]:
    """Return the tasks of a dataset as training would read them, and print how it was read unless `quiet` is set.

    `overrides` are data settings, such as `data.answer_column=label`.
    """
    config = _load_config_for_path("data.train", file, overrides).data
    task_sets = sources.read_task_sets(config, config.train, Console(quiet).info)
    return [task for tasks in task_sets.values() for task in tasks]


def _load_config_for_path(key: str, path: Any, overrides: tuple[Overrides, ...]) -> Config:
    """Return a config without a model that has `overrides`, and `path` as the setting `key`."""
    if isinstance(path, str) and not path:
        raise UserError("The path is empty.")
    for override in overrides:
        if isinstance(override, str) and override and "=" not in override:
            raise UserError(f"{override!r} is not a setting of the form key=value. Put a glob or a query in quotes.")
    return load_config({"model": "none"}, [*overrides, {key: path}])
