"""`marl eval`, `marl compare` and `marl data curate`. One test runs on Ray; the others run the team in this process."""

import asyncio
import errno
import json
import os
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import marl
from cluster import commands
from cluster.rollout import evaluation
from marl.api.curation import data_curate
from marl.api.evaluation import compare
from marl.cli import app
from marl.config import load_config
from marl.evaluation.fingerprint import compute_evaluation_fingerprint
from marl.records import Episode, Group, Task
from marl.rollout.factory import create_runner, validate_team
from marl.runs.episode_store import read_groups, write_episodes
from marl.runs.run_directory import RunDirectory
from tests.mock_endpoint import MockChatEndpoint, get_last_message

attempt_counts = Counter()
"""The number of completed episodes for each question."""
injected_errors = {}
"""The exception that the workflow raises for a question."""


async def run_scripted_workflow(task, team, *, bonus: int = 0):
    """Answer a question such as "a 3" correctly in its first 3 + `bonus` episodes, and incorrectly afterward."""
    if task.question in injected_errors:
        raise injected_errors[task.question]
    attempt_counts[task.question] += 1
    return "right" if attempt_counts[task.question] <= int(task.question.split()[1]) + bonus else "wrong"


async def run_tool_workflow(task, team):
    await team.agent("a").ask(task.question)
    await team.call("echo", text=task.question)
    return task.question


def echo_text(text: str):
    return text


