"""Extraction of LaTeX \\boxed{...} answers from worked solutions and model outputs."""

import re
from collections.abc import Iterator

# The `\\.` alternative consumes escaped characters, so that `\{` and `\}` do not count as braces.
_TOKEN_PATTERN = re.compile(
    r"(?P<box_start>\\(?:boxed|fbox)\s*\{)|\\boxed (?P<unbraced>[-\d\\][^\s${}]*+|[A-Zb-z](?!\w))(?!\{)|\\.|[{}]"
)
_BLANK_PATTERN = re.compile(r"(?:\\[hv]?(?:phantom|space)\s*\{[^{}]*\}|\\(?:q?quad|[lc]?dots|[ ,;_])|[\s~?._])*+")
"""The content of a box that stands for a blank to fill in."""


def iter_boxed_answers(text: str) -> Iterator[str | None]:
    """Yield the content of each outermost \\boxed or \\fbox in order, and None for a last one that is never closed.

    A blank box yields the empty string. Without braces, a number, a command or a letter may follow, but not a word.
    """
    depth = 0
    content_start = 0
    for token in _TOKEN_PATTERN.finditer(text):
        if depth == 0:
            if token["box_start"]:
                depth = 1
                content_start = token.end()
            elif token["unbraced"]:
                yield token["unbraced"].rstrip(".")
        elif token["box_start"] or token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
            if depth == 0:
                content = text[content_start : token.start()].strip()
                yield "" if _BLANK_PATTERN.fullmatch(content) else content
    if depth:
        yield None
