"""Reduction of a reply or a gold answer to a mathematical value and its unit."""

import re
from decimal import Decimal
from typing import NamedTuple

from marl.rewards.final_answer import TEXT_COMMAND_PATTERN, extract_marked_answer

MAX_ANSWER_LENGTH = 1000
"""In characters. A longer final answer scores 0."""

_UNIT_SPELLINGS = """
    second s sec; minute min; hour h hr; day; week; month; year yr; millimeter mm millimetre; centimeter cm centimetre;
    meter m metre; kilometer km kilometre; inch inches; foot ft feet; yard yd; mile mi; milligram mg; gram g;
    kilogram kg; ounce oz; pound lb; ton; milliliter ml millilitre; liter l litre; gallon; dollar usd $; cent; euro €;
    degree deg; radian rad; celsius; fahrenheit
"""
_UNITS = {
    spelling + plural: spellings[0]
    for spellings in map(str.split, _UNIT_SPELLINGS.split(";"))
    for spelling in spellings
    for plural in (("", "s") if len(spelling) > 1 else ("",))
}
"""The canonical name of each spelling of a unit of measurement."""
_LENGTH_UNITS = {"millimeter", "centimeter", "meter", "kilometer", "inch", "foot", "yard", "mile"}
_SHORT_TIME_UNITS = {"second", "minute", "hour"}
_EXPONENTS = {"2": 2, "²": 2, "square": 2, "sq": 2, "squared": 2, "3": 3, "³": 3, "cubic": 3, "cubed": 3}
_TEMPERATURE_SCALES = {"": "", "C": "celsius", "F": "fahrenheit"}
_NON_UNIT_WORDS = {"left", "remaining", "total", "altogether", "overall", "now", "more", "fewer", "less", "each"}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "dozen": 12}

