"""Exact match and F1."""

import random
import re
import string

import pytest

from marl.records import Task
from marl.rewards import exact_match, f1
from marl.rewards.qa_metrics import compute_squad_em, compute_squad_f1


def compute_scores(answer, *gold_answers):
    task = Task("0", "q", gold_answers)
    return exact_match(answer, task), f1(answer, task)


def compute_reference_scores(answer, gold):
    """Return exact match and F1 by a direct implementation of the published definitions, or None if undefined."""

    def tokenize(text):
        without_punctuation = "".join(char for char in text.lower() if char not in string.punctuation)
        return "".join(
            " " if part in ("a", "an", "the") else part for part in re.split(r"(\w+)", without_punctuation)
        ).split()

    answer_tokens = tokenize(answer)
    gold_tokens = tokenize(gold)
    if not gold_tokens:
        return None
    shared_count = sum(min(answer_tokens.count(word), gold_tokens.count(word)) for word in set(answer_tokens))
    if not shared_count or (
        answer_tokens != gold_tokens and {" ".join(answer_tokens), " ".join(gold_tokens)} & {"yes", "no", "noanswer"}
    ):
        return 0, 0
    precision, recall = shared_count / len(answer_tokens), shared_count / len(gold_tokens)
    return float(answer_tokens == gold_tokens), 2 * precision * recall / (precision + recall)


@pytest.mark.parametrize(
    ("answer", "gold_answers", "expected"),
    [
        ("the Eiffel  Tower.", ["Eiffel tower"], (1, 1)),
        ("Gustave Eiffel", ["Paris", "Eiffel"], (0, 2 / 3)),
        ("1,000", ["1000"], (1, 1)),
        ("Zürich", ["Zu\u0308rich"], (1, 1)),
        ("北京 the", ["the end", "北京"], (0, 0.8)),
        ("yes it is", ["yes"], (0, 0)),
        ("no", ["no man's land"], (0, 0)),
        ("“北京”。", ["北京"], (1, 1)),
        ("北京市", ["北京"], (0, 0.8)),
        ("１９４６ 年", ["1946年"], (1, 1)),
        ("308。", ["308"], (1, 1)),
        ("卡万肖特", ["卡万·肖特"], (1, 1)),
        ("维生素", ["维生素 A"], (0, 6 / 7)),
        ("the  the", ["The The"], (1, 1)),
        ("the", ["The The"], (0, 0)),
        ("(A).", ["A"], (1, 1)),
        ("A-", ["A+"], (0, 0)),
        ("*", ["*"], (1, 1)),
        ("?", ["*"], (0, 0)),
        ("", ["*", ""], (0, 0)),
        ("No answer.", [], (1, 1)),
        ("answer", [], (0, 0)),
        ("", [], (0, 0)),
        ("unanswerable", ["Paris"], (0, 0)),
    ],
)
def test_scores_match_precomputed_values(answer, gold_answers, expected):
    assert compute_scores(answer, *gold_answers) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        *[("-5", "5"), ("-$5", "5"), ("\N{MINUS SIGN}40", "40"), ("3.14", "314"), ("3,14", "314"), (".5", "5")],
        *[("1/2", "12"), ("3:15", "315"), ("4-2", "42"), ("2^3", "23"), ("<5", ">5"), ("x+y", "xy")],
        *[
            ("C++", "C"),
            ("-x", "x"),
            ("C#", "C"),
            ("C#", "C++"),
            ("O-", "O+"),
            ("A", "A+"),
            ("3.14米", "314米"),
            ("约-5度", "约5度"),
        ],
    ],
)
def test_punctuation_that_changes_a_value_is_kept(answer, gold):
    assert max(compute_scores(answer, gold)) < 1
    assert max(compute_scores(gold, answer)) < 1


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        *[("-5.", "\N{MINUS SIGN}5"), ("$1,000,000", "1000000"), (".5", "0.5"), ("1,2", "1, 2"), ("+5", "5")],
        *[("1990–1995", "1990-1995"), ("**C++**", "c++"), ("U.S.A.", "USA"), ("COVID-19", "covid19"), ("#1", "1")],
        *[("a dog", "The dog!"), ('"A Tale of Two Cities"', "Tale of Two Cities"), ("50%", "50"), ("Jr.", "Jr")],
    ],
)
def test_other_punctuation_and_articles_are_ignored(answer, gold):
    assert compute_scores(answer, gold) == (1, 1)


def test_letter_a_is_not_an_article():
    assert [compute_scores(answer, gold)[0] for answer, gold in [("A, B", "B"), ("vitamin", "vitamin A")]] == [0, 0]


@pytest.mark.parametrize("answer", ["", " ", "the", "...", "Paris, Rome or Bern", "Paris Paris", "It is in Paris now."])
def test_hedging_never_earns_full_reward(answer):
    assert max(compute_scores(answer, "Paris", "Rome")) < 1


def test_squad_scores_match_the_reference_implementation_on_random_answers():
    rng = random.Random(0)
    fragments = ["a", "An", "the", "yes", "No", "cat", "Cat", "é", "7", ",", "-", "’", "–", " ", " ", " ", "\n"]
    for _ in range(5000):
        answer, gold = ("".join(rng.choices(fragments, k=rng.randrange(6))) for _ in range(2))
        if expected := compute_reference_scores(answer, gold):
            task = Task("0", "q", (gold,))
            assert (compute_squad_em(answer, task), compute_squad_f1(answer, task)) == pytest.approx(expected)


def test_gold_answer_scores_one_and_empty_answer_scores_zero():
    rng = random.Random(0)
    for _ in range(1000):
        gold = "".join(rng.choices(["the", "A", "中", "文", "。", "·", "!", "x", "１"], k=rng.randint(1, 4)))
        assert (compute_scores(gold, "other", gold), compute_scores("", gold)) == ((1, 1), (0, 0))


def test_exact_match_ignores_curly_quotes_and_keeps_the_sign_of_an_exponent():
    assert exact_match("“O’Neil”", Task("", "", ("O'Neil",))) == 1
    assert exact_match("1e-5", Task("", "", ("1e5",))) == 0
