"""Encodes text through a cache of words, if the tokenizer encodes each word independently of its neighbors.

A tokenizer spends most of its time on pre-tokenization, which its own cache of merges does not avoid.
"""

import itertools
import re
from array import array
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer, normalizers

from marl.records import IntArray
from marl.text.unicode import replace_surrogates

WORD_PATTERN = re.compile(r".[^ ]*(?:(?<=\s) [^ ]*)*", re.DOTALL)
"""Splits a text before each space that follows a character other than whitespace."""
IRREGULAR_SPACE_PATTERN = re.compile(r" (?<=\s )")
PROBE_WORDS = ("a", "ÉTÉ", "e\u0301", "it's", "'s", "7", "1234", ".", "?!", "/", "中文", "。", "\0", "\n\na", " a")
"""A word for each class of characters that pre-tokenizers distinguish."""
MAX_CACHE_BYTES = 32 << 20
ENTRY_OVERHEAD_BYTES = 110
"""The approximate size of a dict entry and of the headers of its key and value."""


class TextEncoder:
    """Returns the same token ids as `tokenizer` does without special tokens. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.splits_words = _has_independent_words(tokenizer)
        self._tokens_by_word: dict[str, bytes] = {}
        self._cache_bytes = 0

    def encode_text(self, text: str) -> IntArray:
        """Return the token ids of `text`, as a read-only array."""
        text = replace_surrogates(text)
        (token_bytes,) = [self._encode_words(text)] if self.splits_words else self._encode_batch([text])
        return np.frombuffer(token_bytes, np.int32)

    def _encode_words(self, text: str) -> bytes:
        if self._cache_bytes > MAX_CACHE_BYTES:
            self._tokens_by_word = {}  # Not cleared, because another thread may be reading it.
            self._cache_bytes = 0
        tokens_by_word = self._tokens_by_word
        words = _split_words(text)
        if new_words := list(set(itertools.filterfalse(tokens_by_word.__contains__, words))):
            for word, token_bytes in zip(new_words, self._encode_batch(new_words), strict=True):
                tokens_by_word[word] = token_bytes
                self._cache_bytes += len(word) + len(token_bytes) + ENTRY_OVERHEAD_BYTES
        return b"".join(map(tokens_by_word.__getitem__, words))

    def _encode_batch(self, texts: Sequence[str]) -> list[bytes]:
        """Return the int32 ids of each of `texts`."""
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [array("i", encoding.ids).tobytes() for encoding in encodings]


def _split_words(text: str) -> list[str]:
    """Return the matches of `WORD_PATTERN`, and possibly an empty string. Most texts need only string methods."""
    if "\0" in text or IRREGULAR_SPACE_PATTERN.search(text):
        return WORD_PATTERN.findall(text)
    return text.replace(" ", "\0 ").split("\0")


def _has_independent_words(tokenizer: Tokenizer) -> bool:
    """Return whether the ids of a text are those of its `WORD_PATTERN` matches, as with most byte-level BPE models."""
    if tokenizer.pre_tokenizer is None or not isinstance(tokenizer.normalizer, normalizers.NFC | None):
        return False
    added_tokens = tokenizer.get_added_tokens_decoder().values()
    if any(" " in token.content or token.rstrip or token.single_word for token in added_tokens):
        return False

    def pre_tokenize(text: str) -> list[str]:
        return [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]

    return all(
        pre_tokenize(f"{left} {right}") == pre_tokenize(left) + pre_tokenize(f" {right}")
        for left, right in itertools.product(PROBE_WORDS, ("", *PROBE_WORDS))
    )
