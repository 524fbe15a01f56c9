"""Measures the CPU time of the driver, and of all processes, for a training step of 5 million tokens.

Each checkout runs `benchmarks/driver_cpu_run.py`: `marl.train`, with an engine and a learner that compute nothing.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Row, create_temporary_directory, parse_arguments, print_report
from benchmarks.workloads import TINY, create_random_model, write_questions

ROOT = Path(__file__).parents[1]
GROUP_SIZE = 8


def build_settings(directory: Path, question_count: int, token_count: int, turn_count: int, steps: int) -> Row:
    """Return the settings of a run whose steps have `token_count` distinct tokens, a quarter of them sampled."""
    script = ROOT / "benchmarks" / "driver_cpu_run.py"
    episode_tokens = token_count // (question_count * GROUP_SIZE)
    reply_tokens = episode_tokens // turn_count // 4
    questions = write_questions(directory / "questions.jsonl", (f"w{index + 3}" for index in range(question_count)))
    return {
        "model": create_random_model(directory / "model", TINY),
        "dtype": "float32",
        "workflow": f"{script}:converse",
        "options": {"turn_count": turn_count, "message_tokens": 3 * reply_tokens},
        "reward": f"{ROOT / 'benchmarks' / 'rewards.py'}:compute_hash_reward",
        "engine": {"kind": f"{script}:create_engine"},
        "roles": {"agent": {"max_tokens": reply_tokens, "max_context": episode_tokens + 20 * turn_count}},
        "data": {"train": questions, "eval": questions, "eval_limit": 0},
        "train": {"steps": steps, "questions": question_count, "episodes": GROUP_SIZE, "max_staleness": 0},
        "cluster": {"gpus": 0},
        "run": {"dir": str(directory / "run")},
    }


def measure_checkout(checkout: Path, question_count: int, token_count: int, turn_count: int, repeats: int) -> Row:
    """Train with the source in `checkout`, and return the means over `repeats` steps after a warm-up step."""
    with create_temporary_directory() as directory:
        settings = build_settings(directory, question_count, token_count, turn_count, 1 + repeats)
        command = [sys.executable, "-P", ROOT / "benchmarks" / "driver_cpu_run.py", json.dumps(settings)]
        output = subprocess.check_output(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)})
        file_bytes = (directory / "run" / "episodes" / "train-000001.parquet").stat().st_size
    steps = json.loads(output.splitlines()[-1])
    means = {name: statistics.mean(step[name] for step in steps) for name in steps[0]}
    row = {"checkout": str(checkout), "turns": turn_count, **means, "file_megabytes": file_bytes / 1e6}
    print(json.dumps(row), file=sys.stderr)  # An interrupted benchmark keeps its finished rows.
    return row


def main() -> None:
    arguments = parse_arguments(
        __doc__,
        repeats=2,
        baseline="another checkout to measure too, such as that of release 0.1.0",
        turns="the turns per episode, separated by commas (default: 5,50)",
    )
    question_count, token_count = (2, 20_000) if arguments.smoke else (32, 5_000_000)
    checkouts = [ROOT, Path(arguments.baseline).resolve()] if arguments.baseline else [ROOT]
    rows = []
    speedups = []
    for turn_count in map(int, (arguments.turns or "5,50").split(",")):
        current, *baselines = (
            measure_checkout(checkout, question_count, token_count, turn_count, arguments.repeats)
            for checkout in checkouts
        )
        rows += [current, *baselines]
        speedups += [baseline["driver_cpu"] / current["driver_cpu"] for baseline in baselines]
    print_report("Seconds per training step", rows, arguments.json, speedup=min(speedups, default=None))


if __name__ == "__main__":
    main()
