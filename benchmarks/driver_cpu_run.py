"""One run of `benchmarks.driver_cpu`, with the source in the working directory, which may be that of release 0.1.0.

It takes the settings as JSON, and prints a JSON list with the CPU seconds of each step after the first.
"""

import contextlib
import itertools
import json
import pkgutil
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil

import marl
from actors.engines import ENGINES
from marl.engine import EngineSpec, Reply, Request

TOKEN_RANGE = (3, 2048)
"""The ids of the words of `benchmarks.workloads.create_random_model`."""
WORDS = np.array([f"w{token}" for token in range(TOKEN_RANGE[1])], dtype=object)
MESSAGE_RNG = np.random.default_rng(0)


async def converse(task: marl.Task, team: marl.Team, *, turn_count: int, message_tokens: int) -> str:
    """Send one agent `turn_count` messages of random words, and return its last reply."""
    agent = team.agent("agent")
    for _ in range(turn_count):
        turn = await agent.ask(" ".join(WORDS[MESSAGE_RNG.integers(*TOKEN_RANGE, message_tokens)]))
    return turn.text


def create_engine(spec: EngineSpec) -> Any:
    """Return an engine that loads and scores weights as usual, but replies with random tokens."""

    async def generate(request: Request) -> Reply:
        rng = np.random.default_rng(request.seed)
        tokens = rng.integers(*TOKEN_RANGE, request.max_tokens, np.int32)
        tokens[-1] = request.end_tokens[0]
        return Reply(tokens, -rng.random(len(tokens), np.float32), "end")

    engine = pkgutil.resolve_name(ENGINES["transformers"])(spec)
    engine.generate = generate
    return engine


def patch_learner(class_path: str, method_name: str) -> contextlib.AbstractContextManager[Any]:
    """Make the driver start learner ranks that receive their packs, and then train on none of them."""
    actor_class = pkgutil.resolve_name(class_path)

    def skip_packs(actor: Any, minibatches: dict[str, Any], learning_rates: dict[str, float]) -> Any:
        return getattr(actor_class, method_name)(actor, {name: [] for name in minibatches}, learning_rates)

    return mock.patch(class_path, type(actor_class.__name__, (actor_class,), {method_name: skip_packs}))


def read_descendant_cpu_seconds() -> Counter[str]:
    """Return the CPU time so far of the batch actor, and of all processes that the driver has started."""
    seconds: Any = Counter()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds["descendants"] += times.user + times.system
            if "BatchActor" in process.name():
                seconds["batch_actor"] += times.user + times.system
    return seconds


def main() -> None:
    if Path("cluster/ranks.py").exists():  # Release 0.1.0.
        learner_patch = patch_learner("cluster.ranks.LearnerHost", "step")
        log_method_path = "marl.runs.folder.Run.log"
    else:
        learner_patch = patch_learner("cluster.training.learner_group.LearnerActor", "train_step")
        log_method_path = "marl.runs.run_directory.RunDirectory.append_metrics"
    log_metrics = pkgutil.resolve_name(log_method_path)
    readings = []

    def log_and_measure(run: Any, metrics: dict[str, Any]) -> None:
        log_metrics(run, metrics)
        # The driver's clock is read twice, so that no step includes the time to list the processes.
        readings.append((metrics, time.process_time(), read_descendant_cpu_seconds(), time.process_time()))

    with learner_patch, mock.patch(log_method_path, log_and_measure):
        marl.train(json.loads(sys.argv[1]), quiet=True)
    steps = [
        {
            "tokens": metrics["tokens/learned"],
            "driver_cpu": end_time - start_time,
            "batch_actor_cpu": after["batch_actor"] - before["batch_actor"],
            "total_cpu": end_time - start_time + after["descendants"] - before["descendants"],
            "seconds": metrics["seconds"],
        }
        for (_, _, before, start_time), (metrics, end_time, after, _) in itertools.pairwise(readings)
    ]
    print(json.dumps(steps))


if __name__ == "__main__":
    main()
