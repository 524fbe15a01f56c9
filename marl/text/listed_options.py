"""Parsing of the lettered options that the text of a multiple-choice question lists."""

import re

_LINE_LABEL_PATTERN = re.compile(r"^[ \t]*+\(?([A-Z])[.):]", re.MULTILINE)
_INLINE_LABEL_PATTERN = re.compile(r"(?<!\S)\(?([A-Z])[.):](?=\s|$)|\(([A-Z])\)")


def parse_listed_options(text: str, allow_inline: bool = False) -> list[str]:
    """Return the last list of two or more options in `text` that are labeled A, B and so on, or [] if it has none.

    Each label starts a line. With `allow_inline`, labels within a line count if no such list exists.
    """
    labels = _find_last_sequence(text, _LINE_LABEL_PATTERN)
    if not labels and allow_inline:
        labels = _find_last_sequence(text, _INLINE_LABEL_PATTERN)
    ends = [*(label.start() for label in labels[1:]), len(text)]
    options = [text[label.end() : end].strip() for label, end in zip(labels, ends, strict=False)]
    # An instruction may follow the last option.
    separator = "\n\n" if any("\n" in option for option in options[:-1]) else "\n"
    return [option.partition(separator)[0].rstrip() for option in options] if any(options) else []


def _find_last_sequence(text: str, label_pattern: re.Pattern[str]) -> list[re.Match[str]]:
    """Return the last run of two or more labels whose letters count up from A, skipping other labels."""
    sequences: list[list[re.Match[str]]] = []
    for label in label_pattern.finditer(text):
        index = ord(label[label.lastindex or 0]) - ord("A")
        if index == 0:
            sequences.append([label])
        elif sequences and index == len(sequences[-1]):
            sequences[-1].append(label)
    return next((sequence for sequence in reversed(sequences) if len(sequence) > 1), [])
