import dataclasses
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import marl
from marl.config import load_config
from marl.data.sources import load_tasks
from marl.evaluation.episode_metrics import Prediction, compute_evaluation_metrics, compute_group_metrics
from marl.records import Group, Passage, ToolCall
from marl.reporting.console import format_transcript
from marl.reporting.tables import format_comparison_report
from marl.runs.episode_store import read_groups, write_episodes
from marl.runs.run_directory import RunDirectory
from tests.scripted import make_group

DIGESTS = {"data.train": "abc"}


def make_config(*overrides):
    return load_config("quickstart", overrides)


def save_checkpoint(run, step, keep=2):
    with run.create_checkpoint({"step": step}, keep) as checkpoint:
        checkpoint.shard_directory.mkdir()


def list_checkpoint_steps(run):
    return [checkpoint.read_state()["step"] for checkpoint in run.list_checkpoints()]


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_evaluation(run, step, *role_rewards):
    """Write one question per reward of role `a`, or None if it took no turn. All other scores equal `step`."""
    groups = []
    for index, role_reward in enumerate(role_rewards):
        scores = dict.fromkeys(("reward", "f1", "em"), step)
        if role_reward is not None:
            scores["reward/role:a"] = role_reward
        groups.append(Group(index, (marl.Episode(marl.Task("", str(index)), scores=scores),)))
    write_episodes(run.get_episodes_path("eval", step), [(group, None) for group in groups])
    return groups


@pytest.fixture
def run(tmp_path):
    """A run that stopped after step 3, with a checkpoint at step 2."""
    run = RunDirectory(tmp_path / "run")
    with run.acquire(make_config(), DIGESTS):
        for step in (1, 2, 3):
            run.append_metrics({"step": step})
            write_episodes(run.get_episodes_path("train", step), [])
        save_checkpoint(run, 2)
    return run


def test_resume_rolls_back_to_the_checkpoint_and_increments_restart_count(run):
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    config = make_config("train.steps=99", "checkpoint.every=1", "learner.ranks=2", "roles.system1.pool=system2")
    with run.acquire(config, DIGESTS):
        assert run.restart_count == 2
        assert run.read_metrics() == [{"step": 1}, {"step": 2}]
        assert not run.get_episodes_path("train", 3).exists()


@pytest.mark.parametrize("override", ["model=other", "workflow=single", "seed=1", "train.kl=1", "options.stop_token=x"])
def test_incompatible_setting_is_reported_and_no_file_changes(run, override):
    original_files = read_all_files(run.path)
    with pytest.raises(marl.UserError, match=override.partition("=")[0]), run.acquire(make_config(override), DIGESTS):
        pass
    assert read_all_files(run.path) == original_files


def test_data_is_identified_by_content_and_not_by_path(run):
    run.validate_config(make_config("data.train=/moved.jsonl"), DIGESTS)
    with pytest.raises(marl.UserError, match=r"data\.train"):
        run.validate_config(make_config(), {"data.train": "changed"})


@pytest.mark.parametrize("file_name", ["thesis.tex", "run.json"])
def test_unrelated_directory_is_not_modified(tmp_path, file_name):
    (tmp_path / file_name).write_text("{}")
    for path in (tmp_path, tmp_path / file_name):
        with pytest.raises(marl.UserError, match="not a run"), RunDirectory(path).acquire(make_config(), DIGESTS):
            pass
    assert read_all_files(tmp_path) == {tmp_path / file_name: b"{}"}


def test_two_drivers_cannot_share_a_directory(run):
    with (
        run.acquire(make_config(), DIGESTS),
        pytest.raises(marl.UserError, match="in use"),
        RunDirectory(run.path).acquire(make_config(), DIGESTS),
    ):
        pass


def test_driver_stops_writing_after_another_takes_over(run):
    RunDirectory(run.path).restart()  # Possible on a file system whose locks do not extend to other machines.
    with pytest.raises(marl.UserError, match="taken over"):
        run.append_metrics({"step": 3})
    with pytest.raises(marl.UserError, match="taken over"), run.create_checkpoint({"step": 3}, keep=1):
        pass
    assert run.get_checkpoint_step() == run.read_metrics()[-1]["step"] == 2


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("run.json", json.dumps({"format": 3}), "format 3.*Upgrade"),
        ("run.json", json.dumps({"format": 0}), "format 0.*the release that wrote it"),
        ("config.yaml", "", "config.yaml is missing or is not a YAML mapping"),
        ("metrics.jsonl", '{"step": 1}\n{"st\n', "metrics.jsonl, line 2"),
    ],
)
def test_unsupported_format_or_corrupt_file_is_reported_and_not_modified(run, file_name, content, message):
    (run.path / file_name).write_text(content)
    with pytest.raises(marl.UserError, match=message):
        marl.status(run.path)
    assert (run.path / file_name).read_text() == content


def test_temporary_file_of_a_killed_process_does_not_block_a_new_run(tmp_path):
    (tmp_path / ".run.json.1.unfinished").touch()
    with RunDirectory(tmp_path).acquire(make_config(), DIGESTS):
        assert RunDirectory(tmp_path).exists()


def test_judge_endpoint_may_change_but_not_its_model(tmp_path):
    def make_judge_config(host, model="big"):
        policy = {"endpoint": f"http://{host}/v1", "model": model}
        return make_config("judge.role=j", "roles.j={}", {"policies.j": policy})

    run = RunDirectory(tmp_path)
    with run.acquire(make_judge_config("first"), DIGESTS):
        save_checkpoint(run, 1)
    run.validate_config(make_judge_config("second"), DIGESTS)
    with pytest.raises(marl.UserError, match=r"policies\.j\.model"):
        run.validate_config(make_judge_config("second", "small"), DIGESTS)


