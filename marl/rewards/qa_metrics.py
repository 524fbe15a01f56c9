"""Exact match and token F1, in marl's definition and in the official one of SQuAD and HotpotQA."""

import functools
from collections import Counter
from collections.abc import Callable

from marl.records import Task
from marl.rewards.answer_tokens import CJK_PATTERN, tokenize_answer, tokenize_squad_answer
from marl.rewards.multiple_choice import grade_choice

ABSTENTIONS = ("unanswerable", "no answer", "noanswer")
"""The correct answers to a task that has no gold answers."""
MIN_STRICT_F1 = 0.5
"""The lowest F1 that `compute_strict_f1` rewards. A one-token gold answer within three tokens reaches it."""

_EXACT_MATCH_ONLY = (["yes"], ["no"], ["noanswer"])
"""As in HotpotQA, there is no partial credit if the answer or the gold answer is one of these."""

_TokenizeFunction = Callable[[str, bool], list[str]]


def exact_match(answer: str, task: Task) -> float:
    """Return 1 if `answer` has the same normalized tokens as any gold answer, in the same order, else 0.

    A multiple-choice task is graded by the option that `answer` selects, here and in both kinds of F1.
    """
    return _grade_answer(answer, task)[0]


def f1(answer: str, task: Task) -> float:
    """Return the maximum over the gold answers of 2 * shared tokens / (answer tokens + gold answer tokens)."""
    return _grade_answer(answer, task)[1]


def compute_squad_em(answer: str, task: Task) -> float:
    """Return exact match under SQuAD's normalization, which equates -5 with 5. It is for published comparisons."""
    return _compute_em_and_f1(answer, tuple(task.answers), tokenize_squad_answer)[0]


def compute_squad_f1(answer: str, task: Task) -> float:
    """Return F1 under SQuAD's normalization, for published comparisons."""
    return _compute_em_and_f1(answer, tuple(task.answers), tokenize_squad_answer)[1]


def compute_strict_f1(answer: str, task: Task) -> float:
    """Return F1 without the partial credit that a wrong answer can collect. This is the default training reward.

    A gold answer contributes its F1 only if that is at least `MIN_STRICT_F1` and `answer` matches one of its tokens
    that the question lacks. The second condition is waived if the question contains every token of the gold answer,
    as an either/or question does.

    Plain F1 ranks a copied sentence or a restated question above a short wrong answer. In a group without a correct
    episode, GRPO standardizes that small difference to a full-size advantage, and the policy learns to copy.
    """
    is_exact_match, plain_f1 = _grade_answer(answer, task)
    if plain_f1 < MIN_STRICT_F1:
        return 0.0
    if is_exact_match:
        return 1.0
    scores = (
        _compute_em_and_f1(answer, (gold,), tokenize_answer)[1]
        for gold in task.answers
        if not _lacks_novel_tokens(answer, gold, task.question)
    )
    return max((score for score in scores if score >= MIN_STRICT_F1), default=0.0)


def _grade_answer(answer: str, task: Task) -> tuple[float, float]:
    """Return the exact match and the F1. For a multiple-choice task, both are the score of the selected option."""
    choice_score = grade_choice(answer, task)
    if choice_score is not None:
        return choice_score, choice_score
    return _compute_em_and_f1(answer, tuple(task.answers), tokenize_answer)


def _lacks_novel_tokens(answer: str, gold: str, question: str) -> bool:
    """Return whether `gold` has tokens that `question` lacks, and `answer` contains none of them."""
    is_cjk = bool(CJK_PATTERN.search(answer) or CJK_PATTERN.search(gold))
    novel_tokens = set(tokenize_answer(gold, is_cjk)).difference(tokenize_answer(question, is_cjk))
    return bool(novel_tokens) and novel_tokens.isdisjoint(tokenize_answer(answer, is_cjk))


@functools.lru_cache(maxsize=256)  # Each episode needs exact match, F1 and its reward for the same answer.
def _compute_em_and_f1(answer: str, gold_answers: tuple[str, ...], tokenize: _TokenizeFunction) -> tuple[float, float]:
    """Return the exact match and the best F1. The answer and each gold answer are tokenized in the same way."""
    tokenized_answers: dict[bool, tuple[list[str], Counter[str]]] = {}
    is_cjk_answer = bool(CJK_PATTERN.search(answer))
    best_f1 = 0.0
    for gold in gold_answers or ABSTENTIONS:
        is_cjk = is_cjk_answer or bool(CJK_PATTERN.search(gold))
        gold_tokens = tokenize(gold, is_cjk)
        if not gold_tokens:  # Normalization removes all of a gold answer such as "The The".
            if answer.strip() and _normalize_whole_answer(answer) == _normalize_whole_answer(gold):
                return 1.0, 1.0
            continue
        if is_cjk not in tokenized_answers:
            tokens = tokenize(answer, is_cjk)
            tokenized_answers[is_cjk] = (tokens, Counter(tokens))
        answer_tokens, answer_counts = tokenized_answers[is_cjk]
        if answer_tokens == gold_tokens:
            return 1.0, 1.0
        if not gold_answers or answer_tokens in _EXACT_MATCH_ONLY or gold_tokens in _EXACT_MATCH_ONLY:
            continue
        if shared_count := (Counter(gold_tokens) & answer_counts).total():
            best_f1 = max(best_f1, 2 * shared_count / (len(answer_tokens) + len(gold_tokens)))
    return 0.0, best_f1


def _normalize_whole_answer(text: str) -> str:
    """Return `text` in lowercase, with single spaces, and without parentheses or periods at its ends."""
    text = " ".join(text.lower().split())
    return text.strip("().") or text
