"""End-to-end GRPO runs on Ray, with tiny real models."""

import asyncio
import json
import os
import re
import signal
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil
import pytest
import ray
import torch
from ray._private import internal_api

import marl
from cluster.rollout.evaluation import generate_evaluation_groups
from cluster.training.learner_group import LearnerGroup
from marl.data.tasks.exclusion import compute_row_key
from marl.data.tasks.loader import read_tasks
from marl.runs.episode_store import read_groups
from marl.runs.run_directory import RunDirectory
from tests.cluster import faulty_engines, user_code
from tests.tiny import SMALL_VLLM_ARGS, save_model

pytestmark = pytest.mark.usefixtures("ray_cluster")

SHARED_POOL = "roles.editor.pool=drafter"
"""Serves both roles from one pool, so that one engine fewer has to start."""


class ResourceUsage(NamedTuple):
    object_count: int
    """The number of objects in Ray's object store."""
    task_count: int
    """The number of asyncio tasks on the driver."""
    memory_bytes: np.ndarray
    """The unique set size of each learner rank, of each pool's first replica, and of the driver."""
    replacement_count: int


@pytest.fixture
def settings(model, tmp_path):
    return user_code.build_settings(model(), tmp_path)


@pytest.fixture(scope="module")
def checkpoint_steps_at_evaluation():
    """For each evaluation of `trained_run`, the step of the newest checkpoint, complete or still being written."""
    return []


@pytest.fixture(scope="module")
def trained_run(ray_cluster, model, tmp_path_factory, checkpoint_steps_at_evaluation):
    settings = user_code.build_settings(model(), tmp_path_factory.mktemp("trained"))

    def record_and_evaluate(*args, **kwargs):
        names = " ".join(path.name for path in Path(settings["run"]["dir"], "checkpoints").iterdir())
        checkpoint_steps_at_evaluation.append(max(map(int, re.findall(r"step-(\d{6})", names)), default=0))
        return generate_evaluation_groups(*args, **kwargs)

    parallelism = ["learner.ranks=2", "pools.drafter.replicas=2", "rollout.workers=2", "train.max_staleness=1"]
    with mock.patch("cluster.training.loop.generate_evaluation_groups", record_and_evaluate):
        return marl.train(settings, *parallelism, "train.steps=25", "eval.every=10", quiet=True)


def get_step_metrics(result):
    """Return the metrics of the training steps, without those of evaluations."""
    return [metrics for metrics in result.metrics if "reward" in metrics]


def read_training_groups(run_path):
    """Return (group, drop reason) for every group of every training step."""
    return [outcome for path in sorted(run_path.glob("episodes/train-*")) for outcome in read_groups(path)]


def assert_reward_improves(result, max_logprob_gap):
    steps = get_step_metrics(result)
    assert sum(metrics["reward"] for metrics in steps[-3:]) / 3 > steps[0]["reward"] + 0.25
    assert steps[0]["logprob_gap"] < max_logprob_gap
    assert steps[0]["drafter/targets"] > 0
    assert steps[0]["editor/targets"] > 0


def measure_resource_usage(run_path):
    status = marl.status(run_path)
    processes = [*status["ranks"], *(pool["members"][0] for pool in status["pools"].values())]
    pids = [*(process["pid"] for process in processes), os.getpid()]
    ray_state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return ResourceUsage(
        object_count=internal_api.get_memory_info_reply(ray_state).store_stats.num_local_objects,
        task_count=len(asyncio.all_tasks()),
        memory_bytes=np.array([psutil.Process(pid).memory_full_info().uss for pid in pids]),
        replacement_count=status["pools"]["drafter"]["replaced"],
    )


def test_team_learns_on_two_ranks_with_staleness_one(trained_run):
    assert_reward_improves(trained_run, max_logprob_gap=1e-4)
    steps = get_step_metrics(trained_run)
    assert max(metrics["staleness/max"] for metrics in steps) == 1
    assert 0 < steps[0]["tokens/saved_by_tree"] < 1


