"""The `math` reward: whether an answer is mathematically equivalent to a gold answer, according to math-verify.

SymPy can run indefinitely on a short input, inside C code that no signal handler interrupts. Comparisons therefore run
in worker processes, which the kernel terminates when they exceed a CPU time limit.
"""

import asyncio
import contextlib
import functools
import importlib.util
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from marl.errors import Outage, UserError
from marl.records import Task
from marl.rewards.final_answer import TEXT_COMMAND_PATTERN
from marl.rewards.math_answers import extract_math_answer, have_conflicting_units
from marl.rewards.multiple_choice import find_selected_option, get_options
from marl.rewards.qa_metrics import exact_match
from marl.system.cpu import get_cpu_count

WORKER_PATH = Path(__file__).with_name("math_worker.py")

_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]*")
_WORDS_ONLY_PATTERN = re.compile(r"(?=.*(?:[^\W\d_] ?){3})(?:[^\W\d_]|[\s,'’])+", re.DOTALL)

_executor = ThreadPoolExecutor(min(4, get_cpu_count()), "math")
_thread_state = threading.local()
"""Each thread of `_executor` keeps its worker process in the attribute `worker`."""


async def compute_math_reward(answer: str, task: Task) -> float:
    """Return 1 if the final answer in `answer` is equivalent to any gold answer, else 0.

    For a multiple-choice task, an answer that selects no option is compared with the correct option's text.
    """
    options = get_options(task)
    if not task.answers or (options and find_selected_option(answer, options)):
        return exact_match(answer, task)
    gold_texts = [options[gold] for gold in task.answers if gold in options] or task.answers
    prediction, unit = extract_math_answer(answer)
    gold_answers = tuple(
        gold.value for gold in map(extract_math_answer, gold_texts) if not have_conflicting_units(unit, gold.unit)
    )
    if answer.strip() and answer.split() in map(str.split, gold_texts):
        return 1.0
    if not prediction:
        return 0.0
    # math-verify parses a word as a product of its letters, so that "east" equals "seat". Words are compared here.
    if predicted_phrases := _parse_phrases(prediction):
        if predicted_phrases in map(_parse_phrases, gold_answers):
            return 1.0
        gold_answers = tuple(gold for gold in gold_answers if not _parse_phrases(gold))
    if prediction in gold_answers:
        return 1.0
    if not gold_answers or all(map(_INTEGER_PATTERN.fullmatch, (prediction, *gold_answers))):
        return 0.0
    return float(await asyncio.wrap_future(_executor.submit(_compare_in_worker, prediction, gold_answers)))


def require_math_verify() -> None:
    """Raise UserError if math-verify is not installed."""
    if importlib.util.find_spec("math_verify") is None:
        raise UserError("reward=math requires math-verify. Install it with: pip install 'marl-agents[math]'")


def _parse_phrases(answer: str) -> set[str]:
    """Return the items, separated by commas or "and", of an answer that has only words. Otherwise return set()."""
    text = TEXT_COMMAND_PATTERN.sub(r"\1", answer).casefold()
    if not _WORDS_ONLY_PATTERN.fullmatch(text):
        return set()
    return {"".join(item.split()) for item in re.split(r",|\band\b", text)} - {""}


@functools.lru_cache(2**14)
def _compare_in_worker(prediction: str, gold_answers: tuple[str, ...]) -> bool:
    """Return whether this thread's worker finds `prediction` equivalent to a gold answer. A timeout gives False."""
    worker = getattr(_thread_state, "worker", None)
    if worker is None or worker.poll() is not None:
        worker = _thread_state.worker = _start_worker()
    assert worker.stdin and worker.stdout
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write(json.dumps([prediction, gold_answers]).encode() + b"\n")
    response = worker.stdout.readline()
    if not response:
        worker.communicate()
        if worker.returncode != -signal.SIGPROF:  # SIGPROF is the CPU time limit.
            raise Outage(f"The worker process of reward=math exited with code {worker.returncode}.")
    return response == b"True\n"


def _start_worker() -> subprocess.Popen[bytes]:
    """Start a worker process. It exits when its stdin closes, so it does not outlive this process."""
    command = [sys.executable, "-P", str(WORKER_PATH)]  # -P keeps this directory's modules off its sys.path.
    return subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
