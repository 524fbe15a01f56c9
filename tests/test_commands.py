"""The `marl` command: error messages, output and signals. test_docs.py runs the commands in the docs."""

import contextlib
import io
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest
import yaml
from typer.testing import CliRunner

import marl
from cluster.runtime.connection import connect_to_ray
from marl import UserError
from marl.cli import app, main
from marl.config.resources import ClusterConfig
from marl.reporting.console import Console
from marl.runs.model_directory import open_model_directory
from marl.runs.run_directory import RunDirectory
from tests.cluster import user_code

MARL_COMMAND = [sys.executable, "-m", "marl"]
TRAIN_ON_CPU = "train quickstart cluster.gpus=0"


def run_in_process(*arguments):
    """Run a `marl` command in this process, and return its standard output."""
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def run_failing_in_subprocess(arguments):
    """Run a `marl` command that must exit with status 1, and return its standard output and standard error."""
    result = subprocess.run([*MARL_COMMAND, *arguments], capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    return result.stdout, result.stderr


def run_failing_in_process(arguments):
    """Do the same as `run_failing_in_subprocess`, without the cost of importing torch and Ray again."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["marl", *arguments]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as system_exit,
    ):
        main()
    assert isinstance(system_exit.value.code, str)  # Python prints such a code, and exits with status 1.
    return stdout.getvalue(), stderr.getvalue() + system_exit.value.code


# A subprocess also shows what libraries print when they are imported, or when a model is not on the Hub.
@pytest.mark.parametrize(
    ("run_failing", "arguments", "cause"),
    [
        (run_failing_in_subprocess, "train quickstart train.stepz=1", "Did you mean train.steps"),
        (run_failing_in_subprocess, f"{TRAIN_ON_CPU} model=HuggingFaceTB/SmolLM2-135M-Instruc", "Unknown model"),
        (run_failing_in_subprocess, f"{TRAIN_ON_CPU} run.dir=.", "contains other files"),
        (run_failing_in_subprocess, f"{TRAIN_ON_CPU} search.corpus=missing.jsonl", "missing.jsonl"),
        (run_failing_in_process, f"{TRAIN_ON_CPU} model=./a/b/c", "Unknown model"),
        (run_failing_in_process, "train quickstart data.train=missing.jsonl", "missing.jsonl"),
        (run_failing_in_process, "train quickstart data.train=empty.jsonl", "empty.jsonl"),
        (run_failing_in_subprocess, "train quickstart cluster.gpus=512", "cluster.gpus=512 exceeds"),
        (run_failing_in_process, "train quickstar", "quickstart"),
        (run_failing_in_process, "eval .", "not a run directory"),
        (run_failing_in_process, "export nowhere out", "not a run directory"),
    ],
)
def test_user_error_prints_one_line_that_names_the_cause(
    tmp_path, monkeypatch, capfd, recwarn, run_failing, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    stdout, stderr = run_failing(arguments.split())
    (line,) = [line for line in stderr.splitlines() if not line.startswith("Read encyclopedia: ")]
    assert stdout == ""
    assert cause in line
    assert capfd.readouterr() == ("", "")
    assert [warning for warning in recwarn if warning.category is not ResourceWarning] == []
    assert [path.name for path in tmp_path.iterdir()] == ["empty.jsonl"]


def test_unreachable_cluster_is_reported():
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        config = ClusterConfig(address=f"127.0.0.1:{non_listening_socket.getsockname()[1]}")
        with pytest.raises(UserError, match="Cannot reach the Ray cluster"), connect_to_ray(config, 0):
            pass


def test_file_that_shadows_a_project_package_is_reported(tmp_path, monkeypatch):
    (tmp_path / "actors.py").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"actors\.py"), connect_to_ray(ClusterConfig(), 0):
        pass


def test_data_search_and_score_print_json_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = {"id": "q", "question": "Où?", "answers": ["Oslo"], "prediction": "in Oslo"}
    (tmp_path / "q.jsonl").write_text(json.dumps(row))
    assert json.loads(run_in_process("data", "show", "q.jsonl", "--json")) | {"prediction": "in Oslo"} == row
    assert json.loads(run_in_process("score", "q.jsonl", "--json")) == {"em": 0, "f1": 2 / 3, "count": 1}
    passages = map(json.loads, run_in_process("search", "encyclopedia", "mayor", "--json").splitlines())
    assert [list(passage) for passage in passages] == [["id", "title", "text", "score"]] * 10


def test_dry_run_prints_the_plan_and_writes_nothing(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = run_in_process(*TRAIN_ON_CPU.split(), f"model={model()}", "--dry-run")
    assert "system1: 1 on CPU; system2: 1 on CPU" in output
    assert not any(tmp_path.iterdir())


def wait_for_steps(stream, step_count):
    """Read a command's standard error from `stream` until it has reported `step_count` training steps."""
    lines = []
    for line in stream:
        lines.append(line)
        if sum(" tokens/s " in seen for seen in lines) == step_count:
            return
    pytest.fail(f"The process exited before it reported {step_count} steps:\n{''.join(lines)}")


def assert_exited(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 10
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert list(filter(is_alive, processes)) == []


@pytest.mark.slow
def test_each_stop_signal_saves_a_resumable_run_and_leaves_no_process(
    model, tmp_path, monkeypatch, fork_variables, start_forking_ray
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(user_code.build_settings(model(), tmp_path)))
    arguments = ["run.yaml", "train.max_staleness=2", "roles.editor.pool=drafter"]
    arguments += ["train.episodes=2", "data.eval_limit=2"]
    command = [*MARL_COMMAND, "train", *arguments, "train.steps=10000"]
    run = RunDirectory(tmp_path / "run")

    # systemd and Slurm send SIGTERM to every process.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for_steps(process.stderr, 2)
        children = psutil.Process(process.pid).children(recursive=True)
        for target in [*children, process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                target.terminate()
        remaining_output = process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert [line for line in remaining_output.splitlines() if not line.startswith("step")] == [
        f"Stopped. The same command resumes from step {run.get_checkpoint_step()}."
    ]
    assert len(children) > 5
    assert_exited(children)
    assert (saved_step := run.get_checkpoint_step()) == run.read_metrics()[-1]["step"] >= 2

    # When an ssh connection drops, writes to the terminal fail, and the shell sends SIGHUP to the process group.
    reader, terminal = pty.openpty()
    with subprocess.Popen(
        command,
        stderr=terminal,
        env=os.environ | fork_variables,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # pytest may be running under `nohup`.
    ) as process:
        os.close(terminal)
        with os.fdopen(reader) as stream:
            wait_for_steps(stream, 2)
        os.killpg(process.pid, signal.SIGHUP)
    assert process.returncode == 128 + signal.SIGHUP
    assert run.get_checkpoint_step() == run.read_metrics()[-1]["step"] >= saved_step + 2

    total_steps = run.get_checkpoint_step() + 3
    with start_forking_ray():
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        press_ctrl_c = mock.patch.object(Console, "report_step", lambda *_: signal.raise_signal(signal.SIGINT))
        with press_ctrl_c, pytest.raises(KeyboardInterrupt):
            marl.train(*arguments, f"train.steps={total_steps}")
        signal.signal(signal.SIGINT, previous_handler)
        assert run.get_checkpoint_step() == total_steps - 2
        assert "Held-out reward" in run_in_process("train", *arguments, f"train.steps={total_steps}")
    assert [row["step"] for row in run.read_metrics() if "reward" in row] == list(range(1, total_steps + 1))
    assert run.get_latest_checkpoint().read_state()["ledger"] == {"next": 4 * total_steps, "open": []}


KILLED_PROGRAM = """
import pathlib, subprocess, sys, time
import ray
from cluster.runtime.connection import start_local_ray
from marl.runs.model_directory import open_model_directory

@ray.remote
class Tool:
    async def start_subprocesses(self):
        self.process, terminated = (subprocess.Popen(["sleep", "100"]) for _ in range(2))
        terminated.terminate()
        return terminated.wait(10)

with open_model_directory(pathlib.Path.cwd()), start_local_ray():
    tool = Tool.remote()
    print(ray.get(tool.start_subprocesses.remote()), flush=True)
    time.sleep(100)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_sigkill_leaves_no_process_and_no_model_directory(tmp_path):
    command = [sys.executable, "-c", KILLED_PROGRAM]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        first_line = process.stdout.readline()
        children = psutil.Process(process.pid).children(recursive=True)
        model_directories = list(tmp_path.glob(".model-*"))
        process.kill()
    assert first_line == f"{-signal.SIGTERM}\n"  # A worker can still terminate its own subprocess.
    assert len(children) > 5
    assert_exited(children)
    assert [directory.exists() for directory in model_directories] == [False]


def test_abandoned_model_directory_is_deleted_and_one_in_use_is_kept(tmp_path):
    with open_model_directory(tmp_path) as used_directory:
        abandoned_directory = used_directory.with_name(f"{used_directory.name}2")
        for directory in (used_directory, abandoned_directory):
            (directory / "default").mkdir(parents=True)
        with open_model_directory(tmp_path):
            assert (used_directory.exists(), abandoned_directory.exists()) == (True, False)
    assert not any(tmp_path.iterdir())
