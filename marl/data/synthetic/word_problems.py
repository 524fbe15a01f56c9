"""Synthetic one-step arithmetic word problems, each with a distractor quantity."""

import json
import random

VERSION = 1
"""Increment this when the generated text changes: it is part of the cached file's name."""
PROBLEM_COUNT = 4000
NAMES = ["Ana", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivo", "Jade", "Kim", "Leo", "Mia", "Ned"]
ITEMS = ["apples", "books", "coins", "cups", "eggs", "hats", "keys", "pens", "plums", "shells", "socks", "stamps"]
EVENT_SIGNS = {
    "buys {count} more {item}": 1,
    "finds {count} more {item}": 1,
    "is given {count} {item}": 1,
    "loses {count} {item}": -1,
    "sells {count} {item}": -1,
    "gives {count} {item} to a friend": -1,
}
"""Each event's template, and whether the event adds or subtracts `count`."""


def generate_word_problems(seed: int) -> str:
    """Return `PROBLEM_COUNT` distinct problems as JSON Lines."""
    rng = random.Random(seed)
    answers: dict[str, int] = {}
    while len(answers) < PROBLEM_COUNT:
        question, answer = _generate_problem(rng)
        answers[question] = answer
    return "".join(
        json.dumps({"id": f"story-{index}", "question": question, "answers": [str(answer)]}) + "\n"
        for index, (question, answer) in enumerate(answers.items())
    )


def _generate_problem(rng: random.Random) -> tuple[str, int]:
    """Return a question and its answer."""
    name = rng.choice(NAMES)
    item, distractor_item = rng.sample(ITEMS, 2)
    event = rng.choice(list(EVENT_SIGNS))
    event_count, initial_count = sorted(rng.sample(range(2, 10), 2))
    distractor_count = rng.choice([count for count in range(2, 10) if count != initial_count])
    first, second = rng.sample([f"{initial_count} {item}", f"{distractor_count} {distractor_item}"], 2)
    premise = f"{name} has {first} and {second}, then {event.format(count=event_count, item=item)}."
    return f"{premise} How many {item} now?", initial_count + EVENT_SIGNS[event] * event_count
