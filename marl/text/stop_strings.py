"""Truncation of generated text at stop strings."""

from collections.abc import Iterable


def truncate_at_stop_string(text: str, stop_strings: Iterable[str]) -> str:
    """Return `text` up to the earliest occurrence of any of `stop_strings`, or all of it if none occurs."""
    end = min((text.index(stop_string) for stop_string in stop_strings if stop_string in text), default=len(text))
    return text[:end]
