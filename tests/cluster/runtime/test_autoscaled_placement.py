"""Placement on clusters whose GPU nodes do not exist when the run starts."""

import json
import os
import subprocess
import sys

import pytest

from tests.cluster.local_cluster import start_cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def autoscaled_results(environment, model, tmp_path_factory):
    """What a driver that is pinned to one core observes, on a cluster that can add nodes of 8 logical GPUs."""
    node_types = {
        "ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0},
        "gpu": {"resources": {"CPU": 3, "GPU": 8}, "max_workers": 3},
    }
    with start_cluster(node_types) as cluster:
        command = [
            sys.executable,
            "-m",
            "tests.cluster.runtime.placement_driver",
            model(),
            tmp_path_factory.mktemp("driver"),
        ]
        output = subprocess.check_output(command, env=cluster.get_driver_environment(), text=True, timeout=400)
    return json.loads(output.splitlines()[-1])


def test_a_run_plans_for_gpu_nodes_that_the_autoscaler_has_yet_to_add(autoscaled_results):
    assert [autoscaled_results[key] for key in ("live_gpus", "default_gpus", "requested_gpus")] == [0, 4, 24]


def test_ranks_fill_whole_nodes_in_order(autoscaled_results):
    node_ids = autoscaled_results["reserved_nodes"]
    assert node_ids == [node_ids[0]] * 8 + [node_ids[8]] * 8
    assert autoscaled_results["actor_nodes"] == {str(rank): node_ids[rank] for rank in (0, 7, 8, 15)}


def test_threads_follow_the_cores_of_the_actors_node_and_not_the_drivers(autoscaled_results):
    assert autoscaled_results["engine_threads"] == min(3, len(os.sched_getaffinity(0)))
    assert autoscaled_results["rank_cores"] == 3
