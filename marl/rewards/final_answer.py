"""Extraction of the part of a reply that is marked as its final answer."""

import re

from marl.text.latex import iter_boxed_answers
from marl.text.reasoning import strip_reasoning

ANSWER_MARKER_PATTERN = re.compile(
    r"####|答案[是为：:]+|\banswer(?:\*\*)?:|\bfinal answer(?:\*\*)?(?=\r?\n)"
    r"|\b(?:answer|correct option|correct choice)(?:\*\*)? is\b(?! (?:correct|consistent|reasonable|based)\b):?",
    re.IGNORECASE,
)
TEXT_COMMAND_PATTERN = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}")
"""A LaTeX command that only sets the font of its argument, which is group 1."""

_NEGATED_BOX_PATTERN = re.compile(r"(answer is(?: not|n['’]t) [$\\(*]{0,3})\\boxed", re.IGNORECASE)


def extract_marked_answer(text: str) -> str:
    """Return the marked answer of `text`, after any reasoning.

    That is the content of its distinct boxes, as a list. Without a box, it is the line after the last answer marker
    within the last <answer> tags, where each of those exists.
    """
    text = _NEGATED_BOX_PATTERN.sub(r"\1", strip_reasoning(text))
    if boxed_answers := dict.fromkeys(filter(None, iter_boxed_answers(text))):
        return ", ".join(boxed_answers)
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    *preceding_parts, text = ANSWER_MARKER_PATTERN.split(text)
    text = text.strip("*: \t\r\n")
    if preceding_parts and not text.startswith(("$$", "\\[")):
        text = text.partition("\n")[0]
    return text.rstrip("*.。 \t\r\n")
