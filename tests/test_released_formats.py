"""A run, an evaluation and an export that release 0.1.0 (commit 021ce30) stored still open, and the run resumes.

The archive holds the working directory of these commands, with the model in a Hugging Face cache under `hub/`:

    marl train team.yaml
    marl eval runs/team-18d9bd
    marl export runs/team-18d9bd export

The team searches, and trains an adapter, a full model and a critic by MARFT. Never regenerate the archive.
"""

import json
import shutil
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

import marl
from marl.runs.episode_store import read_groups, write_episodes

ARCHIVE = Path(__file__).parent / "fixtures" / "release-0.1.0.tar.xz"
RUN = Path("runs/team-18d9bd")
EVALUATION = RUN / "evaluations" / "step-000002-ae2612"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Unpack the archive. Its settings name the directory in which it was made, so the project has also moved."""
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_same_command_finds_the_default_run_directory_and_resumes(start_forking_ray):
    stored_metrics = read_json_lines(RUN / "metrics.jsonl")
    with start_forking_ray():
        result = marl.train("team.yaml", "train.steps=3", quiet=True)
    assert result.dir == RUN.resolve()
    assert result.metrics[: len(stored_metrics)] == stored_metrics
    (new_step,) = (line for line in result.metrics[len(stored_metrics) :] if "reward" in line)
    assert new_step["step"] == 3
    assert json.loads((RUN / "run.json").read_text())["format"] == 2
    assert [len(list(read_groups(path))) for path in sorted(RUN.glob("episodes/train-*"))] == [2] * 3
    assert result.code_change.startswith("From step 3, the definition of em, f1")
    assert result.gain is None
    comparison = marl.compare(EVALUATION, RUN)
    assert comparison["rescored"] and "reward" not in comparison
    assert new_step["logprob_gap"] < 1e-4
    assert json.loads((RUN / "checkpoints/step-000003/state.json").read_text())["ledger"] == {"next": 6, "open": []}

    # One more Adam step moves a weight by a few times train.lr at most, so the stored adapter was the starting point.
    resumed = load_file(marl.export(RUN, "resumed") / "reader/adapter_model.safetensors")
    torch.testing.assert_close(resumed, load_file("export/reader/adapter_model.safetensors"), rtol=0, atol=3e-3)


def test_checkpoint_exports_the_same_weights():
    exported = marl.export(RUN, "exported-again")
    for name in ("default/model.safetensors", "reader/adapter_model.safetensors"):
        torch.testing.assert_close(load_file(exported / name), load_file(f"export/{name}"), rtol=0, atol=0)


def test_episodes_are_read_whole():
    groups = [group for path in sorted(RUN.glob("episodes/train-*")) for group, _ in read_groups(path)]
    assert [len(group.episodes) for group in groups] == [4] * 4
    for episode in (episode for group in groups for episode in group.episodes):
        assert [turn.role for turn in episode.turns] == ["reader", "solver"]
        assert [call.tool for call in episode.calls] == ["search"]
        assert all(len(turn.tokens) == len(turn.logprobs) > 0 for turn in episode.turns)


@pytest.mark.parametrize("pattern", ["episodes/train-*", "episodes/eval-*", "evaluations/*/episodes/*"])
def test_stored_prompts_are_read_whole_and_survive_conversion_to_the_current_format(pattern):
    path = min(RUN.glob(pattern))
    expected_prompts = [turn["prompt"] for turns in pq.read_table(path)["turns"].to_pylist() for turn in turns]
    assert expected_prompts and all(expected_prompts)
    converted_path = Path("converted.parquet")
    write_episodes(converted_path, read_groups(path))
    for groups in map(read_groups, (path, converted_path)):
        turns = [turn for group, _ in groups for episode in group.episodes for turn in episode.turns]
        assert [turn.prompt.tolist() for turn in turns] == expected_prompts


def test_evaluation_is_scored_compared_and_viewed():
    assert marl.score(EVALUATION / "predictions.jsonl")["count"] == 2
    assert marl.compare(RUN, EVALUATION)["questions"] == 2
    viewer = marl.view(RUN, EVALUATION, port=0)
    try:
        assert httpx.get(viewer.url, follow_redirects=True, trust_env=False).is_success
        runs = httpx.get(f"{viewer.url}api/runs", trust_env=False).json()
        for run, split in zip(runs, ("train", "evaluation"), strict=True):
            query = {"run": run["name"], "split": split, "file": 1, "row": 0}
            response = httpx.get(f"{viewer.url}api/group", params=query, trust_env=False)
            assert [turn["role"] for turn in response.json()[0]["turns"]] == ["reader", "solver"]
    finally:
        viewer.close()


def test_export_gives_the_stored_answer_without_its_corpus_or_code():
    prediction = read_json_lines(EVALUATION / "predictions.jsonl")[0]
    Path("passages.jsonl").unlink()
    Path("team.py").unlink()
    episode = marl.ask("export", prediction["question"], quiet=True)
    assert episode.answer == prediction["prediction"]
    assert episode.calls[0].result[0].title in prediction["question"]