def test_user_copies_are_neither_resumed_from_nor_deleted(run):
    checkpoint_path = run.get_latest_checkpoint().path
    copies = [
        shutil.copytree(checkpoint_path, checkpoint_path.with_name(name)) for name in ("step-best-1", "step-2.v2")
    ]
    copies.append(shutil.copy(run.get_episodes_path("train", 1), run.path / "episodes" / "train-copy-9.parquet"))
    with run.acquire(make_config(), DIGESTS):
        save_checkpoint(run, 3, keep=1)
    assert run.get_checkpoint_step() == 3
    assert all(path.exists() for path in copies)


def test_interrupted_save_keeps_the_last_checkpoint_and_retention_applies(run):
    with pytest.raises(OSError, match="full"), run.create_checkpoint({"step": 3}, keep=1):
        raise OSError("full")
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-000002"]
    for step in (4, 10):
        save_checkpoint(RunDirectory(run.path), step)
    assert list_checkpoint_steps(run) == [4, 10]


def test_keep_every_checkpoints_are_retained_and_can_be_opened_by_path(run):
    for step in range(3, 12):
        with run.create_checkpoint({"step": step}, keep=1, keep_every=4):
            pass
    assert list_checkpoint_steps(run) == [4, 8, 11]
    assert RunDirectory(run.list_checkpoints()[1].path).get_latest_checkpoint().read_state() == {"step": 8}
    with pytest.raises(marl.UserError, match="no checkpoint"):
        RunDirectory(run.path / "checkpoints" / "step-000005").get_latest_checkpoint()


def test_episodes_round_trip_through_parquet(tmp_path):
    path = tmp_path / "episodes.parquet"
    calls = (ToolCall("search", {"query": "é"}, (Passage("1", "t", "x", 2.0),), True), ToolCall("f", {}, "out", False))
    scored_episode, failed_episode = make_group([0.5, None], [2, 0]).episodes
    group = Group(7, (dataclasses.replace(scored_episode, calls=calls, counts={"capped": 1}), failed_episode))
    write_episodes(path, [(group, "no variance")])
    ((loaded_group, drop_reason),) = read_groups(path)
    assert drop_reason == "no variance"
    np.testing.assert_equal(dataclasses.asdict(loaded_group), dataclasses.asdict(group))


def test_groups_are_read_intact_across_row_group_boundaries(tmp_path):
    path = tmp_path / "episodes.parquet"
    episodes = make_group([0, 1, 0], [0, 0, 0]).episodes
    write_episodes(path, [(Group(group_id, episodes), None) for group_id in range(100)])
    assert pq.ParquetFile(path).num_row_groups == 2
    group_sizes = [(group.group_id, len(group.episodes)) for group, _ in read_groups(path)]
    assert group_sizes == [(group_id, 3) for group_id in range(100)]


def test_role_reward_is_averaged_over_episodes_in_which_the_role_took_a_turn(run):
    groups = write_evaluation(run, 0, None, 0.25, 0.75)
    assert compute_group_metrics(groups, 1)["reward/role:a"] == 0.5
    metrics = compute_evaluation_metrics([[Prediction.from_episode(group.episodes[0])] for group in groups], 1)
    assert (metrics["eval/reward/role:a"], metrics["eval/reward/role:a/low"]) == (0.5, 0.25)
    write_evaluation(run, 2, 0.5, 0.5, None)
    comparison = marl.compare(run.get_episodes_path("eval", 0), run.path)
    assert (comparison["reward/role:a/first"], comparison["reward/role:a"]) == (0.25, 0.25)
    assert "reward/role:a" in format_comparison_report(comparison)


def test_checkpoint_is_compared_using_the_evaluation_of_its_step(run):
    checkpoint_path = run.get_latest_checkpoint().path
    write_evaluation(run, 3, None)
    with pytest.raises(marl.UserError, match="step-000002 has no evaluation"):
        marl.compare(checkpoint_path, run.path)
    write_evaluation(run, 2, None)
    assert marl.compare(checkpoint_path, run.path)["f1"] == 1


def test_failed_episodes_are_counted_but_excluded_from_means():
    metrics = compute_group_metrics([make_group([1, None, 0], [1, 1, 0]), make_group([1, 1], [1, 1])], step=3)
    assert (metrics["count"], metrics["failed"], metrics["reward"]) == (5, 1, 0.75)
    assert (metrics["system2/flat_groups"], metrics["system1/flat_groups"], metrics["staleness/max"]) == (0.5, 1, 2)


def test_transcript_escapes_terminal_control_sequences():
    assert "\x1b" not in format_transcript(marl.Episode(marl.Task("", "\x1b[2J"), answer="\x1b]0;x\x07"))


def test_quickstart_evaluation_towns_are_disjoint_from_training_towns():
    def search_top_passages(tasks):
        return {marl.search("encyclopedia", task.question)[0].text for task in tasks[:40]}

    train_tasks, eval_tasks = load_tasks(make_config().data, training=True)
    assert not search_top_passages(train_tasks) & search_top_passages(eval_tasks)
    assert load_tasks(make_config("data.eval_limit=0").data, training=True) == (train_tasks, [])
    assert len({task.id for task in train_tasks + eval_tasks}) == len(train_tasks) + len(eval_tasks)
    assert marl.data_show("encyclopedia:1") != marl.data_show("encyclopedia") == marl.data_show("encyclopedia:0")
