"""Splitting of documents into passages for indexing."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from marl.data.readers.documents import DocumentType, extract_document
from marl.errors import UserError
from marl.records import Passage
from marl.text.unicode import UNSPACED_SCRIPT_RANGES

DOCUMENT_TYPES: dict[str, DocumentType] = {
    ".txt": "text", ".md": "text", ".markdown": "text", ".rst": "text", ".html": "html", ".htm": "html", ".pdf": "pdf",
}  # fmt: skip
MAX_CHUNK_WORDS = 100
"""The passage length of the wiki-18 corpus."""
MAX_DOCUMENT_BYTES = 2**28

# A word is at most 2 Chinese or Japanese characters, or at most 40 other characters, with its trailing whitespace.
_WORD_PATTERN = re.compile(
    rf"(?:[{UNSPACED_SCRIPT_RANGES}]{{1,2}}[。！？，、；：”」）]*|[^\s{UNSPACED_SCRIPT_RANGES}]{{1,40}})\s*"
)
_BOUNDARY_PATTERNS = (re.compile(r"\n\s*\n\s*$"), re.compile(r"[.!?。！？][\"'”’」)]*\s*$"), re.compile(r"\n\s*$"))
"""Match a word that ends a paragraph, a sentence or a line, in order of preference."""

_logger = logging.getLogger("marl")


def iter_document_passages(file: Path, name: str, keep_all_html_text: bool) -> Iterator[Passage]:
    """Yield the chunks of a document as passages with the ids `name#1`, `name#2` and so on.

    If the document has no title, the passages' title is its file name without the suffix.
    """
    document_type = DOCUMENT_TYPES[file.suffix.lower()]
    title, text = _read_document(file, document_type, keep_all_html_text)
    if not text:
        if document_type == "text":
            text = title
        else:
            _logger.warning("%s: has no text to index; run OCR on it if it is a scan", file)
    title = title or name.rpartition("/")[2].rpartition(".")[0]
    for chunk_number, chunk in enumerate(split_into_chunks(text), 1):
        yield Passage(f"{name}#{chunk_number}", title, chunk)


def _read_document(file: Path, document_type: DocumentType, keep_all_html_text: bool) -> tuple[str, str]:
    """Return the title and text of `file`. Raise UserError, prefixed with its path, if it cannot be read."""
    try:
        if file.stat().st_size > MAX_DOCUMENT_BYTES:
            raise UserError(f"exceeds the limit of {MAX_DOCUMENT_BYTES // 2**20} MiB per document; split the file")
        content = file.read_bytes()
        if document_type == "text":
            content.decode()  # Validates the encoding: `extract_document` would replace invalid bytes silently.
        return extract_document(content, document_type, keep_all_html_text)
    except UnicodeDecodeError:
        raise UserError(f"{file}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UserError(f"{file}: cannot be read ({error.strerror})") from None
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def split_into_chunks(text: str) -> Iterator[str]:
    """Yield consecutive chunks of `text`, each of at most `MAX_CHUNK_WORDS` words."""
    words: list[str] = []
    for match in _WORD_PATTERN.finditer(text):
        if len(words) == MAX_CHUNK_WORDS:
            end = _find_chunk_end(words)
            yield "".join(words[:end]).strip()
            del words[:end]
        words.append(match[0])
    if words:
        yield "".join(words).strip()


def _find_chunk_end(words: list[str]) -> int:
    """Return the index after the last paragraph end in the second half of `words`.

    Without one, fall back to a sentence end, then to a line end, then to `len(words)`.
    """
    for boundary in _BOUNDARY_PATTERNS:
        for end in range(len(words), len(words) // 2, -1):
            if boundary.search(words[end - 1]):
                return end
    return len(words)
