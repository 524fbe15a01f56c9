"""Bin packing of retrieved passages into as few System 1 prompts as possible."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from marl.errors import UserError
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import Passage
from marl.workflows.tool_loop import format_passage, is_web_page

BOUNDARY_PATTERNS = tuple(map(re.compile, (r"\n\s*\n", r"\n", r"[.!?]\s|[。！？]", r"\s")))
"""Where to split a passage that exceeds a bin, in order of preference: paragraph, line, sentence, word."""
MIN_BIN_CAPACITY = 8
"""In tokens."""


@dataclass(frozen=True)
class Chunk:
    """A passage, or a part of one, as it appears in a prompt."""

    passage_id: str
    text: str
    token_count: int


def pack_first_fit_decreasing(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Return bins of indices into `sizes`. Each item, largest first, goes into the first bin where it fits."""
    bins: list[list[int]] = []
    free_space: list[int] = []
    for item_index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        size = sizes[item_index]
        bin_index = next((index for index, free in enumerate(free_space) if free >= size), len(bins))
        if bin_index == len(bins):
            bins.append([])
            free_space.append(capacity)
        bins[bin_index].append(item_index)
        free_space[bin_index] -= size
    return bins


def pack_passages(
    passages: Sequence[Passage], tokenizer: ChatTokenizer, capacity: int, max_bins: int
) -> tuple[list[str], int]:
    """Pack `passages`, given in order of relevance, into at most `max_bins` bins of `capacity` tokens.

    Return the text of each bin, most relevant first, and the number of tokens dropped from the least relevant passages.
    Within a bin, passages are sorted by id, so that searches that rank them differently produce the same prompt.
    """
    if capacity < MIN_BIN_CAPACITY:
        raise UserError(
            f"roles.system1.max_context leaves {max(capacity, 0)} tokens for documents after the prompt and the reply, "
            f"but at least {MIN_BIN_CAPACITY} are required. Increase it, or decrease roles.system1.max_tokens."
        )
    chunks: list[Chunk] = []
    remaining_tokens = capacity * max_bins
    selected_count = 0
    for passage in passages:
        for chunk in _split_passage(passage, tokenizer, capacity, remaining_tokens):
            chunks.append(chunk)
            remaining_tokens -= chunk.token_count
            if remaining_tokens >= 0:
                selected_count += 1

    # Chunks within the total capacity may still need too many bins, because of fragmentation.
    sizes = [chunk.token_count for chunk in chunks]
    bins = pack_first_fit_decreasing(sizes[:selected_count], capacity)
    while len(bins) > max_bins:
        selected_count -= 1
        bins = pack_first_fit_decreasing(sizes[:selected_count], capacity)

    bin_texts = []
    for chunk_indices in sorted(bins, key=min):
        chunk_indices.sort(key=lambda index: (chunks[index].passage_id, index))
        bin_texts.append("".join(chunks[index].text for index in chunk_indices))
    return bin_texts, sum(sizes[selected_count:])


def _split_passage(passage: Passage, tokenizer: ChatTokenizer, capacity: int, remaining_tokens: int) -> Iterator[Chunk]:
    """Yield `passage` in chunks of at most `capacity` tokens.

    The text beyond `remaining_tokens` will be dropped, so it is yielded as a single chunk of any size.
    """
    text = format_passage(passage).strip()
    if not text:
        return
    token_count = tokenizer.size(f"{text}\n")
    if token_count <= capacity or remaining_tokens < 0:
        yield Chunk(passage.id, f"{text}\n", token_count)
        return
    # Every chunk of a web page carries its URL, because a bin may contain chunks of several pages.
    url_prefix = f"({passage.id}): " if is_web_page(passage) and tokenizer.size(passage.id) < capacity // 4 else ""
    window_length = 1 + capacity * len(text) // token_count  # The estimated number of characters in one bin.
    start = 0
    while start < len(text):
        prefix = url_prefix if start else ""
        part = text[start:]
        if remaining_tokens >= 0:
            part = tokenizer.truncate(part[:window_length], capacity - 1 - tokenizer.size(prefix))
        if start + len(part) < len(text):
            part = _truncate_at_boundary(part)
        start += len(part)
        if part.strip():
            chunk_text = f"{prefix}{part.strip()}\n"
            chunk = Chunk(passage.id, chunk_text, tokenizer.size(chunk_text))
            remaining_tokens -= chunk.token_count
            yield chunk


def _truncate_at_boundary(text: str) -> str:
    """Return `text` up to the last boundary of the most preferred kind in its second half, or all of it."""
    for boundary in BOUNDARY_PATTERNS:
        if ends := [match.end() for match in boundary.finditer(text, len(text) // 2)]:
            return text[: ends[-1]]
    return text