def test_run_directory_has_the_documented_contents(trained_run):
    run = RunDirectory(trained_run.dir)
    assert [metrics["step"] for metrics in get_step_metrics(trained_run)] == list(range(1, 26))
    evaluation_sizes = {step: metrics["eval/count"] for step, metrics in run.read_evaluations().items()}
    assert evaluation_sizes == {0: 37, 10: 37, 20: 37, 25: 37}
    assert [checkpoint.read_state()["step"] for checkpoint in run.list_checkpoints()] == [20, 25]
    assert json.loads((run.path / "run.json").read_text())["format"] == 2
    driver_log = (run.log_directory / "driver.log").read_text()
    assert "INFO step 25/25" in driver_log and "INFO evaluation at step 25" in driver_log
    question_counts = Counter(group.episodes[0].task.question for group, _ in read_training_groups(run.path))
    assert set(question_counts.values()) == {10}


def test_checkpoint_is_saved_before_each_evaluation(trained_run, checkpoint_steps_at_evaluation):
    assert checkpoint_steps_at_evaluation == [0, 10, 20, 25]


def test_eval_ask_and_export_use_the_trained_weights(trained_run, tmp_path):
    single_replicas = [SHARED_POOL, "pools.drafter.replicas=1", "rollout.workers=1"]
    evaluation = marl.eval(trained_run.dir, *single_replicas, quiet=True)
    assert evaluation["eval/reward"] == pytest.approx(trained_run.after["eval/reward"])
    assert trained_run.after["eval/reward"] != trained_run.before["eval/reward"]
    export_path = marl.export(trained_run.dir, tmp_path / "export")
    settings = RunDirectory(trained_run.dir).read_settings() | {"model": str(export_path), "pools": {}}
    assert marl.ask(settings, "other 0", *single_replicas).answer == trained_run.example.answer
    with pytest.raises(marl.UserError, match="not empty"):
        marl.export(trained_run.dir, tmp_path / "export")


def test_resuming_a_finished_run_changes_nothing(trained_run):
    assert marl.train(trained_run.dir, quiet=True).metrics == trained_run.metrics


def test_no_actor_outlives_its_run(trained_run):
    assert {actor["State"] for actor in ray._private.state.actors().values()} == {"DEAD"}


def test_mars_trains_a_base_model_in_a_notebook_and_warns_about_idle_steps(tmp_path, capsys):
    settings = {
        "model": save_model(tmp_path / "base", template=None),
        "reward": "em",
        "roles.system1.max_context": 600,
        "roles.system2.max_context": 600,
        "chat.plain": False,
        "data.eval_limit": 3,
        "train": {"steps": 5, "questions": 2, "episodes": 2, "max_replacements": 1},
        "checkpoint": {"minutes": 1e-9, "keep": 2},
        "cluster.gpus": 0,
        "run.dir": tmp_path / "run",
    }
    result = user_code.run_in_notebook(lambda: marl.train("quickstart", settings))
    assert "No learning signal for 5 steps" in capsys.readouterr().err
    for metrics in get_step_metrics(result):
        assert (metrics["logprob_gap"], metrics["dropped_groups"], metrics["tools/calls"]) == (None, 1, 1)
    assert Counter(reason for _, reason in read_training_groups(result.dir)) == {None: 10, "no variance": 5}
    # Only checkpoint.minutes saves at step 4.
    assert [checkpoint.step for checkpoint in RunDirectory(result.dir).list_checkpoints()] == [4, 5]


