"""Times each reward, and an evaluation's confidence intervals against a bootstrap that resamples every score."""

import asyncio
import random
from collections.abc import Sequence

import numpy as np

from benchmarks.harness import (
    Row,
    create_temporary_directory,
    measure_seconds,
    parse_arguments,
    print_report,
    summarize_timings,
)
from marl.config import load_config
from marl.evaluation.episode_metrics import compute_evaluation_metrics
from marl.evaluation.prediction_store import EvaluationDirectory
from marl.evaluation.statistics import RESAMPLE_COUNT, bootstrap_mean
from marl.records import Episode, Group, Task
from marl.rollout.factory import create_offline_scorer
from marl.rollout.runner import RolloutRequest

CASES = {
    "f1": ("the town of Belmar {}", "Belmar"),
    "math": (r"So it is \boxed{{\frac{{{}}}{{7}}}}.", r"\frac{3}{7}"),
    "tests": ("def add(a, b):\n    return a + b  # {}", "assert add(1, 2) == 3"),
}


async def measure_reward(reward: str, count: int, repeats: int) -> Row:
    """Time `reward` on `count` answers. Each answer is unique, so that none is served from a cache."""
    scorer = create_offline_scorer(load_config({"model": "", "reward": reward}))
    template, gold = CASES[reward]
    loop = asyncio.get_running_loop()
    times = []
    for repeat in range(1 + repeats):
        start = loop.time()
        await asyncio.gather(
            *(scorer(template.format(repeat * count + index), Task("", "", (gold,))) for index in range(count))
        )
        times.append(loop.time() - start)
    return {"work": f"reward {reward}", "count": count} | summarize_timings(times[1:])


def store_evaluation(count: int) -> None:
    """Store and summarize `count` predictions: the work of `marl eval` other than running episodes."""
    requests = [
        RolloutRequest(index, Task(str(index), f"Question {index}?", ("gold",), f"set{index % 7}"), 1, 0)
        for index in range(count)
    ]
    with (
        create_temporary_directory() as directory,
        EvaluationDirectory(directory).acquire(load_config("quickstart"), {}, save_episodes=True) as writer,
    ):
        for request in writer.get_pending_requests(requests)[0]:
            scores = dict.fromkeys(("reward", "em", "f1"), request.group_id % 11 / 10)
            writer.add_group(request, Group(request.group_id, (Episode(request.task, scores=scores),)))
        compute_evaluation_metrics(writer.get_predictions(requests), 1)


def run_naive_bootstrap(scores: Sequence[float]) -> None:
    rng, values = np.random.default_rng(0), np.array(scores)
    np.quantile([rng.choice(values, len(values)).mean() for _ in range(RESAMPLE_COUNT)], [0.025, 0.975])


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=2)
    answer_count, question_count = (4, 100) if arguments.smoke else (256, 50_000)
    rows = [asyncio.run(measure_reward(reward, answer_count, arguments.repeats)) for reward in CASES]
    rng = random.Random(0)
    scores = [rng.randint(0, size) / size for size in rng.choices(range(1, 30), k=question_count)]
    for name, operation in {
        "storing and summarizing an evaluation": lambda: store_evaluation(question_count),
        "an interval, resampling every score": lambda: run_naive_bootstrap(scores),
        "an interval, marl": lambda: bootstrap_mean(scores),
    }.items():
        rows.append(
            {"work": name, "count": question_count}
            | summarize_timings([measure_seconds(operation) for _ in range(arguments.repeats)])
        )
    print_report("Scoring", rows, arguments.json, speedup=rows[-2]["seconds"] / rows[-1]["seconds"])


if __name__ == "__main__":
    main()
