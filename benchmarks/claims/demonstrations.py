"""Conversations for `marl sft`, in which every role has the right format and makes a third of its decisions at random.

They are about random records, so they reveal no answer to a training or held-out question.
"""

import random
from collections.abc import Sequence
from typing import Any

from benchmarks.claims import tasks
from benchmarks.claims.tasks import Page, format_fact, format_page, format_question

ACCURACY = 2 / 3
"""The probability that a decision is deliberate. It is the same for all roles, so that no arm has a better teacher."""
NOTE_FACT_COUNT = 3

Message = dict[str, Any]
Conversation = list[Message]


def generate_demonstrations(example_count: int) -> list[Conversation]:
    """Return a conversation of each role, and of the single agent, for each of `example_count` random questions."""
    rng = random.Random(0)
    conversations = []
    for _ in range(example_count):
        record = tasks.generate_page(tasks.ATTRIBUTES, rng)
        attribute = rng.choice(tasks.ATTRIBUTES)
        conversations += _demonstrate_search(record, attribute, rng)
        conversations += _demonstrate_planning(record, attribute, rng)
    return conversations


def _demonstrate_search(record: Page, attribute: str, rng: random.Random) -> list[Conversation]:
    """Return conversations of System 1 on the record and on a random page, of System 2, and of the single agent."""
    town = rng.choice(tasks.TOWNS)
    purpose = _choose_noisily(attribute, tasks.ATTRIBUTES, rng)
    pages = tasks.generate_results(record, rng)
    notes = [_write_note(page, purpose, rng) for page in pages]
    search_messages = [
        *_build_prompt("Research.", f"Question: {format_question(town, attribute)}"),
        _build_reply("Search:", f"{town} {rng.choice(tasks.KEYWORDS)}"),
        _build_reply("Purpose:", purpose),
    ]
    conversations = [
        [
            *_build_prompt("Summarize.", f"Documents:\n{format_page(pages[index])}\nPurpose: {purpose}"),
            _build_reply("Note:", format_page(notes[index])),
        ]
        for index in (pages.index(record), rng.randrange(len(pages)))
    ]
    for observations in (notes, pages):
        observed_value = next((page[attribute] for page in observations if attribute in page), None)
        answer = format_fact(attribute, _choose_noisily(observed_value, tasks.VALUES[attribute], rng))
        result = {"role": "user", "content": "Note: " + "\n".join(map(format_page, observations))}
        conversations.append([*search_messages, result, _build_reply("Answer:", answer)])
    return conversations


def _demonstrate_planning(record: Page, attribute: str, rng: random.Random) -> list[Conversation]:
    """Return conversations of the planner, which selects a fact, and of the solver, which answers with it."""
    question = f"Question: {format_question(format_page(record), attribute)}"
    planned_attribute = _choose_noisily(attribute, tasks.ATTRIBUTES, rng)
    plan = format_fact(planned_attribute, record[planned_attribute])
    answered_attribute = _choose_noisily(planned_attribute, tasks.ATTRIBUTES, rng)
    answer = format_fact(answered_attribute, record[answered_attribute])
    return [
        [*_build_prompt("Plan.", question), _build_reply("Plan:", plan)],
        [*_build_prompt("Solve.", f"{question}\nPlan: {plan}"), _build_reply("Answer:", answer)],
    ]


def _write_note(page: Page, purpose: str, rng: random.Random) -> Page:
    """Return `NOTE_FACT_COUNT` facts of `page`. Only the first can depend on `purpose`."""
    first = _choose_noisily(purpose if purpose in page else None, list(page), rng)
    others = rng.sample([attribute for attribute in page if attribute != first], NOTE_FACT_COUNT - 1)
    return {attribute: page[attribute] for attribute in (first, *others)}


def _choose_noisily(correct: str | None, options: Sequence[str], rng: random.Random) -> str:
    """Return `correct` with probability `ACCURACY` unless it is None, and otherwise a random one of `options`."""
    return correct if correct and rng.random() < ACCURACY else rng.choice(options)


def _build_prompt(system: str, text: str) -> list[Message]:
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]


def _build_reply(prefill: str, text: str) -> Message:
    return {"role": "assistant", "content": f"{prefill} {text}\n", "prefill": prefill, "end_token": False}
