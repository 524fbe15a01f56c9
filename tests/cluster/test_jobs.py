"""Jobs on a real cluster of several nodes. MARL_CHAOS_FAULTS and MARL_CHAOS_SEED make the chaos run longer."""

import json
import os
import secrets
import subprocess
import sys
from collections import Counter

import pytest
import torch
import yaml
from safetensors.torch import load_file

import marl
from marl.runs.episode_store import read_groups
from marl.runs.run_directory import RunDirectory
from tests.cluster import chaos, user_code
from tests.cluster.local_cluster import start_cluster, wait_until

pytestmark = pytest.mark.slow

TEAM = """
import asyncio, os
from words import shout

async def relay(task, team):
    assert len(os.environ["MY_KEY"]) == 32
    await asyncio.sleep(0.5)
    draft = await team.agent("drafter").ask(shout(task.question))
    return draft.text + (await team.agent("editor").ask(draft.text, after=[draft])).text
"""


@pytest.fixture(scope="module")
def cluster(fork_variables):
    with start_cluster(extra_variables=fork_variables) as started:
        yield started


@pytest.fixture
def settings(model, tmp_path):
    settings = user_code.build_settings(model(), tmp_path)
    settings["roles"]["editor"]["pool"] = "drafter"
    settings["data"]["eval_limit"] = 0
    settings["train"]["lr"] = 1e-4  # so that there is something to learn at every step
    return settings | {"cluster": {"gpus": 0, "threads": 1, "node_roles": True, "scale_seconds": 2}}


