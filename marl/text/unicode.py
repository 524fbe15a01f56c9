"""Unicode character classes and normalization."""

UNSPACED_SCRIPT_RANGES = "\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
"""Character ranges of Chinese and Japanese, which put no spaces between words, for a regular expression."""


def replace_surrogates(text: str) -> str:
    """Return `text` with each lone surrogate replaced by "?".

    JSON and Python strings can hold half of a surrogate pair, which UTF-8 encoders and tokenizers reject.
    """
    return text if text.isascii() else text.encode(errors="replace").decode()
