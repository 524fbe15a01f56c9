"""Normalization of a short answer to the tokens that exact match and F1 compare."""

import re
import string
import unicodedata

from marl.text.unicode import UNSPACED_SCRIPT_RANGES

CJK_PATTERN = re.compile(f"[{UNSPACED_SCRIPT_RANGES}\u3001-\u303f\uff01-\uff65]")

_CJK_TOKEN_PATTERN = re.compile(rf"[{UNSPACED_SCRIPT_RANGES}]|[^\s{UNSPACED_SCRIPT_RANGES}]+")
_REMOVE_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_SQUAD_ARTICLE_PATTERN = re.compile(r"\b(?:a|an|the)\b")

_DASH_PATTERN = re.compile("[\u2010-\u2013\N{MINUS SIGN}]")
_CURLY_QUOTE_PATTERN = re.compile("[\u2018-\u201f]")
_DIGIT_SEPARATOR_PATTERN = re.compile(r"(?<=\d),(?=(?:\d\d,){0,8}\d{3}(?!\d))")
_LIST_COMMA_PATTERN = re.compile(r"(?<=\d),(?=\d)")
_LEADING_POINT_PATTERN = re.compile(r"(?<![\w.])\.(?=\d)")
_SIGNIFICANT_PUNCTUATION = r"""
    (?<=\d) [-./:*] (?=\d)                # 3.14, 1/2, 3:15, 4-2
  | (?<![0-9a-z-]) - (?=[$€£¥]?\d)        # -5
  | (?<![0-9a-z-]) - (?=[a-z](?![a-z]))   # -x
  | (?<=\de) - (?=\d)                     # 1e-5
  | (?<=[0-9a-z]) (?: \++ | \# | \^ )     # C++, F#, x^2
  | (?<=[a-z]) - (?![\w-])                # Cl-
  | [<>] =? (?=\s?-?\d)                   # <5
  | (?<=\s) [<>+] (?=\s)                  # x < y
"""
_PUNCTUATION_PATTERN = re.compile(
    rf"(?=[{re.escape(string.punctuation)}]) (?: ({_SIGNIFICANT_PUNCTUATION}) | . )", re.VERBOSE
)
_WIDE_PUNCTUATION_PATTERN = re.compile(r"[^\x00-\x7f\w\s]")
_ARTICLE_PATTERN = re.compile(r"(?<![\w./-])(?:(?:an|the)(?![\w-])|a(?=\s+\W*(?:\d|\w\S*\w)))")
"""An "a" that no word follows is a letter and not an article, as in "vitamin A" or "A, B"."""


def tokenize_answer(text: str, is_cjk: bool) -> list[str]:
    """Return the lowercase tokens of `text`, without articles and without punctuation that does not change a value.

    With `is_cjk`, each Chinese or Japanese character is a token, and articles are kept, as in 维生素A.
    """
    # Both forms make a precomposed accented letter equal to the letter followed by a combining accent.
    text = _DASH_PATTERN.sub("-", unicodedata.normalize("NFKC" if is_cjk else "NFC", text).lower())
    text = _CURLY_QUOTE_PATTERN.sub("'", text)
    text = _LIST_COMMA_PATTERN.sub(" ", _DIGIT_SEPARATOR_PATTERN.sub("", text))
    text = _LEADING_POINT_PATTERN.sub("0.", text)
    if is_cjk:
        return _split_cjk(_PUNCTUATION_PATTERN.sub(r"\1", text))
    return _PUNCTUATION_PATTERN.sub(r"\1", _ARTICLE_PATTERN.sub(" ", text)).split()


def tokenize_squad_answer(text: str, is_cjk: bool) -> list[str]:
    """Return the tokens of SQuAD's official script, which removes articles and all ASCII punctuation."""
    text = unicodedata.normalize("NFKC" if is_cjk else "NFC", text).lower().translate(_REMOVE_ASCII_PUNCTUATION)
    return _split_cjk(text) if is_cjk else _SQUAD_ARTICLE_PATTERN.sub(" ", text).split()


def _split_cjk(text: str) -> list[str]:
    """Return one token per Chinese or Japanese character and per other word, without non-ASCII punctuation."""
    text = _WIDE_PUNCTUATION_PATTERN.sub(
        lambda match: "" if unicodedata.category(match[0])[0] == "P" else match[0], text
    )
    return _CJK_TOKEN_PATTERN.findall(text)