@pytest.fixture
def command(cluster, tmp_path):
    """Return a function that runs `marl` as a user would, from their own working directory."""
    (tmp_path / "home").mkdir()
    environment = {"HOME": str(tmp_path / "home"), "RAY_AUTH_TOKEN": cluster.token, "RAY_AUTH_TOKEN_PATH": ""}
    environment |= {
        "RAY_AUTH_MODE": "token",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_API_SERVER_ADDRESS": cluster.address,
    }

    def run(*arguments, exit_code=0, **extra_environment):
        variables = {name: value for name, value in (os.environ | environment | extra_environment).items() if value}
        result = subprocess.run(
            [sys.executable, "-m", "marl", *map(str, arguments)],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == exit_code, result.stdout + result.stderr
        return result.stdout + result.stderr

    yield run
    for log in cluster.directory.glob("ray/session_latest/logs/job-driver-*"):
        print(log.read_text())  # pytest shows it if the test has failed


def get_engine_states(run):
    status = marl.status(run) if (run / "config.yaml").exists() else {}
    assert status.get("state") != "failed", status
    return [member["state"] for member in status["pools"]["drafter"]["members"]] if status.get("pools") else []


def assert_each_question_was_trained_once_an_epoch(run, steps):
    outcomes = [outcome for path in sorted(run.path.glob("episodes/train-*")) for outcome in read_groups(path)]
    assert [line["step"] for line in run.read_metrics()] == list(range(1, steps + 1))
    assert sorted(group.group_id for group, _ in outcomes) == list(range(4 * steps))
    assert {(dropped, len(group.scored_episodes)) for group, dropped in outcomes} == {(None, 8)}
    epochs = Counter((group.group_id // 10, group.episodes[0].task.question) for group, _ in outcomes)
    assert set(epochs.values()) == {1}
    assert run.get_latest_checkpoint().read_state()["ledger"] == {"next": 4 * steps, "open": []}
    assert all(
        line["grad_norm"] and (line["staleness/max"] or line["logprob_gap"] < 1e-4) for line in run.read_metrics()
    )


@pytest.mark.parametrize("token", ["", "0" * 64])
def test_submission_without_the_token_is_rejected(command, token):
    assert "requires a valid token" in command(
        "submit", "quickstart", "run.dir=/runs/a", exit_code=1, RAY_AUTH_TOKEN=token
    )


def test_job_with_user_code_is_submitted_scaled_stopped_and_resumed(cluster, command, settings, tmp_path):
    (tmp_path / "team.py").write_text(TEAM)
    (tmp_path / "words.py").write_text("shout = str.upper")
    settings["data"]["train"] = "train.jsonl"
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings | {"workflow": "team.py:relay"}))
    run, key = RunDirectory(tmp_path / "run"), secrets.token_hex(16)
    submit = ["submit", "run.yaml", "train.max_staleness=1", "--secret", "MY_KEY"]
    job = command(*submit, "train.steps=9999", "--no-wait", MY_KEY=key).strip()
    wait_until(lambda: get_engine_states(run.path) == ["ready"] and run.read_metrics())
    assert len(cluster.find_raylets("engine")) == 1

    assert "held at 3" in command("scale", run.path, "drafter", 3, "--address", cluster.address)
    wait_until(lambda: get_engine_states(run.path) == ["ready"] * 3)
    assert len(cluster.find_raylets("engine")) == 3
    assert "3 ready (held at 3)" in command("status", run.path)
    wait_until(
        lambda: (
            'pool="drafter"' in (text := cluster.send_request(cluster.metrics_url).text) and "ray_marl_reward" in text
        )
    )
    marl.scale(run.path, "drafter", None)
    wait_until(lambda: get_engine_states(run.path) == ["ready"] and len(cluster.find_raylets("engine")) == 1)
    assert marl.status(run.path)["pools"]["drafter"]["replaced"] == 0

    command("submit", "--stop", job)
    assert json.loads(command("status", "--json")) == {"id": job, "state": "STOPPED", "run": str(run.path)}
    status = marl.status(run.path)
    assert (status["state"], status["checkpoint"], status["pools"]) == ("stopped", status["step"], {})
    steps = status["step"] + 2
    assert f"step {steps}/{steps}" in command(*submit, f"train.steps={steps}", MY_KEY=key)
    assert_each_question_was_trained_once_an_epoch(run, steps)
    assert "different seed" in command(*submit, "seed=1", exit_code=1, MY_KEY=key)

    assert run.read_settings()["workflow"] == f"{run.path}/code/0/team.py:relay"
    assert (
        len(marl.data_show(run.read_settings()["data"]["train"])) == 10
        and str(run.path) in run.read_settings()["data"]["train"]
    )
    assert {path.name for path in run.path.glob("code/0/*")} - {"__pycache__"} == {"team.py", "words.py"}
    files = [path for directory in (run.path, cluster.directory) for path in directory.rglob("*") if path.is_file()]
    assert [
        path for path in files if any(secret.encode() in path.read_bytes() for secret in (key, cluster.token))
    ] == []


def test_run_under_chaos_ends_with_the_weights_of_a_fault_free_run(
    cluster, command, settings, tmp_path, monkeypatch, start_forking_ray
):
    count, seed = (
        int(os.environ.get("MARL_CHAOS_FAULTS", len(chaos.BASIC_FAULTS))),
        int(os.environ.get("MARL_CHAOS_SEED", 0)),
    )
    steps, gates = 2 * count + 2, tmp_path / "gates"
    settings |= {"tools": {"lookup": "tests.cluster.chaos:lookup"}, "options": {"tool": True}}
    settings |= {"engine": {"kind": "tests.cluster.chaos:create_gated_engine"}, "checkpoint": {"every": 1}}
    settings |= {"rollout": {"tool_cache": 0, "tool_timeout": 900}, "learner": {"ranks": 2}}
    settings["train"] |= {"steps": steps, "minibatches": 2, "kl": 0.01}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    gates.mkdir()
    monkeypatch.setenv("GATES", str(gates))
    with start_forking_ray():
        marl.train(settings, "cluster.node_roles=false", {"run.dir": tmp_path / "fault-free"}, quiet=True)

    (gates / "closed-sampling").touch()
    job = command("submit", "run.yaml", "--secret", "GATES", "cluster.hang=15", "--no-wait").strip()
    chaos.inject_faults(chaos.plan_faults(count, seed), cluster, tmp_path / "run", gates, seed)
    output = command("submit", "--follow", job)
    for message in ("Replacing drafter", "Replacing rollout", "Replacing tools", "Starting again", "driver was killed"):
        assert message in output
    runs = [RunDirectory(tmp_path / name) for name in ("run", "fault-free")]
    assert_each_question_was_trained_once_an_epoch(runs[0], steps)
    assert [line["reward"] for line in runs[0].read_metrics()] == [line["reward"] for line in runs[1].read_metrics()]
    weights = [load_file(marl.export(run.path, run.path / "out") / "model.safetensors") for run in runs]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)
