"""Autoscaling and replica failures, on real Ray actors with engines of fixed latency."""

import asyncio
import itertools
import os
import signal
from dataclasses import replace

import pytest

from cluster.commands import run_with_rollout_manager
from cluster.planning.plan import make_plan
from cluster.runtime.launcher import ActorLauncher
from marl import Task, UserError
from marl.config import load_config
from marl.reporting.console import Console
from marl.rollout.runner import RolloutRequest


@pytest.fixture
def plan_factory(local_ray, model, tmp_path):
    """A function that returns a quiet plan with one pool of engines, `agent`, for its config overrides."""

    def create_plan(*overrides):
        engine_args = {"seconds": 0.05, "slots": 4, "max_batch": 4, "marker_file": str(tmp_path / "hung")}
        settings = {
            "model": model(),
            "workflow": "benchmarks.latency:ask_once",
            "roles": {"agent": {}},
            "engine": {"kind": "tests.cluster.rollout.crashing_engine:CrashingEngine", "args": engine_args},
            "cluster": {"gpus": 0, "scale_seconds": 0.5},
        }
        return make_plan(load_config(settings, overrides), ([], []), False, Console(quiet=True))

    return create_plan


def make_request(group_id, question="?"):
    return RolloutRequest(group_id, Task("", question, ("",)), 2, 0)


def test_a_pool_scales_up_and_down_with_its_load_and_completes_every_group(plan_factory, capsys):
    async def run_scenario(manager):
        supervisor = manager.supervisors["agent"]
        group_ids = itertools.count()
        groups = []
        sizes = [1]

        async def generate_until_size(target_size):
            while sizes[-1] != target_size:
                groups.append(await manager.generate_group(make_request(next(group_ids))))
                if len(supervisor.replicas) == len(supervisor.ready_handles):
                    sizes.append(len(supervisor.replicas))

        async with asyncio.timeout(120):
            await asyncio.gather(*(generate_until_size(3) for _ in range(20)))
            await generate_until_size(1)
        completed_ids = sorted(group.group_id for group in groups if len(group.scored_episodes) == 2)
        assert completed_ids == list(range(next(group_ids)))
        peak_index = sizes.index(3)
        assert sizes == [*sorted(sizes[:peak_index]), *sorted(sizes[peak_index:], reverse=True)]
        assert supervisor.replacement_count == 0

    run_with_rollout_manager(plan_factory("pools.agent.max=3", "pools.agent.target=4"), run_scenario)
    assert "Scaling" not in capsys.readouterr().err  # The plan is quiet.


def test_a_hung_engine_is_replaced_and_a_crash_loop_raises_a_user_error(plan_factory, capsys):
    async def run_scenario(manager):
        async with asyncio.timeout(120):
            assert (await manager.generate_group(make_request(0, "?" * 60))).scored_episodes
            assert manager.supervisors["agent"].replacement_count == 1
            await manager.generate_group(make_request(2, "?" * 200))

    with pytest.raises(UserError, match=r"agent-0 failed 5 consecutive times\. The actor's process or node died"):
        run_with_rollout_manager(replace(plan_factory("cluster.hang=3"), quiet=False), run_scenario)
    assert "Replacing agent-0. The actor did not respond within cluster.hang=3 s." in capsys.readouterr().err


def test_a_pending_replica_times_out_only_if_the_pool_has_no_other(plan_factory, monkeypatch):
    def compute_demand(launcher, role, gpu_count, is_scale_up=False):
        return {"rare": 1} if is_scale_up else {}

    monkeypatch.setattr(ActorLauncher, "_compute_demand", compute_demand)
    plan = plan_factory()

    async def run_scenario(manager):
        replicas = manager.supervisors["agent"].replicas
        plan.config.cluster.deadline = 2  # Set only now, because the first replica may be slow to start.
        manager.fixed_sizes = {"agent": 2}
        while len(replicas) < 2:
            await asyncio.sleep(0.05)
        assert (await manager.generate_group(make_request(0))).scored_episodes
        assert [replica.state for replica in replicas.values()] == ["ready", "pending"]
        monkeypatch.setattr(ActorLauncher, "_compute_demand", lambda *_: {"rare": 1})
        os.kill(replicas[0].pid, signal.SIGKILL)
        await manager.generate_group(make_request(1))

    with pytest.raises(UserError, match=r"has waited 2 s \(cluster.deadline\) for 1 rare \(0 free\)"):
        run_with_rollout_manager(plan, run_scenario)
