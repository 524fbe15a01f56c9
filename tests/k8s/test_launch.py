"""The VM launcher's file and the Slurm script. Neither starts Ray here."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.cluster.local_cluster import wait_until
from tests.conftest import ROOT
from tests.k8s.commands import EXTRAS, GPU_LOCK, check_roles, parse_ray_command, parse_train_command

SLURM = ROOT / "cluster" / "launch" / "slurm.sh"
LAUNCHER = yaml.safe_load((ROOT / "cluster" / "launch" / "aws.yaml").read_bytes())
BLOCK_STOP_SIGNALS = "cluster.runtime.block_stop_signals"
STUB_COMMANDS = {
    "scontrol": '[ "$1" != show ] || printf "a\\nb\\nc\\n"',
    "srun": '[ "$4" != --overlap ] || { echo $$ > forwarder; exec "${@:5}" > /dev/null; }\n'
    'echo "$RAY_AUTH_MODE $RAY_AUTH_TOKEN" >> tokens; echo $$ >> steps; exec sleep 30',
    "ray": "",
    "sleep": '[ "$1" != infinity ] || { : > sleeping; exec tail --pid=$PPID -f /dev/null; }; exec /bin/sleep "$1"',
    "python": 'cat > joining.py; until [ "$(cat steps | wc -l)" = 3 ]; do sleep 0.05; done',
    "marl": 'trap "sleep 0.2; : > saved; exit 143" TERM; sleep 0.1; echo "$RAY_ADDRESS"\n'
    '[ -z "$CODE" ] || exit "$CODE"; for _ in {1..300}; do sleep 0.1; done',
}


def test_launcher_config_passes_ray_validation():
    validate_config(prepare_config(LAUNCHER))
    with pytest.raises(jsonschema.ValidationError, match="idle_timeout"):
        validate_config(prepare_config(LAUNCHER | {"idle_timeout": 5}))
    assert LAUNCHER["auth_mode"] == "token"
    check_roles([node["resources"] for node in LAUNCHER["available_node_types"].values()])


def test_launcher_commands_parse():
    config = prepare_config(LAUNCHER)
    head, worker = (config[f"{node}_start_ray_commands"] for node in ("head", "worker"))
    for command in [*config["head_setup_commands"], *head, *worker]:
        subprocess.run(["bash", "-n", "-c", command], check=True)
    head, worker = (parse_ray_command(shlex.split(command.partition("; ")[2])) for (command,) in (head, worker))
    assert head["head"] and head["dashboard_host"] in ("127.0.0.1", "localhost")
    assert worker["address"].endswith(f":{head['port']}")
    setup = str(config["setup_commands"])
    lock, extras = re.search(r'--constraint ~/marl/(\S+) "\$HOME/marl\[(.*?)\]"', setup).groups()
    assert set(extras.split(",")) <= EXTRAS and lock == GPU_LOCK


def test_shellcheck_passes_the_slurm_script():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    subprocess.run(["shellcheck", SLURM], check=True)


@pytest.mark.parametrize(
    ("outcome", "exit_code"), [("done", 0), ("failed", 1), ("timed out", 143), ("canceled", 143), ("preempted", 143)]
)
def test_slurm_job_saves_and_requeues_itself_only_after_a_timeout_or_preemption(tmp_path, outcome, exit_code):
    for name, body in STUB_COMMANDS.items():
        (tmp_path / name).write_text(f'#!/bin/bash\necho "{name} $*" >> calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "[a-c]"}
    environment["CODE"] = "" if exit_code == 143 else str(exit_code)
    command = [SLURM, "quickstart", "run.dir=runs/a"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "a:6379\n"
        wait_until(lambda: exit_code != 143 or (tmp_path / "sleeping").exists())
        if outcome == "canceled":
            job.terminate()
        if outcome in ("canceled", "preempted"):  # Preemption signals only the steps.
            os.kill(int((tmp_path / "forwarder").read_text()), signal.SIGTERM)
        elif outcome == "timed out":
            job.send_signal(signal.Signals["SIG" + re.search(r"--signal=B:(\w+)@", SLURM.read_text())[1]])
        job.communicate(timeout=10)  # the steps hold the pipe, so they have ended too
    assert job.returncode == exit_code

    text = (tmp_path / "calls").read_text()
    calls = [line.split() for line in text.splitlines()]
    assert (["scontrol", "requeue", "7"] in calls) == (outcome in ("timed out", "preempted"))
    assert (tmp_path / "saved").exists() == (exit_code == 143)
    assert parse_train_command(next(call for call in calls if call[0] == "marl")).run.dir == "runs/a"
    steps = [call for call in calls if call[0] == "srun" and BLOCK_STOP_SIGNALS in call]
    nodes = {call[1]: parse_ray_command(call[call.index(BLOCK_STOP_SIGNALS) + 1 :]) for call in steps}
    assert [nodes[f"--nodelist={node}"]["address"] for node in "abc"] == [None, "a:6379", "a:6379"]
    assert parse_ray_command(next(call for call in calls if call[0] == "ray"))["address"] == "a:6379"
    compile((tmp_path / "joining.py").read_text(), "joining.py", "exec")
    ((mode, token),) = {tuple(line.split()) for line in (tmp_path / "tokens").read_text().splitlines()}
    assert mode == "token" and len(token) == 64 and token not in text


def test_descendants_of_a_slurm_step_survive_stop_signals_and_get_the_worker_hook():
    node = "import os, subprocess; subprocess.run('kill -TERM $$; kill -HUP $$; env', shell=True, executable='bash')"
    command = [sys.executable, "-m", BLOCK_STOP_SIGNALS, sys.executable, "-c", node]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "=actors.worker_signals.ignore_stop_signals\n" in output
