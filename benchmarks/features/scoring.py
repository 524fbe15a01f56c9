"""Parsing and grading replies, and comparing evaluations."""

import functools
import itertools
from pathlib import Path

from benchmarks.features.data import SENTENCE, generate_questions
from benchmarks.features.feature import Calls, Feature, build_calls, build_separate_calls, write_rows
from marl.config import load_config
from marl.evaluation.prediction_store import EvaluationDirectory
from marl.inference.reply_parser import ReplyParser
from marl.inference.reply_syntax import JSON_CALLS, THINK_TAGS
from marl.records import Episode, Group, Task, ToolSpec
from marl.rollout.runner import RolloutRequest

SEEDS_PER_SIDE = 3
USER_CODE = "benchmarks.features.user_code"

_numerators = itertools.count()
"""No fraction is repeated, because the `math` reward caches its results."""


def prepare_predictions(directory: Path, row_count: int, reward: str, sentence_count: int = 1) -> Calls:
    reply = SENTENCE * sentence_count
    rows = (row | {"prediction": f"{reply} {row['answer']}"} for row in generate_questions(row_count))
    return build_calls("score", write_rows(directory / "rows.jsonl", rows), reward=reward)


def prepare_long_predictions(directory: Path, sentence_count: int) -> Calls:
    return prepare_predictions(directory, 300, "strict_f1", sentence_count)


def prepare_choices(directory: Path, row_count: int) -> Calls:
    fields = {"options": ["Tam Dor", "Bel Mar", "Gal Pel", "Nobody"], "answer": "A"}
    rows = (row | fields | {"prediction": f"A, because of {row['answer']}"} for row in generate_questions(row_count))
    return build_calls("score", write_rows(directory / "rows.jsonl", rows), reward="em")


def prepare_fractions(directory: Path, row_count: int) -> Calls:
    def build(interface: str) -> Calls:
        answers = (rf"\boxed{{\frac{{{next(_numerators)}}}{{7}}}}" for _ in range(row_count))
        rows = ({"prediction": answer, "answer": r"\frac{3}{7}"} for answer in answers)
        return build_calls("score", write_rows(directory / f"{interface}.jsonl", rows), reward="math")

    return build_separate_calls(build)


def prepare_reply(_: Path, call_count: int) -> Calls:
    """Parse a reply that reasons before each of `call_count` tool calls."""
    parser = ReplyParser([THINK_TAGS], JSON_CALLS)
    tools = (ToolSpec("search", "", '{"type": "object", "properties": {"query": {"type": "string"}}}'),)
    call = f'<think>{SENTENCE}</think><tool_call>{{"name": "search", "arguments": {{"query": "mayor"}}}}</tool_call>'
    return {"Python": functools.partial(parser.parse, call * call_count, tools=tools)}


def prepare_seeds(directory: Path, question_count: int) -> Calls:
    config = load_config("quickstart")
    tasks = [Task("", row["question"], (row["answer"],)) for row in generate_questions(question_count)]
    requests = [RolloutRequest(index, task, 1, 0) for index, task in enumerate(tasks)]
    for seed, side in enumerate("ab" * SEEDS_PER_SIDE):
        with EvaluationDirectory(directory / f"{side}{seed}").acquire(config, {}, save_episodes=False) as writer:
            for request in writer.get_pending_requests(requests)[0]:
                scores = dict.fromkeys(("reward", "em", "f1"), (request.group_id + seed) % 11 / 10)
                writer.add_group(request, Group(request.group_id, (Episode(request.task, scores=scores),)))
    return build_calls("compare", f"{directory}/a*", f"{directory}/b*")


FEATURES = [
    Feature("score, strict_f1", 1000, "rows", functools.partial(prepare_predictions, reward="strict_f1")),
    Feature("score, 300 long answers", 10, "sentences", prepare_long_predictions),
    Feature("score, multiple choice", 500, "rows", prepare_choices),
    Feature("score, math", 50, "rows", prepare_fractions),
    *(
        Feature(f"score, {name}'s signature", 500, "rows", functools.partial(prepare_predictions, reward=reward))
        for name, reward in {
            "verl": f"{USER_CODE}:compute_verl_reward",
            "TRL": f"{USER_CODE}:compute_trl_reward",
        }.items()
    ),
    Feature("parsing a reply", 300, "tool calls", prepare_reply),
    Feature(f"compare, {SEEDS_PER_SIDE} seeds a side", 500, "questions", prepare_seeds),
]
