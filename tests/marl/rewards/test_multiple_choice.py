"""Multiple-choice tasks, under every reward that compares an answer with a gold answer."""

import asyncio
import itertools

import pytest

from marl.records import Task
from marl.rewards import compute_strict_f1, exact_match, f1
from marl.rewards.math_equivalence import compute_math_reward

OPTIONS = ("dry sand", "red copper", "A red rock", "Both A and C")
LISTED = "Which is a metal?\n" + "\n".join(f"{letter}. {text}" for letter, text in zip("ABCD", OPTIONS, strict=True))
INLINE = "Which is a metal? (A) dry sand (B) red copper (C) A red rock (D) Both A and C\n\nThink first."


def compute_scores(answer, task):
    """Return the distinct scores that the rewards give."""
    math_score = asyncio.run(compute_math_reward(answer, task))
    return {exact_match(answer, task), f1(answer, task), compute_strict_f1(answer, task), math_score}


@pytest.mark.parametrize(
    ("answer", "selected"),
    [
        *[(answer, "B") for answer in ("B", "b", "(B)", "**B.**", "B. red copper", "B) Red copper.", "red copper")],
        *[(answer, "B") for answer in ("Option B", "The answer is (B).", r"\boxed{\textbf{(B) } red copper}")],
        *[(answer, "B") for answer in ("B, because I know that it conducts", "B is correct", "<answer>B</answer>")],
        *[(answer, "B") for answer in ("**B.** red copper", r"The answer is \(B\).", "B)red copper", "B\n\nIt is.")],
        *[(answer, "B") for answer in ("B. A wire conducts.", "B. Option A is wrong.", "So the correct option is B.")],
        *[("Answer: B\nThis answer is based on its luster.", "B"), ("(B) is incorrect", None), ("A\nB", None)],
        *[("A", "A"), ("A. dry sand", "A"), ("A red rock", "C"), ("D. Both A and C", "D"), ("Both A and C", "D")],
        *[(answer, None) for answer in ("", "A, B", "A B", "B or C", "b, c", "(B) and (C)", "AB", "B. dry sand")],
        *[(answer, None) for answer in ("E", "not B", "B is wrong", "A blue stone", r"\boxed{A} \boxed{B}", LISTED)],
    ],
)
def test_answer_is_correct_only_for_the_one_option_that_it_selects(answer, selected):
    for letter, text in zip("ABCD", OPTIONS, strict=True):
        tasks = [
            Task("", "?", (letter, text), options=OPTIONS),
            Task("", LISTED, (letter,)),
            Task("", INLINE, (letter,)),
        ]
        for task in tasks:
            assert compute_scores(answer, task) == {letter == selected}, (letter, task.question)


def test_options_that_differ_only_in_punctuation_or_case_are_distinct():
    options = ("7", "-7", "0.7", "Aa", "AA", "f(x)", "f[x]")
    for (letter, text), answer in itertools.product(zip("ABCDEFG", options, strict=True), options):
        assert compute_scores(answer, Task("", "?", (letter, text), options=options)) == {answer == text}


def test_math_reward_accepts_a_value_that_equals_the_correct_option():
    task = Task("", "?", ("B", "0.5"), options=("0.25", "0.5"))
    assert [asyncio.run(compute_math_reward(answer, task)) for answer in ("1/2", "1/4")] == [1, 0]


def test_question_that_lists_items_without_a_letter_as_gold_answer_is_not_multiple_choice():
    assert f1("red", Task("", LISTED, ("red copper",))) == pytest.approx(2 / 3)
