"""End-to-end runs in which the engines sleep while the learner trains.

On a CPU, a sleeping engine's weights are NaN and an offloaded rank's storages are freed, so a use of either fails.
"""

import os
import signal

import pytest
import torch

import marl
from cluster.rollout.manager import RolloutManager
from cluster.training.learner_group import LearnerGroup
from tests.cluster import user_code
from tests.cluster.training.test_policies import export_weights
from tests.cluster.training.test_training import assert_reward_improves, get_step_metrics
from tests.tiny import SMALL_VLLM_ARGS

pytestmark = pytest.mark.usefixtures("ray_cluster")

GRAPH = {"full": [], "adapter": ["full"], "fixed": ["adapter"]}


def build_team_settings(model_directory, directory):
    """Return a run with a pool each for a fully trained, a LoRA and a frozen policy, and with a critic."""
    directory.mkdir()
    settings = user_code.build_settings(model_directory, directory)
    settings["data"]["eval_limit"] = 2
    settings["train"] |= {"episodes": 2, "kl": 0.01}
    return settings | {
        "workflow": "graph",
        "options": {"graph": GRAPH},
        "roles": {role: {"max_tokens": 4, "max_context": 128} for role in GRAPH},
        "policies": {"full": {}, "adapter": {"lora": 2}, "fixed": {"frozen": True}},
        "credit": {"method": "marft"},
        "rollout": {"max_episodes": 2},
        "eval": {"every": 2},
        "checkpoint": {"every": 1},
    }


def kill_engine(run_path, pool):
    os.kill(marl.status(run_path)["pools"][pool]["members"][0]["pid"], signal.SIGKILL)


@pytest.mark.slow
def test_weights_equal_those_of_the_synchronous_loop_across_killed_engines(model, tmp_path, monkeypatch):
    expected_run = marl.train(build_team_settings(model(), tmp_path / "split"), quiet=True)
    settings = build_team_settings(model(), tmp_path / "shared")
    restore_memory = LearnerGroup._restore_memory
    generate_group = RolloutManager.generate_stored_group
    pools_to_kill_awake = ["adapters"]
    pools_to_kill_asleep = []

    async def generate_group_and_kill_engine(manager, request):
        group = await generate_group(manager, request)
        if request.step == 2 and pools_to_kill_awake:  # The step's other groups are still to be sampled.
            kill_engine(settings["run"]["dir"], pools_to_kill_awake.pop())
            pools_to_kill_asleep.extend(["full", "fixed"])
        return group

    async def kill_engines_and_restore_memory(learner_group):
        if pools_to_kill_asleep:
            kill_engine(settings["run"]["dir"], pools_to_kill_asleep.pop())
        await restore_memory(learner_group)

    monkeypatch.setattr(RolloutManager, "generate_stored_group", generate_group_and_kill_engine)
    monkeypatch.setattr(LearnerGroup, "_restore_memory", kill_engines_and_restore_memory)
    actual_run = marl.train(settings, "cluster.time_sharing=true", quiet=True)

    driver_log = (actual_run.dir / "logs/driver.log").read_text()
    assert all(f"Replacing {pool}-0" in driver_log for pool in ("full", "adapters", "fixed"))
    assert all(metrics["time/switch"] > 0 and metrics["logprob_gap"] < 1e-4 for metrics in get_step_metrics(actual_run))
    assert actual_run.after["eval/reward"] == expected_run.after["eval/reward"]
    expected = export_weights(expected_run.dir, tmp_path / "expected")
    torch.testing.assert_close(export_weights(actual_run.dir, tmp_path / "actual"), expected, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_team_learns_on_two_ranks_with_requests_in_flight_during_sleep(model, tmp_path):
    settings = user_code.build_settings(model(), tmp_path)
    overrides = {"cluster.time_sharing": True, "learner.ranks": 2, "roles.editor.pool": "drafter"}
    result = marl.train(settings, overrides, "train.max_staleness=1", "train.steps=25", "data.eval_limit=0", quiet=True)
    assert_reward_improves(result, max_logprob_gap=1e-4)
    steps = get_step_metrics(result)
    assert max(metrics["staleness/max"] for metrics in steps) == 1
    assert not any(metrics["failed"] for metrics in steps)


def test_engine_that_differs_from_the_learner_is_detected(model, tmp_path):
    settings = user_code.build_settings(model(), tmp_path) | {
        "engine.kind": "tests.cluster.faulty_engines:HalfTemperatureEngine"
    }
    with pytest.raises(marl.UserError, match="logprob_gap is"):
        marl.train(settings, "cluster.time_sharing=true", "roles.editor.pool=drafter", "data.eval_limit=0", quiet=True)


@pytest.mark.gpu
@pytest.mark.vllm
def test_every_kind_of_policy_trains_on_a_time_shared_gpu(model, tmp_path):
    hardware = {"cluster.gpus": 1, "cluster.time_sharing": True, "dtype": "bfloat16", "learner.pack_tokens": 2048}
    engine = {"engine.args": SMALL_VLLM_ARGS | {"enforce_eager": True}}
    result = marl.train(build_team_settings(model(), tmp_path / "team"), hardware, engine, "train.max_staleness=1")
    assert get_step_metrics(result)[0]["logprob_gap"] < 0.1
    assert "Replacing" not in (result.dir / "logs/driver.log").read_text()
