"""The benchmarks still run, and their baselines do the work that they are said to do. Nothing here is timed."""

import asyncio
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.lockstep import Barrier
from benchmarks.operators.reply_cache import ReplyCache
from cluster.runtime.launcher import DEFAULT_ACTOR_ENVIRONMENT
from marl.engine import Reply, Request
from tests.conftest import ROOT
from tests.docs_runner import parse_benchmark_arguments

BENCHMARKS = sorted(
    path.relative_to(ROOT).parts[1].removesuffix(".py")
    for path in ROOT.glob("benchmarks/**/*.py")
    if path.parent.name in ("benchmarks", "features", "peers")
    and re.search(r"= parse_arguments\(\s*__doc__", path.read_text())
)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_imports_and_is_documented(name):
    parse_benchmark_arguments(f"benchmarks.{name}", ["--smoke", "--json"])
    assert any(re.search(rf"benchmarks\.{name}\b|`{name}`", page.read_text()) for page in ROOT.glob("docs/*.md"))


@pytest.mark.parametrize("name", ["learner", "weight_sync", "orchestration", "limits"])
@pytest.mark.slow
def test_a_benchmark_ends_with_a_line_of_json(name, fork_variables):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--smoke", "--repeats=1", "--json"]
    # With the actors' variables already set, the benchmark does not re-execute itself.
    environment = os.environ | DEFAULT_ACTOR_ENVIRONMENT | fork_variables
    result = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment, timeout=600).splitlines()[-1])
    assert all(row["seconds"] > 0 for row in result["rows"])
    assert (result["speedup"] is None) == (name == "limits")


def test_the_turn_by_turn_baseline_waits_for_the_slowest_call_and_no_longer():
    barrier, log = Barrier(), []

    async def make_call(turn, delay):
        log.append(("start", turn))
        for _ in range(delay):
            await asyncio.sleep(0)
        log.append(("end", turn))

    async def run_episode(delay):
        for turn in range(2):
            await barrier.wrap_function(make_call)(turn, delay)

    async def main():
        await asyncio.gather(*map(run_episode, (1, 9, 5)))

    asyncio.run(main())
    assert log == [(event, turn) for turn in range(2) for event in ("start", "end") for _ in range(3)]


def test_reply_cache_shares_identical_requests_and_survives_a_partial_line(tmp_path):
    path = tmp_path / "replies.jsonl"
    generated_seeds = []

    async def generate(request):
        generated_seeds.append(request.seed)
        return Reply(np.array([request.seed], np.int32), np.array([-0.1], np.float32), "end")

    def sample_tokens(*settings):
        cache = ReplyCache(generate, path)
        requests = [Request(np.array([5], np.int32), 1, temperature, seed) for temperature, seed in settings]
        return [asyncio.run(cache.generate(request)).tokens[0] for request in requests]

    assert sample_tokens((0, 1), (0, 2), (1, 3), (1, 4), (1, 3)) == [1, 1, 3, 4, 3]
    path.write_text(path.read_text()[:-5])
    assert sample_tokens((1, 3), (1, 4)) == sample_tokens((1, 3), (1, 4)) == [3, 4]
    assert generated_seeds == [1, 3, 4, 4]
