"""Cluster addresses, and what is read from a connected cluster without GPUs."""

import shutil
from contextlib import closing
from unittest import mock

import pytest
import ray

from cluster import doctor
from cluster.planning.placement import compute_placement
from cluster.runtime.connection import connect_to_ray, count_gpus, get_cluster_address
from cluster.runtime.launcher import ActorLauncher
from marl import UserError
from marl.config import load_config
from marl.config.resources import ClusterConfig
from tests.conftest import ROOT

REMOTE_CONFIG = ClusterConfig(address="auto")


@pytest.fixture(scope="module")
def local_ray(environment):
    with connect_to_ray(ClusterConfig(), 0):
        yield


def test_a_url_is_rejected_as_the_cluster_address(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    with pytest.raises(UserError, match="RAY_ADDRESS is a URL"):
        get_cluster_address(ClusterConfig())
    assert get_cluster_address(ClusterConfig(address="local")) is None


def test_a_cluster_without_gpus_is_never_used_silently(local_ray, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert count_gpus(REMOTE_CONFIG, 4) == 0
    assert ["so this runs on CPUs" in warning for warning in capsys.readouterr().err.splitlines()] == [True]
    with mock.patch("ray.cluster_resources", dict), pytest.raises(UserError, match=r"Set cluster\.gpus=N"):
        count_gpus(REMOTE_CONFIG, 4)


def test_gpus_in_the_vm_launchers_config_are_counted_and_requested(local_ray, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(ROOT / "cluster" / "launch" / "aws.yaml", tmp_path / "ray_bootstrap_config.yaml")
    assert count_gpus(REMOTE_CONFIG, 4) == 4
    assert count_gpus(ClusterConfig(address="auto", gpus=99), 4) == 32
    placement = compute_placement(load_config("mars-qwen3-1.7b"), 4, training=True)
    with closing(ActorLauncher(REMOTE_CONFIG, placement, 0, None)):
        (group,) = ray.util.placement_group_table().values()
    assert [*group["bundles"].values()] == [{"GPU": 1, "marl_learner": 1}] * 2 + [{"GPU": 1, "marl_engine": 1}] * 2


def test_the_doctor_compares_each_nodes_version(local_ray, monkeypatch):
    address = ray.get_runtime_context().gcs_address
    cluster_check, node_check = doctor.check_cluster(address)
    assert cluster_check.found.startswith("nodes: 1; GPUs: 0") and node_check.status == "ok"
    monkeypatch.setattr(doctor, "_get_installed_version", lambda package: "9.9")
    _, node_check = doctor.check_cluster(address)
    assert (node_check.status, node_check.mend) == ("fail", "Install marl 9.9 on it.")
