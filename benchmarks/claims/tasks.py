"""The two tasks, which ask for one attribute of a town. Actors import this module, so it must not import torch.

A town's record has a value for each of `ATTRIBUTES`. In the search task it is one of 1 to `MAX_PAGES` pages that a
search returns, and the others have only `DISTRACTOR_ATTRIBUTES`. In the planning task the question contains it.
"""

import random
from collections.abc import Iterable, Sequence

import marl

ATTRIBUTES = ("bird", "color", "crop", "fish", "metal", "river", "sport", "stone", "tree")
DISTRACTOR_ATTRIBUTES = ("boat", "cloth", "dance", "drink", "flower", "fruit", "song", "spice", "tool")
VALUES = {attribute: [f"{attribute}{index}" for index in range(6)] for attribute in ATTRIBUTES + DISTRACTOR_ATTRIBUTES}
TOWNS = [f"town{index}" for index in range(64)]
TRAINING_TOWNS = TOWNS[:40]
HELD_OUT_TOWNS = TOWNS[40:]
KEYWORDS = [f"keyword{index}" for index in range(8)]
"""The second word of a query. It changes the number of pages, which therefore varies within a group."""
MAX_PAGES = 12

Page = dict[str, str]
"""A value for each attribute, in the order in which the page lists them."""


def generate_page(attributes: Sequence[str], rng: random.Random) -> Page:
    """Return random values for `attributes`, in random order."""
    return {attribute: rng.choice(VALUES[attribute]) for attribute in rng.sample(attributes, len(attributes))}


def generate_record(town: str) -> Page:
    """Return the record of `town`, which is the same in every call."""
    return generate_page(ATTRIBUTES, random.Random(town))


def generate_results(record: Page, rng: random.Random) -> list[Page]:
    """Return 1 to `MAX_PAGES` pages: distractors, and `record` at a random rank."""
    pages = [generate_page(DISTRACTOR_ATTRIBUTES, rng) for _ in range(rng.randrange(MAX_PAGES))]
    pages.insert(rng.randint(0, len(pages)), record)
    return pages


def format_fact(attribute: str, value: str) -> str:
    """Return a fact as pages, notes, plans and answers state it, so that a model needs only one way to look it up."""
    return f"{attribute} {value}"


def format_page(page: Page) -> str:
    return " ".join(format_fact(attribute, value) for attribute, value in page.items())


def format_question(subject: str, attribute: str) -> str:
    """Return the question for `attribute`. `subject` is a town's name, or the text of its record."""
    return f"{subject} find {attribute}"


async def search(query: str) -> list[marl.Passage]:
    """Finds pages about a town."""
    town = query.partition(" ")[0]
    if town not in TOWNS:
        return []
    pages = generate_results(generate_record(town), random.Random(query))
    return [marl.Passage(str(rank), "", format_page(page)) for rank, page in enumerate(pages)]


def build_questions(towns: Iterable[str], include_record: bool) -> list[dict[str, str]]:
    """Return a row for each attribute of each town: for the planning task if `include_record`, else for search."""
    rows = []
    for town in towns:
        record = generate_record(town)
        subject = format_page(record) if include_record else town
        for attribute in ATTRIBUTES:
            answer = format_fact(attribute, record[attribute])
            rows.append({"question": format_question(subject, attribute), "answer": answer})
    return rows
