"""Parses the README and the docs as GitHub renders them."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from markdown_it import MarkdownIt

from tests.conftest import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
OTHER_PROGRAM = re.compile("verl|TRL|Search-R1")
"""Matches the heading of a table column that describes another program."""


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str


class Page:
    def __init__(self, text):
        self.text = text
        self._tokens = MarkdownIt("commonmark").enable("table").parse(text)
        self.blocks = [Block(t.map[0] + 2, t.info.strip(), t.content) for t in self._tokens if t.type == "fence"]

    @classmethod
    def from_file(cls, name):
        return cls((ROOT / name).read_text())

    def get_links(self):
        inline = (child for token in self._tokens for child in token.children or ())
        return [
            child.attrs.get("href") or child.attrs["src"] for child in inline if child.type in ("link_open", "image")
        ]

    def iter_anchors(self):
        seen = Counter()
        for token, heading in pairwise(self._tokens):
            if token.type == "heading_open":
                slug = re.sub(r"[^\w -]", "", "".join(child.content for child in heading.children).lower())
                seen[slug := slug.replace(" ", "-")] += 1
                yield slug if seen[slug] == 1 else f"{slug}-{seen[slug] - 1}"

    def iter_code_spans(self):
        """Yield each inline code span, except those in table columns about another program."""
        headings, column = [], 0
        for token, inline in pairwise(self._tokens):
            if token.type == "table_open":
                headings = []
            elif token.type == "th_open":
                headings.append(inline.content)
            column = 0 if token.type == "tr_open" else column + (token.type == "td_open")
            if not (token.type == "td_open" and OTHER_PROGRAM.search(headings[column - 1])):
                yield from (child.content for child in inline.children or () if child.type == "code_inline")


def iter_commands(script):
    """Yield the words of each command in `script`, without variable assignments and redirections."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars="&|>")
        lexer.whitespace_split, parts = True, [[]]
        for word in lexer:
            parts.append([]) if word == "&&" else parts[-1].append(word)
        for words in parts:
            words = words[: next((index for index, word in enumerate(words) if word in ("&", "|", ">", ">>")), None)]
            while words and re.match(r"[A-Z_]+=", words[0]):
                del words[0]
            if words:
                yield words