def test_failed_episodes_are_counted_and_a_persistent_outage_stops_the_run(settings, tmp_path):
    train_questions = ["down 1", "down 2", "down 3", "up"]
    settings["data"]["train"] = user_code.write_questions(tmp_path / "outage-train.jsonl", train_questions)
    settings["data"]["eval"] = user_code.write_questions(tmp_path / "outage-eval.jsonl", ["down", "up"])
    tool_overrides = ["options.tool=true", "tools.lookup=tests.cluster.user_code:look_up_question"]
    with pytest.raises(marl.UserError, match=r"3 steps in a row.*the service is down"):
        marl.train(settings, SHARED_POOL, *tool_overrides, quiet=True)
    run = RunDirectory(settings["run"]["dir"])
    evaluation, *steps = run.read_metrics()
    assert (evaluation["eval/count"], evaluation["eval/failed"]) == (2, 1)
    assert [metrics["failed"] for metrics in steps] == [24, 24]
    assert all(metrics["editor/targets"] <= 8 * 4 for metrics in steps)
    assert Counter(reason for _, reason in read_training_groups(run.path)) == {None: 2, "every episode failed": 6}
    assert run.get_latest_checkpoint().read_state()["ledger"] == {"next": 12, "open": [8, 9, 10, 11]}


@pytest.mark.parametrize(
    ("engine_class", "expected_message"),
    [("MissingTensorEngine", "drafter-0 does not match the learner"), ("HalfTemperatureEngine", "logprob_gap is")],
)
def test_engine_that_differs_from_the_learner_stops_the_run_without_a_checkpoint(
    settings, engine_class, expected_message
):
    engine_override = f"engine.kind=tests.cluster.faulty_engines:{engine_class}"
    with pytest.raises(marl.UserError, match=expected_message):
        marl.train(settings, SHARED_POOL, engine_override, "data.eval_limit=0", quiet=True)
    assert RunDirectory(settings["run"]["dir"]).list_checkpoints() == []


@pytest.mark.slow
def test_memory_is_bounded_with_a_slow_learner_and_a_frozen_engine_and_checkpoints_survive_a_full_disk(
    settings, monkeypatch
):
    freeze_step = 5
    first_measured_step = 25
    last_measured_step = 75
    disk_full_step = 77
    max_growth_bytes_per_step = 270 << 10  # This is less than one copy of the model's weights.
    append_metrics = RunDirectory.append_metrics
    train_step = LearnerGroup.train_step
    measurements = []

    async def train_step_with_delay(*args):
        await asyncio.sleep(0.02)
        return await train_step(*args)

    def append_metrics_and_inject_faults(run, metrics):
        append_metrics(run, metrics)
        if metrics["step"] == freeze_step:
            os.kill(marl.status(run.path)["pools"]["drafter"]["members"][1]["pid"], signal.SIGSTOP)
        elif metrics["step"] in (first_measured_step, last_measured_step):
            measurements.append(measure_resource_usage(run.path))
        elif metrics["step"] == disk_full_step:  # A file size limit makes the rank's writes fail as on a full disk.
            psutil.Process(marl.status(run.path)["ranks"][0]["pid"]).rlimit(psutil.RLIMIT_FSIZE, (10_000, 10_000))

    # These thresholds make malloc return freed memory to the OS, so that only memory in use is measured.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.setattr(RunDirectory, "append_metrics", append_metrics_and_inject_faults)
    monkeypatch.setattr(LearnerGroup, "train_step", train_step_with_delay)
    overrides = {
        "train": {"steps": 150, "questions": 1, "episodes": 4, "max_staleness": 2, "lr": 1e-4},
        "pools.drafter.replicas": 2,
        "cluster.hang": 15,  # It also limits the start of a weight cache, which is slow beside other tests.
        "checkpoint.every": 20,
        "data.eval_limit": 0,
    }
    with pytest.raises(marl.UserError, match=r"could not be written.*full"):
        marl.train(settings, SHARED_POOL, overrides, quiet=True)

    first_usage, last_usage = measurements
    assert last_usage.object_count < 20  # Each weight update adds at least one object until it is released.
    assert last_usage.task_count < 50
    assert last_usage.replacement_count >= 1
    growth_bytes = (last_usage.memory_bytes - first_usage.memory_bytes).max()
    assert growth_bytes < max_growth_bytes_per_step * (last_measured_step - first_measured_step)
    run = RunDirectory(settings["run"]["dir"])
    assert max(metrics["staleness/max"] for metrics in run.read_metrics()) == 2
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == ["step-000040", "step-000060"]
    assert marl.status(run.path)["state"] == "failed"
    assert (marl.export(run.path, run.path / "export") / "model.safetensors").exists()


