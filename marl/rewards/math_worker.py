"""The worker process of the `math` reward.

It reads lines of JSON `[prediction, gold_answers]`, and prints for each whether the prediction equals any gold answer.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import re
import resource
import signal
import sys
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import Expr, Rational
from sympy.parsing import sympy_parser

CPU_TIMEOUT_SECONDS = 3
"""The limit for one request. It is CPU time, so that the result does not depend on the machine's load."""
MAX_MEMORY_BYTES = 4 * 2**30
SMALL_NUMBER_THRESHOLD = 1e-3
RELATIVE_TOLERANCE = 1e-3
"""Relative to the gold answer. It applies if both numbers are below `SMALL_NUMBER_THRESHOLD` in magnitude."""
EXTRACTION_CONFIG = LatexExtractionConfig(
    normalization_config=dataclasses.replace(LatexExtractionConfig().normalization_config, units=False)
)
"""The caller removes units. math-verify would also take the h of a formula for hours."""


def restrict_sympy_parser() -> None:
    """Patch SymPy's parser to accept only a number or a name, because it passes any string it receives to `eval`."""
    original_stringify = sympy_parser.stringify_expr

    def stringify_if_safe(text: str, *arguments: Any) -> str:
        if not re.fullmatch(r"[-+0-9./eE ]+|\w+", text):
            raise ValueError("the expression is not a number or a name")
        return original_stringify(text, *arguments)

    sympy_parser.stringify_expr = stringify_if_safe


@functools.lru_cache(1024)
def parse_latex(latex: str) -> list[Any]:
    """Return the possible interpretations of `latex`, in the form that math-verify's `verify` takes."""
    latex = re.sub(r"\\?\$|\n", " ", latex)
    expressions = parse(f"${latex}$", [EXTRACTION_CONFIG], extraction_mode="first_match", parsing_timeout=0)
    # math-verify parses the e of 4.5e33 as Euler's number, and only E as a power of ten. Either may be intended.
    if re.fullmatch(r"-?[0-9.]+e[-+]?[0-9]+", latex):
        return expressions + parse_latex(latex.upper())
    return expressions


def is_equivalent(gold: Any, prediction: Any) -> bool:
    """Return whether math-verify finds the expressions equal, and small numbers also agree in relative terms."""
    if not verify(gold, prediction, timeout_seconds=None):
        return False
    # math-verify rounds to a fixed number of decimals, which makes 1.6e-19 equal to 9.1e-31.
    if isinstance(gold, Expr) and isinstance(prediction, Expr):
        symbols = sorted(gold.free_symbols | prediction.free_symbols, key=str)
        point = {symbol: 1 + Rational(1, 7 + index) for index, symbol in enumerate(symbols)}
        with contextlib.suppress(TypeError, ValueError, ArithmeticError):  # One of them has no finite value.
            # SymPy's floats have no smallest exponent, so 1/300! does not underflow.
            gold_value, predicted_value = (value.doit().subs(point).evalf() for value in (gold, prediction))
            if gold.is_zero and prediction.is_Number:
                return bool(prediction.is_zero)
            if gold_value and max(abs(gold_value), abs(predicted_value)) < SMALL_NUMBER_THRESHOLD:
                return bool(abs(predicted_value - gold_value) <= RELATIVE_TOLERANCE * abs(gold_value))
    return True


def main() -> None:
    logging.disable()
    # The first comparison imports much of SymPy, which must not count toward a request's time limit.
    verify(parse_latex(r"\frac{1}{2}"), parse_latex(r"\sqrt{x}"), timeout_seconds=None)
    restrict_sympy_parser()
    with contextlib.suppress(ValueError):  # The limit is already lower, or the platform does not support it.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    for line in sys.stdin:
        prediction, gold_answers = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)  # SIGPROF has no handler, so it kills the process.
        is_correct = any(
            is_equivalent(gold_expression, predicted_expression)
            for gold in gold_answers
            for gold_expression in parse_latex(gold)
            for predicted_expression in parse_latex(prediction)
        )
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(is_correct, flush=True)


if __name__ == "__main__":
    main()
