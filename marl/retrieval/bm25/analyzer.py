"""Text analysis for BM25: tokenization, normalization and stemming."""

import functools
import re
import unicodedata

from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer

from marl.text.unicode import UNSPACED_SCRIPT_RANGES

MAX_QUERY_TERMS = 128

_NGRAM_SCRIPT_PATTERN = re.compile(f"[{UNSPACED_SCRIPT_RANGES}\uac00-\ud7a3\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]+")
"""Chinese, Japanese, Korean, Thai, Lao, Burmese and Khmer."""
_IGNORED_CHARACTER_PATTERN = re.compile("[\u0300-\u036f\xad\u02bb\u02bc]")
"""Combining accents, soft hyphens, and the apostrophes that Unicode classifies as letters, such as the okina."""
_PUNCTUATED_TOKEN_PATTERN = re.compile(r"\b(?:[^\W\d_]{1,2}(?:\.[^\W\d_]\b)+|\d{1,3}(?:,\d{3}\b)+)")
"""Abbreviations with periods, and numbers with thousands separators."""


def split_words(text: str) -> list[str]:
    """Split `text` at whitespace. Chinese, Korean, Thai and similar scripts become character unigrams and bigrams."""
    if not text.isascii():
        text = _NGRAM_SCRIPT_PATTERN.sub(_expand_ngrams, unicodedata.normalize("NFKC", text.replace("™", " ")))
    return text.split()


def extract_terms(text: str, skip_stop_words: bool = False) -> list[str]:
    """Split the output of `split_words` at punctuation, fold case and accents, and stem.

    "U.S." and "1,000" also yield the terms of "US" and "1000".
    """
    if not text.isascii():  # tantivy folds only Latin accents, keeps the dot of İ, and distinguishes a final sigma.
        decomposed_text = unicodedata.normalize("NFD", text.casefold())
        text = unicodedata.normalize("NFC", _IGNORED_CHARACTER_PATTERN.sub("", decomposed_text))
    if "." in text or "," in text:
        joined_tokens = [token.replace(".", "").replace(",", "") for token in _PUNCTUATED_TOKEN_PATTERN.findall(text)]
        text = " ".join([text, *joined_tokens])
    return _build_analyzer(skip_stop_words).analyze(text)


def extract_query_terms(query: str) -> list[str]:
    """Return up to `MAX_QUERY_TERMS` distinct terms of `query`.

    Stop words are the slowest terms to score and the least informative, so they are kept only if there are no others.
    """
    text = " ".join(split_words(query))
    terms = extract_terms(text, skip_stop_words=True) or extract_terms(text)
    return list(dict.fromkeys(terms))[:MAX_QUERY_TERMS]


def _expand_ngrams(match: re.Match[str]) -> str:
    """Return the matched characters and their bigrams, separated and surrounded by spaces."""
    characters = match[0]
    bigrams = (characters[index : index + 2] for index in range(len(characters) - 1))
    return " ".join(["", *characters, *bigrams, ""])


@functools.cache
def _build_analyzer(skip_stop_words: bool) -> TextAnalyzer:
    token_filters = [Filter.remove_long(100), Filter.lowercase(), Filter.ascii_fold()]
    if skip_stop_words:
        token_filters.append(Filter.stopword("english"))
    token_filters.append(Filter.stemmer("english"))
    builder = TextAnalyzerBuilder(Tokenizer.simple())
    for token_filter in token_filters:
        builder = builder.filter(token_filter)
    return builder.build()