def test_run_directory_that_a_rank_cannot_access_is_rejected_at_startup(settings, monkeypatch):
    restart = RunDirectory.restart

    def restart_and_remove_manifest(run):
        restart(run)
        (run.path / "run.json").unlink()

    monkeypatch.setattr(RunDirectory, "restart", restart_and_remove_manifest)
    with pytest.raises(marl.UserError, match=r"rank 0 cannot access.*shared storage"):
        marl.train(settings, SHARED_POOL, quiet=True)


def test_workflow_exception_includes_its_traceback_and_question(settings, tmp_path):
    workflow_override = "workflow=tests.cluster.user_code:run_buggy_workflow"
    with pytest.raises(KeyError, match=r"(?s)running task same \('other \d+'\).*in run_buggy_workflow"):
        marl.eval(settings, SHARED_POOL, workflow_override, out=tmp_path / "eval", quiet=True)


def test_run_resumes_past_a_crashing_row_with_the_override_in_the_error(settings):
    held_out_key = compute_row_key(read_tasks([Path(settings["data"]["eval"])])[1])
    overrides = [SHARED_POOL, "workflow=tests.cluster.user_code:run_workflow_that_fails_on_two_rows"]
    overrides += ["data.eval_limit=2", "train.episodes=2", "train.steps=3"]
    with pytest.raises(ValueError, match="unexpected row") as crash:
        marl.train(settings, *overrides, f"data.exclude={held_out_key}", quiet=True)
    exclusion = re.fullmatch(r"To skip this row, .* '(.+)'\.", crash.value.__notes__[-1])[1]
    result = marl.train(settings["run"]["dir"], exclusion, quiet=True)
    assert "1 training and 1 held-out rows" in result.plan
    assert [row["count"] for row in result.metrics if "reward" in row] == [8] * 3
    assert result.after["eval/questions"] == 1


def test_mars_completes_training_and_counts_each_invalid_native_tool_call(model, tmp_path):
    questions = [f"Case {index}." for index in range(len(faulty_engines.INVALID_CALLS))]
    role = {"max_tokens": 400, "max_context": 2048, "pool": "system2"}
    settings = {
        "model": model(),
        "dtype": "float32",
        "engine": {"kind": "tests.cluster.faulty_engines:InvalidCallEngine"},
        "tools": {"search": "benchmarks.instant:search"},
        "roles": {"system1": role, "system2": dict(role)},
        "data": {"train": user_code.write_questions(tmp_path / "train.jsonl", questions), "eval_limit": 0},
        "train": {"steps": 2, "questions": len(questions), "episodes": 2, "max_staleness": 0},
        "cluster": {"gpus": 0, "threads": 1},
        "run": {"dir": str(tmp_path / "run")},
    }
    steps = get_step_metrics(marl.train(settings, quiet=True))
    # Each episode makes three calls, of which one is invalid.
    call_counts = [(metrics["failed"], metrics["counts/bad_calls"], metrics["tools/calls"]) for metrics in steps]
    assert call_counts == [(0, 1, 2)] * 2
    assert sum(metrics["tokens/learned"] for metrics in steps) > 0


@pytest.mark.vllm
def test_team_learns_on_two_vllm_pools(settings):
    has_gpu = torch.cuda.is_available()
    hardware = {"cluster.gpus": 1, "dtype": "bfloat16", "learner.pack_tokens": 2048} if has_gpu else {}
    engine = {"engine.kind": "vllm", "engine.args": SMALL_VLLM_ARGS | {"enforce_eager": True}}
    result = marl.train(settings, hardware, engine, "train.steps=25", "train.max_staleness=1")
    assert_reward_improves(result, max_logprob_gap=0.1 if has_gpu else 1e-4)
