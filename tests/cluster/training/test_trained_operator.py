"""MARINE's operator is trained end to end on Ray."""

import json

import pytest

import marl
from marl.runs.episode_store import read_groups
from tests.marl.workflows.operator_workflow import SETTINGS


@pytest.mark.slow
def test_supervised_and_then_rl_training_improve_the_verdicts_on_ray(ray_cluster, model, tmp_path):
    questions = tmp_path / "questions.jsonl"
    rows = ({"question": f"Which is {index}?", "answer": "mayor"} for index in range(24))
    questions.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = SETTINGS | {
        "model": model(),
        "dtype": "float32",
        "cluster": {"gpus": 0, "threads": 1},
        "data": {"train": str(questions), "eval": str(questions)},
        "policies": {"default": {"frozen": True}, "operator": {}},
        "roles": {"solver": {"max_tokens": 1}, "operator": {"system": ""}},
        "train": {"questions": 4, "episodes": 4, "lr": 0.01},
    }
    counts = marl.data_refine(settings, tmp_path / "rows", {"data.eval": None}, quiet=True)
    assert counts["verdicts"] >= counts["questions"]
    overrides = {"data.train": tmp_path / "rows/verdicts.jsonl", "data.eval": None, "train.steps": 30}
    supervised = marl.sft(settings, overrides, {"run.dir": tmp_path / "sft"}, quiet=True)
    assert supervised.metrics[-1]["loss"] < supervised.metrics[0]["loss"] / 5

    overrides = {"model": str(tmp_path / "sft"), "train.steps": 2, "train.lr": 1e-4, "run.dir": tmp_path / "rl"}
    result = marl.train(settings, overrides, quiet=True)
    # Held-out verdicts come from log-probabilities, and find the right answer wherever an attempt has it.
    assert result.metrics[-1]["eval/reward"] > 0.85
    assert any(metrics.get("grad_norm", 0) > 0 for metrics in result.metrics)
    path = min((tmp_path / "rl").glob("episodes/train-*.parquet"))
    episodes = [episode for group, _ in read_groups(path) for episode in group.episodes]
    assert {turn.role for episode in episodes for turn in episode.turns if turn.trainable} == {"operator"}
    assert sum(episode.scores.get("reward/role:operator", 0) for episode in episodes) > 0
