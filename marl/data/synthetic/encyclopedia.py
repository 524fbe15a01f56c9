"""A synthetic encyclopedia of fictional towns, whose questions can be answered only by retrieval."""

import json
import random
from collections.abc import Iterator

VERSION = 1
"""Increment this when the generated text changes: it is part of the cached file's name."""
TOWN_COUNT = 2400
SYLLABLES = [
    "al", "bar", "bel", "cor", "dan", "dor", "el", "fen", "gal", "har", "is", "jor", "kal", "kes", "lin", "lor",
    "mar", "mon", "nor", "ol", "pel", "quin", "ran", "ros", "sal", "tam", "tor", "ul", "val", "ven", "wes", "zan",
]  # fmt: skip
TOWN_SUFFIXES = ["by", "ford", "ham", "mere", "ton", "wick", "dale", "stead"]
GOODS = [
    "amber", "barley", "candles", "cheese", "cider", "clocks", "copper", "glass", "honey", "lace", "leather",
    "linen", "marble", "olives", "paper", "pepper", "rope", "salt", "silk", "slate", "soap", "timber", "tin", "wool",
]  # fmt: skip
FACT_TEMPLATES = {
    "year": ("{town} was founded in {value}.", "In what year was {town} founded?"),
    "mayor": ("The mayor of {town} is {value}.", "Who is the mayor of {town}?"),
    "river": ("{town} lies on the river {value}.", "Which river does {town} lie on?"),
    "goods": ("The main export of {town} is {value}.", "What is the main export of {town}?"),
}
"""For each attribute of a town: the template of its passage and the template of its question."""


def generate_encyclopedia(seed: int) -> str:
    """Return JSON Lines with one row per town: a question about it, and its passages.

    With one question per town, a held-out question is about a town that no training question mentions.
    """
    lines = []
    for index, (town, attributes, queried_attribute) in enumerate(_generate_towns(random.Random(seed))):
        question = _format_question(queried_attribute, town)
        lines.append(_format_row(index, question, attributes[queried_attribute], _format_passages(town, attributes)))
    return "".join(lines)


def generate_twin_towns(seed: int) -> str:
    """Return JSON Lines of two-hop questions. Each asks about a town's twin, whose name requires a first search."""
    towns = list(_generate_towns(random.Random(seed)))
    lines = []
    for index, (town, attributes, _) in enumerate(towns):
        twin, twin_attributes, queried_attribute = towns[index ^ 1]  # Pairs 0 with 1, 2 with 3, and so on.
        question = _format_question(queried_attribute, f"the twin of {town}")
        passages = [*_format_passages(town, attributes), f"The twin of {town} is {twin}."]
        lines.append(_format_row(index, question, twin_attributes[queried_attribute], passages))
    return "".join(lines)


def _format_question(attribute: str, town: str) -> str:
    return FACT_TEMPLATES[attribute][1].format(town=town)


def _format_passages(town: str, attributes: dict[str, str]) -> list[str]:
    return [FACT_TEMPLATES[attribute][0].format(town=town, value=value) for attribute, value in attributes.items()]


def _format_row(index: int, question: str, answer: str, passages: list[str]) -> str:
    contexts = [{"text": text} for text in passages]
    return json.dumps({"id": f"town-{index}", "question": question, "answers": [answer], "ctxs": contexts}) + "\n"


def _generate_towns(rng: random.Random) -> Iterator[tuple[str, dict[str, str], str]]:
    """Yield each town's name, its attributes, and the attribute that its question asks for."""

    def generate_name() -> str:
        return "".join(rng.sample(SYLLABLES, 2)).capitalize()

    towns: dict[str, None] = {}  # An ordered set.
    while len(towns) < TOWN_COUNT:
        towns[generate_name() + rng.choice(TOWN_SUFFIXES)] = None
    for town in towns:
        attributes = {
            "year": str(rng.randrange(1100, 1900)),
            "mayor": f"{generate_name()} {generate_name()}",
            "river": generate_name(),
            "goods": rng.choice(GOODS),
        }
        yield town, attributes, rng.choice(list(FACT_TEMPLATES))