_NUMBER = r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/\d+)?(?:\\?%)?"
_NUMBER_PATTERN = re.compile(_NUMBER)
_SCALED_NUMBER_PATTERN = re.compile(
    rf"(?<![\d,.])(\d[\d,]{{0,30}}(?:\.\d{{1,30}})?) ?(\\text\{{ ?)?({'|'.join(_SCALES)})\b", re.IGNORECASE
)
_SIGNED_CURRENCY_PATTERN = re.compile(r"(?<![\w$)}] )(?<![\w$)}])-(\\?[$€£])(?=\.?\d)")
_FORMULA_PATTERN = re.compile(r"(?<!\\)\$\$?([^$]+)(?<!\\)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_PROSE_PATTERN = re.compile(r"[^\W\d_]{3} | [^\W\d_]{3}|[\u3400-\u9fff]")
_OPERATION_PATTERN = re.compile(r"[\\^(√π<>]|\d[a-zA-Z]|\b(?:sqrt|root|sin|cos|tan|log|ln|pi)\b")
_QUALIFIER_PATTERN = re.compile(
    r"n['’]t\b|\b(?:not|cannot|never|neither|except|but|or|than|at (?:least|most)|half|twice|negative|minus|plus"
    r"|squared|cubed|wrong|incorrect|false)\b|不[是等对]",
    re.IGNORECASE,
)
"""Words with which a clause that contains a value does not state that value as its result."""
_CLAUSE_END_PATTERN = re.compile(r"[.;:,!?]\s|[。；：，\n]")
_UPRIGHT_CONSTANT_PATTERN = re.compile(r"\\(?:mathrm|text)\{([ei])\}")
_BASE_PATTERN = re.compile(r"\(?(-?\d[0-9A-Fa-f.]*)\)?_\{?(\w+)\}?")
_DEGREES_PATTERN = re.compile(rf"({_NUMBER})\s*(?:°|\^\{{?\\circ\}}?)\s*([CF]?)")
_TEXT_UNIT_PATTERN = re.compile(r"(.+?)(?:\s|\\[ ,;!]|~)*+(\\(?:text|mbox|mathrm)\s*\{[^{}\d]{1,60}\}[^\d=+,]*\d?\}?)")
_WORD_UNIT_PATTERN = re.compile(r"(.*?[\d})%])(?:\s+\(([a-z][a-z /]+)\)|\s*(?<!\\)([a-z][a-z /]*(?:\^\d)?))", re.I)


class MathAnswer(NamedTuple):
    """A final answer."""

    value: str
    """LaTeX or plain text."""
    unit: str = ""
    """The words that follow the value, or the base of a numeral."""


def extract_math_answer(text: str) -> MathAnswer:
    """Return the marked answer of `text`. A sentence that states exactly one formula or number is reduced to it.

    math-verify's own extraction takes the last number of any text, which would reward a list of guesses, and its
    removal of units also removes a formula's last variable.
    """
    text = extract_marked_answer(text).replace("\N{MINUS SIGN}", "-")
    if len(text) > MAX_ANSWER_LENGTH:
        return MathAnswer("")
    text = _SIGNED_CURRENCY_PATTERN.sub(r"\1-", _SCALED_NUMBER_PATTERN.sub(_expand_scaled_number, text))
    text = _UPRIGHT_CONSTANT_PATTERN.sub(r"\1", text.replace("\\text{}", ""))
    formulas = list(_FORMULA_PATTERN.finditer(text))
    if formulas and not _NUMBER_PATTERN.search(_FORMULA_PATTERN.sub("", text)):
        return _reduce_sentence(text, formulas, [match[match.lastindex or 0].strip() for match in formulas])
    if _PROSE_PATTERN.search(text) and not _OPERATION_PATTERN.search(text):
        numbers = list(_NUMBER_PATTERN.finditer(text))
        return _reduce_sentence(text, numbers, [match[0] for match in numbers])
    return _split_unit(text)


def have_conflicting_units(first: str, second: str) -> bool:
    """Return whether two `MathAnswer.unit` name different units, bases or single nouns. A missing unit matches any."""
    first_words, second_words = map(_split_unit_words, (first, second))
    first_units, second_units = (
        [_UNITS[word] for word in words[:3] if word in _UNITS] for words in (first_words, second_words)
    )
    if first_units and second_units:
        is_different = any(one != other for one, other in zip(first_units, second_units, strict=False))
        is_different |= _is_speed(first_words) != _is_speed(second_words)
        return is_different or _get_exponent(first_words) != _get_exponent(second_words)
    if len(first_words) == len(second_words) == 1:
        shorter, longer = sorted((first_words[0], second_words[0]), key=len)
        return shorter.removesuffix("s").removesuffix("y") not in longer if shorter.isalpha() else shorter != longer
    return False


def _split_unit_words(unit: str) -> list[str]:
    """Return the lowercase words, exponents and currency symbols of `unit`, without `_NON_UNIT_WORDS`."""
    words = re.findall(r"[²³$€]|[^\W_²³]+", unit.lower().replace("mph", "mile per hour"))
    return [word for word in words if word not in _NON_UNIT_WORDS]


def _is_speed(words: list[str]) -> bool:
    """Return whether `words` start with a speed, such as "km/h". Amounts such as "dollars per hour" often omit it."""
    units = [_UNITS[word] for word in words[:3] if word in _UNITS]
    return len(units) > 1 and units[0] in _LENGTH_UNITS and units[1] in _SHORT_TIME_UNITS


def _get_exponent(words: list[str]) -> int:
    """Return the exponent of the unit that `words` start with, such as 2 for "square feet"."""
    return next((_EXPONENTS[word] for word in words[:2] if word in _EXPONENTS), 1)


def _reduce_sentence(text: str, matches: list[re.Match[str]], values: list[str]) -> MathAnswer:
    """Return the only distinct value of `text` with the words after it, or all of `text` if it states no one value."""
    if len(set(values)) != 1:
        return MathAnswer(text)
    preceding_words = _CLAUSE_END_PATTERN.split(text[: matches[-1].start()])[-1]
    following_words = _CLAUSE_END_PATTERN.split(text[matches[-1].end() :])[0].partition(" than ")[0]
    if _QUALIFIER_PATTERN.search(f"{' '.join(preceding_words.split()[-4:])} {' '.join(following_words.split()[:3])}"):
        return MathAnswer("")
    answer = _split_unit(values[0])
    currency = preceding_words[-1:] if preceding_words.endswith(("$", "€")) else ""
    return MathAnswer(answer.value, answer.unit or currency or following_words)


def _split_unit(text: str) -> MathAnswer:
    """Separate a trailing unit from a formula. One letter is a variable, unless it follows a number and a space."""
    if match := _BASE_PATTERN.fullmatch(TEXT_COMMAND_PATTERN.sub(r"\1", text)):
        return MathAnswer(match[1], match[2])
    if match := _DEGREES_PATTERN.fullmatch(text):
        return MathAnswer(match[1], f"degree {_TEMPERATURE_SCALES[match[2]]}".strip())
    if match := _TEXT_UNIT_PATTERN.fullmatch(text):
        unit = TEXT_COMMAND_PATTERN.sub(r" \1 ", match[2]).strip()
        if not _QUALIFIER_PATTERN.match(unit) and "\\text" not in match[1]:
            return MathAnswer(match[1], unit)
    if match := _WORD_UNIT_PATTERN.fullmatch(text):
        unit = match[2] or match[3]
        first_word = re.split(r"[ /^]", unit.lower())[0]
        is_number = bool(_NUMBER_PATTERN.fullmatch(match[1]))
        is_known_unit = first_word in _UNITS and (len(first_word) > 1 or (is_number and text[match.end(1)] == " "))
        is_noun = len(first_word) > 3 and text[match.end(1)] == " " and not _OPERATION_PATTERN.search(unit)
        if (match[2] or is_known_unit or is_noun) and not _QUALIFIER_PATTERN.search(unit):
            return MathAnswer(match[1], unit)
    return MathAnswer(text)


def _expand_scaled_number(match: re.Match[str]) -> str:
    """Return a match such as "2.5 million" in digits."""
    value = Decimal(match[1].replace(",", "")) * _SCALES[match[3].lower()]
    return f"{value.normalize():f}{(match[2] or '').strip()}"
