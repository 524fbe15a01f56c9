"""Comparisons with several seeds on each side."""

import numpy as np
import pytest
from typer.testing import CliRunner

import marl
from marl.cli import app
from marl.config import load_config
from marl.evaluation.statistics import estimate_difference_over_seeds
from marl.records import Episode, Group, Task
from marl.runs.episode_store import write_episodes
from marl.runs.run_directory import RunDirectory


def store_run(path, scores):
    run = RunDirectory(path)
    with run.acquire(load_config({"model": "unused"}), {}):
        episodes = [
            Episode(Task("", f"question {index}"), scores=dict.fromkeys(["reward", "f1", "em"], score))
            for index, score in enumerate(scores)
        ]
        groups = [(Group(index, (episode,)), None) for index, episode in enumerate(episodes)]
        write_episodes(run.get_episodes_path("eval", 1), groups)


def test_interval_over_three_seeds_covers_the_true_difference():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(100):
        difficulty = rng.normal(size=50)
        first, second = (difficulty + rng.normal(0, 0.1, (3, 1)) + rng.normal(0, 0.1, (3, 50)) for _ in range(2))
        interval = estimate_difference_over_seeds(first, second + 1)
        covered_count += interval.low <= 1 <= interval.high
        assert interval.low > 0
    assert covered_count >= 95


def test_each_side_takes_a_glob_a_list_or_commas_and_its_seeds_widen_the_interval(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store_run("base", [0.1, 0.3])
    for seed, gain in enumerate([0.1, 0.2, 0.3]):
        store_run(f"new-{seed}", [0.1 + gain, 0.3 + gain, 1.0])
    result = marl.compare("base", "new-*")
    assert result == marl.compare(["base"], ["new-0", "new-1", "new-2", "new-0"])
    assert result == marl.compare("base", "new-0,new-1,new-2")
    assert (result["questions"], result["only_second"], result["second_runs"]) == (2, 1, 3)
    assert result["f1/second_runs"] == pytest.approx([0.3, 0.4, 0.5])
    half_width = 4.303 * 0.1 / np.sqrt(3)  # Student's t with 2 degrees of freedom
    assert (result["f1"], result["f1/high"]) == pytest.approx((0.2, 0.2 + half_width), abs=0.01)
    assert "means of 1 and 3 runs" in CliRunner().invoke(app, ["compare", "base", "new-*"]).output
    with pytest.raises(marl.UserError, match=r"old-\* is not a run"):
        marl.compare("old-*", "base")