def write_questions(path, *questions):
    rows = [{"id": "same", "question": question, "answer": "right"} for question in questions]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def settings(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = {"eval": write_questions(tmp_path / "q.jsonl", "a 9", "b 9", "c 0", "d 1")}
    roles = {"a": {"max_tokens": 4, "max_context": 128}}
    return {
        "model": model(),
        "workflow": f"{__name__}:run_scripted_workflow",
        "roles": roles,
        "data": data,
        "cluster": {"gpus": 0},
    }


@pytest.fixture
def in_process_rollouts(monkeypatch):
    """Run episodes in this process instead of on Ray."""

    def run_with_fake_manager(plan, use_manager):
        pools = dict.fromkeys(plan.config.role_pools.values())  # The workflows of these tests call no engine.
        runner = create_runner(plan.config, {}, pools, (), None)
        return asyncio.run(use_manager(SimpleNamespace(generate_group=runner.run_group, episode_capacity=1)))

    monkeypatch.setattr(commands, "run_with_rollout_manager", run_with_fake_manager)
    attempt_counts.clear()
    injected_errors.clear()


def run_command(*arguments):
    """Run a `marl` command in this process, and return the words of each line of its output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return [line.split() for line in result.stdout.splitlines()]


def get_verdict(request_body):
    """Judge "a 9" as correct, give an unparsable verdict for "b 9", and judge the others as incorrect."""
    prompt = get_last_message(request_body)
    if '"a 9"' in prompt:
        return "correct"
    return "?" if "b 9" in prompt else "incorrect"


def test_evaluation_on_ray_with_a_tool_and_a_judge(settings, tmp_path, start_forking_ray):
    with start_forking_ray(), MockChatEndpoint(get_verdict) as endpoint:
        settings["roles"]["j"] = {"policy": "remote"}
        settings |= {
            "workflow": f"{__name__}:run_tool_workflow",
            "tools": {"echo": f"{__name__}:echo_text"},
            "judge": {"role": "j"},
        }
        settings |= {"reward": {"judge": 1, "math": 1}, "policies": {"remote": endpoint.policy}}
        (tmp_path / "s.yaml").write_text(json.dumps(settings))
        rows = run_command("eval", "s.yaml", "eval.samples=2", "eval.temperature=1", "--out", "out")
    assert rows[0] == ["questions", "failed", "reward", "f1", "em", "reward/judge", "reward/math", "pass@1", "pass@2"]
    assert rows[1][:6] == ["all", "4", "2", "0.333", "[0.000,", "1.000]"]
    assert (rows[4][:2], rows[4][-1]) == (["a", "1.00"], "1.00")
    assert "verdict:" in rows[-1]
    assert [len(group.episodes) for group, _ in read_groups(tmp_path / "out/episodes/000001.parquet")] == [2] * 4


def test_interrupted_evaluation_resumes_and_retries_failures(settings, in_process_rollouts):
    injected_errors.update({"b 9": marl.Outage("down"), "d 1": marl.UserError("stop")})
    with pytest.raises(marl.UserError, match="stop"):
        marl.eval(settings, out="out")
    with Path("out/predictions.jsonl").open("a") as file:
        file.write('{"cut sh')
    del injected_errors["d 1"]
    second = marl.eval(settings, out="out")
    assert (second["eval/em"], second["eval/failed"], second["eval/errors"]) == (2 / 3, 1, {"down": 1})
    assert marl.score("out/predictions.jsonl")["em"] == 2 / 3
    injected_errors.clear()
    assert marl.eval(settings, out="out")["eval/em"] == marl.eval(settings, out="out")["eval/em"] == 0.75
    assert set(attempt_counts.values()) == {1}
    assert marl.score("out/predictions.jsonl") == {"em": 0.75, "f1": 0.75, "count": 4}
    assert Path("out/failures.jsonl").read_text() == ""


def test_full_disk_is_reported_and_stored_predictions_are_kept(settings, in_process_rollouts):
    injected_errors["c 0"] = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(marl.UserError, match="out is full"):
        marl.eval(settings, out="out")
    assert marl.score("out/predictions.jsonl")["count"] == 2


def test_each_dataset_gets_a_row_even_if_all_its_episodes_failed(settings, in_process_rollouts, tmp_path):
    sets = {
        "easy": write_questions(tmp_path / "e.jsonl", "e 9", "f 9"),
        "down": write_questions(tmp_path / "d.jsonl", "g 9"),
    }
    settings["data"]["eval"] = {"mixed": settings["data"]["eval"]} | sets
    injected_errors["g 9"] = marl.Outage("down")
    (tmp_path / "s.yaml").write_text(json.dumps(settings))
    rows = [row[:4] for row in run_command("eval", "s.yaml", "--out", "out")[1:5]]
    assert rows == [
        ["mixed", "4", "0", "0.750"],
        ["easy", "2", "0", "1.000"],
        ["down", "1", "1", "-"],
        ["all", "7", "1", "0.833"],
    ]
    assert compare("out", "out")["sets/easy/questions"] == 2


@pytest.mark.parametrize("recipe", ["mars-qwen3-8b", "mars-qa", "mars-hle"])
def test_paper_recipes_define_a_valid_team(recipe):
    config = load_config(recipe)
    validate_team(config)
    assert (list(config.tools), config.get_policy("judge").is_trainable) == (["web", "scholar", "python"], False)


def test_additional_questions_and_samples_extend_stored_predictions(settings, in_process_rollouts, tmp_path):
    marl.eval(settings, "eval.temperature=1")
    more_questions = write_questions(tmp_path / "more.jsonl", "e 0", "d 1", "a 9", "a 9")
    metrics = marl.eval(settings, "eval.temperature=1", "eval.samples=2", {"data.eval": more_questions})
    assert attempt_counts == {"a 9": 4, "b 9": 1, "c 0": 1, "d 1": 2, "e 0": 2}
    assert [metrics[f"eval/{name}"] for name in ("questions", "count", "pass@1", "pass@2")] == pytest.approx(
        [3, 8, 0.5, 2 / 3]
    )


def test_predictions_are_never_reused_after_a_change(settings, in_process_rollouts, tmp_path):
    weights = Path(shutil.copytree(settings["model"], tmp_path / "model")) / "model.safetensors"
    reward = tmp_path / "custom.py"
    reward.write_text("def reward(answer, task):\n    return 1\n")
    settings |= {"model": str(weights.parent), "reward": "custom.py:reward"}
    changes = ["seed=1", "options.bonus=1", "roles.a.system=x", "dtype=bfloat16", "eval.temperature=1"]
    directories = [marl.eval(settings, change)["eval/dir"] for change in [{}, *changes]]
    assert marl.eval(settings, "train.lr=1", "rollout.workers=2")["eval/dir"] == directories[0]
    os.utime(weights)
    with pytest.raises(marl.UserError, match="different weights"):
        marl.eval(settings, out=directories[0])
    directories.append(marl.eval(settings)["eval/dir"])
    # The size changes too, because Python reuses bytecode if a file's size and mtime in seconds are unchanged.
    reward.write_text("def reward(answer, task):\n    return 0.0\n")
    directories.append(marl.eval(settings)["eval/dir"])
    assert len(set(directories)) == attempt_counts["a 9"] == 8
    other_directory = marl.eval(settings, f"reward={reward}:reward", "seed=2")["eval/dir"]
    assert compare(directories[-1], other_directory)["reward"] == 0
    assert "reward" not in compare(directories[0], other_directory)  # The reward was edited in between.


def test_code_digest_covers_per_role_rewards(settings, tmp_path):
    config = load_config(settings, ["credit.method=marft", "roles.a.reward=role_reward.py:reward"])
    digests = set()
    for value in (0, 1):
        (tmp_path / "role_reward.py").write_text(f"def reward(answer, task):\n    return {value}\n")
        digests.add(compute_evaluation_fingerprint(config, None)["code"])
    assert len(digests) == 2


def test_weights_digest_changes_with_each_checkpoint(settings):
    config = load_config(settings)
    run = RunDirectory("run")
    digests = set()
    with run.acquire(config, {}):
        for step in (1, 2):
            with run.create_checkpoint({"step": step}, keep=1):
                pass
            os.utime(run.get_latest_checkpoint().path / "state.json", (step, step))
            digests.add(compute_evaluation_fingerprint(config, run)["weights"])
    assert len(digests) == 2


def test_output_directory_with_other_files_or_a_newer_format_is_rejected(settings, in_process_rollouts, tmp_path):
    with pytest.raises(marl.UserError, match="contains other files"):
        marl.eval(settings, out=tmp_path)
    (tmp_path / "evaluation.json").write_text('{"format": 3}')
    with pytest.raises(marl.UserError, match="format 3"):
        marl.eval(settings, out=tmp_path)
    assert not attempt_counts


def test_consecutive_failures_stop_an_evaluation_but_failed_retries_do_not(settings, in_process_rollouts, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_CONSECUTIVE_FAILED_GROUPS", 2)
    injected_errors.update(dict.fromkeys(["a 9", "b 9"], marl.Outage("down")))
    with pytest.raises(marl.UserError, match=r"2 questions in a row failed\. down"):
        marl.eval(settings)
    assert not attempt_counts
    assert marl.eval(settings)["eval/failed"] == 2


def test_compare_pairs_by_question_and_not_by_position_or_id(settings, in_process_rollouts, tmp_path):
    first = marl.eval(settings)["eval/dir"]
    run = RunDirectory(tmp_path / "run")
    scores = {"z": 0.0, "d 1": 1.0, "c  0": 1.0, "a 9": 1.0}
    with run.acquire(load_config(settings), {}):
        for step, scale in [(0, 0), (10, 1)]:
            groups = []
            for group_id, (question, score) in enumerate(scores.items()):
                episode_scores = dict.fromkeys(("reward", "em", "f1"), scale * score)
                episode = Episode(Task("same", question, ("right",)), scores=episode_scores)
                groups.append((Group(group_id, (episode,)), None))
            write_episodes(run.get_episodes_path("eval", step), groups)
    comparison = compare(first, run.path)
    assert [comparison[key] for key in ("questions", "only_first", "only_second")] == [3, 1, 1]
    assert [comparison[key] for key in ("f1/first", "f1/second", "f1", "f1/low")] == [2 / 3, 1, 1 / 3, 0]
    row = run_command("compare", run.get_episodes_path("eval", 0), run.path)[4]
    assert row[:6] == ["all", "4", "reward", "0.000", "0.750", "+0.750"]
    assert "reward" not in compare(first, marl.eval(settings, "reward=em")["eval/dir"])
    with pytest.raises(marl.UserError, match="not a run"):
        compare(first, tmp_path)


def test_curation_writes_distinct_questions_in_the_pass_range_as_training_data(settings, in_process_rollouts, tmp_path):
    train = write_questions(tmp_path / "all.jsonl", "a 0", "b 1", " B  1?", "c 12", "d 13", "é 5")
    settings["data"] = {"train": train}
    injected_errors["é 5"] = marl.Outage("down")
    counts = data_curate(settings, "kept.jsonl")
    names = ("read", "duplicates", "kept", "too_hard", "too_easy", "undecided")
    assert [counts[name] for name in names] == [6, 1, 2, 1, 1, 1]
    injected_errors.clear()
    (tmp_path / "s.yaml").write_text(json.dumps(settings))
    assert run_command("data", "curate", "s.yaml", "kept.jsonl", "--least", 2)[0][:4] == ["Kept", "2", "of", "6"]
    assert [(task.question, task.answers) for task in marl.data_show("kept.jsonl")] == [
        ("c 12", ("right",)),
        ("é 5", ("right",)),
    ]
    assert set(attempt_counts.values()) == {16}
    for out, overrides in [("q.jsonl", {}), ("kept.jsonl", {"data.train": "kept.jsonl"})]:
        with pytest.raises(marl.UserError, match="exists"):
            data_curate(settings, out, overrides)
