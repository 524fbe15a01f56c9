"""Times MARS steps with slow tools, against a synchronous turn-by-turn loop on the same engines and learner."""

import asyncio
import functools
import os
import random
from pathlib import Path
from typing import Any

import marl
from benchmarks import workloads
from benchmarks.harness import GPU, create_temporary_directory, parse_arguments, print_report, summarize_timings
from marl.config import load_config
from marl.config.data import SearchConfig
from marl.retrieval.factory import build_corpus_index
from marl.retrieval.index import PassageIndex

MEAN_TOOL_SECONDS = 0.2
CORPUS_VARIABLE = "MARL_BENCHMARK_CORPUS"
LOOPS = {
    "turn by turn": {
        "workflow": "benchmarks.lockstep:run_in_lockstep",
        "train.max_staleness": 0,
        "rollout.tool_cache": 0,
    },
    "marl, staleness 0": {"train.max_staleness": 0},
    "marl, staleness 1": {"train.max_staleness": 1},
}


@functools.cache
def _open_index() -> PassageIndex:
    return PassageIndex(build_corpus_index(SearchConfig(corpus=os.environ[CORPUS_VARIABLE])))


async def search(query: str) -> list[marl.Passage]:
    """Finds passages by keywords."""
    rng = random.Random(query)
    await asyncio.sleep(rng.expovariate(1 / MEAN_TOOL_SECONDS))
    if CORPUS_VARIABLE in os.environ:
        return _open_index().search(query, 3)
    words = [[f"w{rng.randrange(500, 2000)}" for _ in range(rng.randrange(20, 120))] for _ in range(3)]
    return [marl.Passage(str(index), "", " ".join(passage_words)) for index, passage_words in enumerate(words)]


def build_settings(model: str, questions: str, question_count: int) -> dict[str, Any]:
    """Return the quickstart's settings, changed to make two searches in each episode."""
    overrides = {
        "model": model,
        "data.train": questions,
        "search.corpus": None,
        "tools.search": "benchmarks.dual_system:search",
    }
    overrides |= {
        "options.prefill": ["Search:", "Search:", "Answer:"],
        "train.questions": question_count,
        "train.lr": 1e-6,
    }
    overrides |= {"reward": "f1", "search.top_k": 4, "train.episodes": 8, "roles.system1.max_context": 144}
    overrides |= {"roles.system1.max_tokens": 20, "roles.system2.max_tokens": 20}
    return load_config("quickstart", [overrides, {"cluster.gpus": int(GPU)}]).model_dump()


def build_random_case(directory: Path, shape: dict[str, int], question_count: int) -> dict[str, Any]:
    """Return settings for a random model of `shape` and random questions, both written to `directory`."""
    questions = workloads.write_questions(directory / "questions.jsonl", workloads.generate_prompts(1000, 10, 30))
    settings = build_settings(
        workloads.create_random_model(directory / "model", shape, mean_reply=100 if GPU else 10),
        questions,
        question_count,
    )
    role = {"max_tokens": 256, "max_context": 4096} if GPU else {"max_tokens": 20, "max_context": 512}
    return settings | {"roles": {"system1": role, "system2": role}}


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=4)
    rows = []
    speedups = {}
    with create_temporary_directory() as directory:
        if GPU and not arguments.smoke:
            cases = {"1.7B": build_random_case(directory, workloads.QWEN3_1_7B, 8)}
        else:  # a CPU spends far longer on a real model than on tools; with a tiny one, tool latency dominates
            cases = {} if arguments.smoke else {"SmolLM2-135M": build_settings(workloads.SMOLLM, "encyclopedia", 2)}
            cases["tiny model"] = build_random_case(directory, workloads.TINY, 4)
        for case, settings in cases.items():
            os.environ.pop(CORPUS_VARIABLE, None)
            if settings["data"]["train"] == "encyclopedia":
                os.environ[CORPUS_VARIABLE] = "encyclopedia"
            times = {}
            for loop, overrides in LOOPS.items():
                steps = workloads.run_timed_steps(settings, overrides, 8 if GPU else 1, arguments.repeats)
                times[loop] = summarize_timings([step["seconds"] for step in steps])
                rows.append({"case": case, "loop": loop} | times[loop])
            speedups[case] = times["turn by turn"]["seconds"] / times["marl, staleness 1"]["seconds"]
    print_report("Seconds per MARS step", rows, arguments.json, speedup=next(iter(speedups.values())), **speedups)


if __name__ == "__main__":
    main()
