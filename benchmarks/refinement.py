"""Times a round of MARINE for several numbers of candidates, on an engine of fixed latency.

Every candidate differs from the reference, so each round has candidates, graphs, verdicts on the answer, conflicts and
verdicts on the steps. The judge is indifferent, so nothing is replaced.
"""

import asyncio
import json
import time
from typing import Any

import numpy as np

from benchmarks.harness import Row, parse_arguments, print_report, summarize_timings
from benchmarks.latency import FixedLatencyEngine, ask_once
from benchmarks.scripted_judge import build_choice_reply
from benchmarks.workloads import SMOLLM
from marl.agents.team import RolloutDependencies
from marl.config.refine import RefineConfig
from marl.config.team import RoleConfig
from marl.engine import EngineSpec, Reply, Request
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.models.hub import find_model
from marl.records import Task
from marl.rollout.runner import EpisodeRunner, RolloutRequest
from marl.workflows.refine.runner import RefinementWrapper

LATENCY_SECONDS = 0.1
ROUNDS = 4


def build_reply(request: Request) -> str:
    """Return text unique to `request` that matches its schema."""
    claim = f"claim {request.seed}"
    if not request.schema:
        return claim
    fields = json.loads(request.schema)["properties"]
    event = {"claim": claim, "evidence": "", "needs": [], "confidence": "low", "reference": 1, "relation": "factual"}
    field_values = {"steps": [event], "claims": [claim], "answer": 1}
    return json.dumps({name: field_values[name] for name in fields})


async def measure_rounds(chat: ChatTokenizer, batch: int, repeats: int) -> Row:
    """Return the time and the number of calls of a round with `batch` candidates."""
    engine = FixedLatencyEngine(EngineSpec("", "", 0, args={"seconds": LATENCY_SECONDS, "slots": 256}))

    async def generate(request: Request) -> Reply:
        await engine.generate(request)
        if request.allowed_tokens:
            return build_choice_reply(request, log_odds=0)
        tokens = chat.encode(build_reply(request))
        return Reply(tokens, np.zeros(len(tokens), np.float32), "string")

    unused: Any = None
    runner = EpisodeRunner(
        ask_once,
        unused,
        RolloutDependencies({"agent": RoleConfig()}, {"agent": chat}, {"agent": generate}, (), unused),
    )
    refine = RefineConfig(method="marine", batch=batch, calls=None, rounds=ROUNDS + 1, patience=ROUNDS + 1)
    times, calls = [], []
    for seed in range(repeats):
        end_times: list[float] = []

        def record_round_end(event: Any, end_times: list[float] = end_times) -> None:
            if isinstance(event, dict) and event["kind"] == "round":
                end_times.append(time.perf_counter())

        episode = await runner.run_episode(
            RolloutRequest(0, Task("", "Why?"), 1, seed, is_scored=False, wrapper=RefinementWrapper(refine)),
            on_event=record_round_end,
        )
        assert not episode.counts["unreadable"]
        times += np.diff(end_times).tolist()  # excludes the exploration round
        calls += [len(note["turns"]) for note in episode.notes if note["kind"] == "round"][1:]
    return {"candidates": batch, "calls": float(np.mean(calls)), **summarize_timings(times)}


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=3)
    chat = ChatTokenizer(find_model(SMOLLM).directory)
    rows = [
        asyncio.run(measure_rounds(chat, batch, arguments.repeats))
        for batch in ((1, 4) if arguments.smoke else (1, 4, 16))
    ]
    ratio = rows[1]["seconds"] / rows[0]["seconds"]
    print_report(
        f"A round, at {LATENCY_SECONDS} s per call", rows, arguments.json, four_over_one=ratio, speedup=4 / ratio
    )


if __name__ == "__main__":
    main()
