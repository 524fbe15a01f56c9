"""Grading of multiple-choice tasks by the option that an answer selects."""

import functools
import re
import string
import unicodedata

from marl.records import Task
from marl.rewards.answer_tokens import CJK_PATTERN, tokenize_answer
from marl.rewards.final_answer import TEXT_COMMAND_PATTERN, extract_marked_answer
from marl.text.listed_options import parse_listed_options

MAX_ANSWER_LENGTH = 10_000
"""In characters. A longer marked answer selects no option."""

_LABEL_MARKUP_PATTERN = re.compile(r"^(?:\\\()?([(\[]?[A-Za-z][)\].:]?)(?:\*\*|\\\))(?![\w(])")
"""A leading label, as group 1, with the end of its bold type or with its LaTeX delimiters."""
_LEADING_LABEL_PATTERN = re.compile(
    r"(?i:(?:the )?(?:correct )?(?:option|choice)(?: is)?:? )?"
    r"(?:[(\[]([A-Za-z])[)\]]|([A-Za-z])(?:[.):,!](?=\s|$)|(?=\r?\n)|$)|([A-Z])[\s.)])(.*)",
    re.DOTALL,
)
_EXPLANATION_PATTERN = re.compile(r"(?:because|since|as|is (?:the )?(?:correct|right|best))\b|$", re.IGNORECASE)
_REJECTION_PATTERN = re.compile(r"is (?:not|wrong|incorrect)\b")
_OPTION_LETTER_PATTERN = re.compile(
    rf"(?<![\w'’])(?!A (?!(?:or|and|is)\b)[a-z]{{2}})[A-Z](?![\w'’]|\)? {_REJECTION_PATTERN.pattern})"
)
"""A capital letter that is neither the article "A" nor the label of an option that the text rejects."""
_tokenize_cached = functools.lru_cache(maxsize=256)(tokenize_answer)
"""An answer is compared with every option, and each option with the answer and with the text after its label."""


def grade_choice(answer: str, task: Task) -> float | None:
    """Return 1 if `answer` selects one correct option and no other, else 0. Return None if `task` has no options."""
    options = get_options(task)
    if not options:
        return None
    return float(find_selected_option(answer, options) in options.keys() & set(task.answers))


def get_options(task: Task) -> dict[str, str]:
    """Return the text of each option by its letter, or {} if `task` is not multiple choice.

    Without `task.options` they are parsed from the question, where many data sets and stored predictions have them.
    """
    if task.options:
        return dict(zip(string.ascii_uppercase, task.options, strict=False))
    gold_letters = [gold for gold in task.answers if len(gold) == 1 and gold in string.ascii_uppercase]
    texts = parse_listed_options(task.question, allow_inline=True) if gold_letters else []
    options = dict(zip(string.ascii_uppercase, texts, strict=False))
    return options if options.keys() & set(gold_letters) else {}


def find_selected_option(answer: str, options: dict[str, str]) -> str | None:
    """Return the letter of the one option that `answer` selects by its letter, its text, or both. Else return None."""
    return _find_selected_option(answer, tuple(options.items()))


@functools.lru_cache(maxsize=256)  # Each episode needs exact match, F1 and its reward for the same answer.
def _find_selected_option(answer: str, option_items: tuple[tuple[str, str], ...]) -> str | None:
    options = dict(option_items)
    text = TEXT_COMMAND_PATTERN.sub(r" \1 ", extract_marked_answer(answer)).replace("\\ ", " ")
    text = unicodedata.normalize("NFKC", text).strip("*$`\"' \t\r\n")
    if len(text) > MAX_ANSWER_LENGTH:
        return None
    match = _LEADING_LABEL_PATTERN.fullmatch(_LABEL_MARKUP_PATTERN.sub(r"\1", text))
    letter = (match[1] or match[2] or match[3]).upper() if match else None
    remainder = match[4].strip("*$-:,. \t\r\n") if match else ""
    if letter in options and (not remainder or _is_same_text(remainder, options[letter])):
        return letter
    letters_by_text = [other for other, option in options.items() if _is_same_text(text, option)]
    if letters_by_text:
        exact_letters = [other for other in letters_by_text if options[other].strip() == text]
        return letters_by_text[0] if len(letters_by_text) == 1 else next(iter(exact_letters), None)
    # "A" without punctuation may be an article, so it counts as a label only before an explanation.
    if not match or letter not in options or (match[3] and not _EXPLANATION_PATTERN.match(remainder)):
        return None
    return None if _REJECTION_PATTERN.match(remainder) or _names_other_option(remainder, letter, options) else letter


def _is_same_text(text: str, option: str) -> bool:
    is_cjk = bool(CJK_PATTERN.search(text + option))
    tokens = _tokenize_cached(text, is_cjk)
    return text == option or (bool(tokens) and tokens == _tokenize_cached(option, is_cjk))


def _names_other_option(remainder: str, letter: str, options: dict[str, str]) -> bool:
    """Return whether the text after the label `letter` has another option's letter, or is another option's text."""
    remainder_without_option = remainder.replace(options[letter], "") if options[letter] else remainder
    # "I" is far more often the pronoun, unless it is all that follows.
    letters = set(_OPTION_LETTER_PATTERN.findall(remainder_without_option)) - {letter, "I"}
    letters |= {item.upper() for item in re.split(r"\W+(?:(?:or|and)\W+)?", remainder)[-1:] if len(item) == 1}
    if letters & (options.keys() - {letter}):
        return True
    return any(_is_same_text(remainder, option) for option in options.values())
