"""The held-out split, detection of train/eval overlap, and the digest of a dataset."""

import hashlib
import unicodedata
from collections import Counter

from pydantic_core import to_json

from marl.errors import UserError
from marl.records import Task


def split_holdout(tasks: list[Task], fraction: float, source_name: str = "") -> tuple[list[Task], list[Task]]:
    """Return the training tasks and the held-out tasks: those whose question hashes to less than `fraction` in [0, 1).

    A question therefore stays in its split when the file is shuffled or extended. The held-out tasks are sorted by
    hash, so that any prefix of them is a uniform sample. Raise UserError if either split is empty.
    """
    train_tasks = []
    held_out = []
    for task in tasks:
        position = _hash_to_unit_interval(get_question_text(task))
        if position < fraction:
            held_out.append((position, task))
        else:
            train_tasks.append(task)
    if not train_tasks or not held_out:
        source_suffix = f" in {source_name}" if source_name else ""
        empty_split = "evaluation" if train_tasks else "training"
        raise UserError(
            f"data.holdout={fraction:g} leaves none of the {len(tasks)} questions{source_suffix} for {empty_split}; "
            "set data.eval to a separate file, or change data.holdout"
        )
    held_out.sort(key=lambda pair: (pair[0], pair[1].question, pair[1].answers, pair[1].id))
    return train_tasks, [task for _, task in held_out]


def compute_task_digest(tasks: list[Task]) -> str:
    """Return a short hash of the tasks' content, in order."""
    hasher = hashlib.blake2b(digest_size=8)
    for task in tasks:
        hasher.update(to_json((task.question, task.answers, task.source)) + _encode_inputs(task))
    return hasher.hexdigest()


def compute_input_digest(task: Task) -> str:
    """Return a short hash of the task's messages and metadata, or "" if it has neither."""
    inputs = _encode_inputs(task)
    return hashlib.blake2b(inputs, digest_size=8).hexdigest() if inputs else ""


def _encode_inputs(task: Task) -> bytes:
    """Return the messages and the metadata as bytes, which are empty for the tasks that release 0.1.0 read."""
    return ascii((task.messages, task.metadata)).encode() if task.messages or task.metadata else b""


def describe_overlap(train_tasks: list[Task], eval_tasks: list[Task]) -> str | None:
    """Return a warning if any evaluation question is also a training question, or else None."""
    if not eval_tasks:
        return None
    eval_keys = list(map(get_question_key, eval_tasks))
    shared_keys = set(eval_keys).intersection(map(get_question_key, train_tasks))
    leaked_tasks = [task for task, key in zip(eval_tasks, eval_keys, strict=True) if key in shared_keys]
    if not leaked_tasks:
        return None
    counts_by_source = Counter(task.source for task in leaked_tasks if task.source)
    breakdown = ", ".join(f"{count:,} in {name}" for name, count in counts_by_source.items())
    if breakdown:
        breakdown = f" ({breakdown})"
    return (
        f"The training and evaluation questions overlap: {len(leaked_tasks):,} of the {len(eval_tasks):,} evaluation "
        f"questions{breakdown} are also trained on, such as {leaked_tasks[0].question[:100]!r}."
    )


def get_question_key(task: Task) -> str:
    """Return a deduplication key that ignores letter case, whitespace and final punctuation.

    Search-R1 appends a question mark to the questions that it copies from other datasets.
    """
    return _normalize_question(get_question_text(task)).rstrip("?.。 ")


def get_question_text(task: Task) -> str:
    """Return the question or, if the task only seeds an environment, a hash that identifies the seed."""
    return task.question or compute_input_digest(task)


def _normalize_question(question: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", question).casefold().split())


def _hash_to_unit_interval(question: str) -> float:
    """Return a number in [0, 1) that depends only on `question`, regardless of its letter case and whitespace."""
    return int.from_bytes(hashlib.blake2b(_normalize_question(question).encode(), digest_size=6).digest()) / 2**48
