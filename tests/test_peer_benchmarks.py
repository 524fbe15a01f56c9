"""The comparisons with verl and TRL give every trainer the same work, and keep partial results. Nothing is timed."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.peers import runner
from benchmarks.peers.__main__ import compare_with_marl
from benchmarks.peers.job import Workload
from benchmarks.peers.trainers import Trainer, list_step_trainers
from benchmarks.varlen_attention import compute_varlen_attention
from cluster.runtime.launcher import DEFAULT_ACTOR_ENVIRONMENT
from tests.conftest import ROOT

WORKLOAD = Workload("test", "model", ["first", "second"], 1, 8, 32)
FAIL_AFTER_TWO_STEPS = """
import json, os, sys
with open(sys.argv[1], "w") as file:
    for seconds in (9, 3):
        print(json.dumps({"data": {"timing_s/step": seconds, "response_length/mean": 8}}), file=file)
    file.write('{"data": {"timi')
sys.exit(f"telemetry off: {os.environ['HF_HUB_DISABLE_TELEMETRY']} {os.environ['VLLM_NO_USAGE_STATS']}")
"""


def run_smoke_comparison(directory, *arguments):
    command = [sys.executable, "-m", "benchmarks.peers", "--smoke", "--repeats=1", "--json", f"--out={directory}"]
    environment = os.environ | DEFAULT_ACTOR_ENVIRONMENT
    output = subprocess.check_output([*command, *arguments], cwd=ROOT, env=environment, timeout=600)
    return json.loads(output.splitlines()[-1])["rows"]


def test_varlen_attention_aligns_each_sequences_queries_with_its_last_keys():
    torch.manual_seed(0)
    query, key, value = torch.randn(5, 4, 8), torch.randn(9, 2, 8), torch.randn(9, 2, 8)
    bounds = torch.tensor([0, 3, 5]), torch.tensor([0, 3, 9])
    output = compute_varlen_attention(query, key, value, *bounds, 3, 6, 0.5)
    for index, visible in enumerate([slice(0, 1), slice(0, 2), slice(0, 3), slice(3, 8), slice(3, 9)]):
        for head in range(4):
            weights = (0.5 * key[visible, head // 2] @ query[index, head]).softmax(0)
            torch.testing.assert_close(output[index, head], weights @ value[visible, head // 2])


def test_a_trainer_that_fails_keeps_its_timed_steps_and_starts_without_telemetry(tmp_path, monkeypatch):
    run_part = runner.run_part

    def run_failing_part(part, log_directory):
        command = [sys.executable, "-c", FAIL_AFTER_TWO_STEPS, str(part.progress_file)]
        return run_part(dataclasses.replace(part, command=command), log_directory)

    monkeypatch.setattr(runner, "run_part", run_failing_part)
    monkeypatch.setattr(Trainer, "warm_up_steps", 1)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
    environment = runner.build_environment(tmp_path, None)
    row = runner.measure_trainer(Trainer("verl", "tuned", "", {}), WORKLOAD, 4, 60, environment, tmp_path)
    assert (row["result"], row["error"]) == ("fail", "telemetry off: 1 1")
    assert (row["steps"], row["seconds"], row["reply_tokens"]) == (1, 3, 8)


def test_every_family_runs_once_before_any_runs_twice():
    families = [trainer.family for trainer in list_step_trainers(WORKLOAD)]
    assert set(families[:3]) == set(families) == {"marl", "verl", "TRL GRPOTrainer"}


def test_the_speedup_is_against_the_fastest_peer_and_names_it():
    seconds = {"marl, defaults": 2, "marl, on-policy": 3, "verl, tuned": 8, "TRL GRPOTrainer, tuned": 10}
    rows = [{"trainer": name, "seconds": value} for name, value in seconds.items()] + [{"trainer": "verl, defaults"}]
    assert compare_with_marl(rows, "marl, defaults") == {"speedup": 4, "against": "verl, tuned"}
    assert compare_with_marl(rows[1:], "marl, defaults") == {"speedup": None}


@pytest.mark.slow
def test_marl_and_trls_asynchronous_learner_compute_gradients_of_the_same_norm(tmp_path):
    pytest.importorskip("trl")
    ours, theirs = run_smoke_comparison(tmp_path, "--workload=short", "--learners", "--only=marl|2048")
    assert ours["reply_tokens"] == theirs["reply_tokens"]
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.05)  # bfloat16, on a CPU that has it


@pytest.mark.slow
def test_marl_and_trl_time_the_same_prompts(tmp_path):
    pytest.importorskip("trl")
    ours, theirs = run_smoke_comparison(tmp_path, "--only=marl, defaults|GRPOTrainer, tuned$")
    assert ours["prompt_tokens"] == theirs["prompt_tokens"] > 60
