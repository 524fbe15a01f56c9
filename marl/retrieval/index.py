"""The passages of a corpus and their BM25 index, built on first use and cached on disk."""

import contextlib
import hashlib
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from pydantic_core import from_json, to_json
from tantivy.tantivy import __version__ as tantivy_version

from marl.data.chunking import DOCUMENT_TYPES
from marl.data.corpus import Corpus
from marl.errors import UserError
from marl.records import Passage
from marl.retrieval.bm25.index_writer import map_array, write_postings
from marl.retrieval.bm25.searcher import Bm25Searcher
from marl.system.atomic_write import remove_path, write_atomically
from marl.text.unicode import replace_surrogates

FORMAT_VERSION = 4
"""Increment this when the file layout, the text analysis or the parsing of corpora changes."""
MANIFEST_FILE_NAME = "marl.json"
MAX_QUERY_CHARACTERS = 2000
PROGRESS_INTERVAL = 1000

ProgressCallback = Callable[[int], None]
"""Receives the number of passages processed so far."""


def build_index(corpus: Corpus, cache_directory: Path, progress: ProgressCallback | None = None) -> Path:
    """Return the directory of an up-to-date index of `corpus`, building it and removing stale ones if necessary."""
    corpus_directory = cache_directory / "indexes" / _compute_cache_key(corpus)
    index_directory = corpus_directory / _compute_index_signature(corpus)
    if _read_manifest(index_directory):
        return index_directory
    with lock_index_directory(corpus_directory):
        # The corpus may have changed while another process held the lock.
        index_directory = corpus_directory / _compute_index_signature(corpus)
        if not _read_manifest(index_directory):
            for stale_directory in filter(Path.is_dir, corpus_directory.iterdir()):
                remove_path(stale_directory)
            with write_atomically(index_directory) as temporary_directory:
                _write_index(corpus, temporary_directory, progress or (lambda passage_count: None))
    return index_directory


@contextlib.contextmanager
def lock_index_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, so that concurrent processes share one build. Convert `OSError` to `UserError`."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock"):
            yield
    except OSError as error:
        raise UserError(
            f"Cannot write an index in {directory}: {error.strerror}. Set MARL_CACHE to a writable directory."
        ) from None


class PassageIndex:
    """A thread-safe reader of a directory that `build_index` returned."""

    def __init__(self, directory: Path) -> None:
        manifest = _read_manifest(directory)
        if not manifest:
            raise make_missing_index_error(directory)
        self.directory = directory
        self.digest: str = manifest["digest"]
        """A hash of the passages' content."""
        self.passage_count: int = manifest["passages"]
        self._passage_bytes = map_array(directory / "passages", "u1").data
        self._offsets = map_array(directory / "offsets", "<i8")
        self._searcher = Bm25Searcher(directory, self.passage_count)

    def search(self, query: str, top_k: int) -> list[Passage]:
        """Return the `top_k` passages by BM25 among those that share a term with `query`. Ties are in corpus order."""
        return [
            self.get_passage(row, score) for row, score in self._searcher.search_top_k(normalize_query(query), top_k)
        ]

    def get_passage(self, row: int, score: float = 0.0) -> Passage:
        """Return the passage at index `row`, with `score` as its relevance."""
        record = self._passage_bytes[self._offsets.item(row) : self._offsets.item(row + 1)]
        passage_id, title, text = from_json(bytes(record))
        return Passage(passage_id, title, text, score)


def make_missing_index_error(path: Path) -> UserError:
    """Return the error for an index at `path` that is absent, incomplete or of another format."""
    return UserError(
        f"This machine has no complete search index of format {FORMAT_VERSION} at {path}. On a cluster, set MARL_CACHE "
        "to a directory that every node mounts at the same path. If the corpus has changed, run the command again. If "
        "this is an export from another release, export its run again."
    )


