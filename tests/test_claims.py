import asyncio
import json
import os
import subprocess
import sys
from statistics import fmean

import pytest

from benchmarks.claims import tasks
from benchmarks.claims.demonstrations import generate_demonstrations
from benchmarks.claims.experiments import EXPERIMENTS
from benchmarks.claims.report import estimate_paired_difference
from marl.config import load_config
from marl.config.ineffective_settings import check_ineffective_settings
from marl.rollout.factory import load_workflow
from tests.conftest import ROOT


@pytest.mark.parametrize("experiment", EXPERIMENTS, ids=lambda experiment: experiment.name)
def test_every_arm_has_the_same_episodes_and_differs_from_the_others(experiment):
    configs = [load_config(experiment.recipe, ["model=tiny", *overrides]) for overrides in experiment.arms.values()]
    for config in configs:
        assert callable(load_workflow(config))
        assert config.train == configs[0].train
        assert not check_ineffective_settings(config, is_resuming=False)
    assert len({config.model_dump_json() for config in configs}) == len(configs)


def test_exactly_one_of_a_varying_number_of_pages_has_the_answer():
    page_counts = set()
    for row in tasks.build_questions(tasks.HELD_OUT_TOWNS, include_record=False):
        town = row["question"].split()[0]
        for keyword in tasks.KEYWORDS[:3]:
            passages = asyncio.run(tasks.search(f"{town} {keyword}"))
            assert sum(row["answer"] in passage.text for passage in passages) == 1
            page_counts.add(len(passages))
    assert page_counts == set(range(1, tasks.MAX_PAGES + 1))
    assert asyncio.run(tasks.search("keyword0 town0")) == []


def test_demonstrated_notes_serve_the_purpose_seven_times_in_nine():
    has_purpose = []
    for system, request, reply, *_ in generate_demonstrations(600):
        *document_words, purpose = request["content"].split()
        if system["content"] == "Summarize." and purpose in document_words:
            has_purpose.append(purpose in reply["content"].split())
    # Two thirds are deliberate, and a random note has three of the nine facts.
    assert fmean(has_purpose) == pytest.approx(2 / 3 + 1 / 3 * 3 / 9, abs=0.05)


def test_interval_pairs_the_seeds():
    consistent = estimate_paired_difference([0.1, 0.5, 0.8], [0.2, 0.6, 0.9])
    assert (consistent.low, consistent.mean, consistent.high) == pytest.approx((0.1, 0.1, 0.1))
    # The differences have mean 1 and standard error 1 / sqrt(7), and Student's t with 7 degrees of freedom is 2.365.
    inconsistent = estimate_paired_difference([0] * 8, [0, 2] * 4)
    assert (inconsistent.low, inconsistent.high) == pytest.approx((0.106, 1.894), abs=0.02)


@pytest.mark.slow
def test_command_trains_every_arm_and_resumes(tmp_path, fork_variables):
    overrides = ["train.steps=1", "train.questions=2", "data.eval_limit=2"]
    command = [
        sys.executable,
        "-m",
        "benchmarks.claims",
        "--seeds=1",
        "--examples=100",
        f"--out={tmp_path}",
        *overrides,
    ]

    def run_command():
        subprocess.run(command, cwd=ROOT, env=os.environ | fork_variables, check=True, timeout=900)
        return {path: path.read_text() for path in tmp_path.glob("seed-0/*/metrics.jsonl")}

    metrics = run_command()
    arms = [arm for experiment in EXPERIMENTS for arm in experiment.arms]
    (results,) = json.loads((tmp_path / "claims.json").read_text())
    assert list(results) == arms and len(metrics) == len(arms)
    assert all(f"| {arm} |" in (tmp_path / "claims.md").read_text() for arm in arms)
    assert run_command() == metrics