def normalize_query(query: str) -> str:
    """Truncate `query` to `MAX_QUERY_CHARACTERS`, replace lone surrogates, and strip whitespace."""
    return replace_surrogates(query[:MAX_QUERY_CHARACTERS]).strip()


def compute_short_hash(text: str) -> str:
    """Return a hash of `text` as 12 hexadecimal digits."""
    return hashlib.blake2b(replace_surrogates(text).encode(), digest_size=6).hexdigest()


def compute_file_signature(files: Iterable[Path]) -> str:
    """Hash the path, size and modification time of each file, to detect writes, additions, removals and renames."""
    entries = []
    for file in files:
        file_status = file.stat()
        entries.append((str(file.resolve()), file_status.st_size, file_status.st_mtime_ns))
    return compute_short_hash(repr(entries))


def _compute_cache_key(corpus: Corpus) -> str:
    """Hash the path and the parsing options of `corpus`, to name the cache directory of its indexes."""
    path = corpus.path.parent.resolve() / corpus.path.name
    has_html = any(DOCUMENT_TYPES.get(file.suffix.lower()) == "html" for file in corpus.list_files())
    html_option = ", all_html_text" if has_html and corpus.keep_all_html_text else ""
    # Changing this text would orphan every cached index, including dense vectors that take hours to compute.
    return compute_short_hash(
        f"Corpus(path={path!r}, text_column={corpus.text_column!r}, title_column={corpus.title_column!r}, "
        f"every_row={corpus.keep_all_rows!r}{html_option})"
    )


def _compute_index_signature(corpus: Corpus) -> str:
    """Hash everything whose change makes an index stale: the format, the analyzer's version and the corpus files."""
    try:
        return compute_short_hash(f"{FORMAT_VERSION} {tantivy_version} {compute_file_signature(corpus.list_files())}")
    except OSError as error:
        reason = "no such file" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        raise UserError(f"{error.filename}: {reason}. Check search.corpus.") from None


def _read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest of the index in `directory`, or None if it is absent, incomplete or of another format."""
    try:
        manifest = json.loads((directory / MANIFEST_FILE_NAME).read_text())
        is_valid = manifest["format"] == FORMAT_VERSION and manifest["sizes"] == _get_file_sizes(directory)
    except (OSError, ValueError, KeyError):
        return None
    return manifest if is_valid else None


def _get_file_sizes(directory: Path) -> dict[str, int]:
    """Return the size in bytes of each data file by name. The sizes reveal a truncated copy of an index."""
    return {file.name: file.stat().st_size for file in directory.iterdir() if "." not in file.name}


def _write_index(corpus: Corpus, directory: Path, progress: ProgressCallback) -> None:
    """Write the passages, their byte offsets, the postings and the manifest in one pass over `corpus`."""
    hasher = hashlib.blake2b(digest_size=8)
    passage_count = 0

    def store_passages(passages_file: IO[bytes], offsets_file: IO[bytes]) -> Iterator[str]:
        """Write each passage and yield its text for indexing."""
        nonlocal passage_count
        offset = 0
        offsets_file.write(struct.pack("<q", offset))
        for passage_count, passage in enumerate(corpus.iter_passages(), 1):
            record = to_json((passage.id, passage.title, passage.text))
            hasher.update(record)
            offset += passages_file.write(record)
            offsets_file.write(struct.pack("<q", offset))
            yield f"{passage.title}\n{passage.text}"
            if passage_count % PROGRESS_INTERVAL == 0:
                progress(passage_count)
        progress(passage_count)

    directory.mkdir()
    with (directory / "passages").open("wb") as passages_file, (directory / "offsets").open("wb") as offsets_file:
        write_postings(store_passages(passages_file, offsets_file), directory)
    manifest = {
        "format": FORMAT_VERSION,
        "corpus": str(corpus.path),
        "digest": hasher.hexdigest(),
        "passages": passage_count,
        "sizes": _get_file_sizes(directory),
    }
    (directory / MANIFEST_FILE_NAME).write_text(json.dumps(manifest))
