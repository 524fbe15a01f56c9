"""`marl doctor`. tests/cluster/runtime/test_connection.py has the test that needs a Ray cluster."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import ray
import torch
from typer.testing import CliRunner

import marl.cli.doctor
from cluster import doctor


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))  # It has neither bubblewrap nor nvidia-smi.


def run_doctor(*arguments):
    """Run `marl doctor`, and return its exit code and its checks by name."""
    result = CliRunner().invoke(marl.cli.app, ["doctor", "--json", *arguments], catch_exceptions=False)
    return result.exit_code, {check["name"]: check for check in map(json.loads, result.stdout.splitlines())}


def test_a_machine_without_a_gpu_or_a_sandbox_passes_and_nothing_is_contacted(monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("The doctor opened a connection."))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "hunter2")
    exit_code, checks = run_doctor()
    assert exit_code == 0 and "hunter2" not in str(checks)
    assert checks["ray"]["found"] == ray.__version__
    assert checks["sandbox"]["status"] == "warn" and "bubblewrap" in checks["sandbox"]["mend"]


def test_what_would_stop_a_run_fails_with_a_hint(tmp_path, monkeypatch):
    (tmp_path / "actors.py").touch()
    monkeypatch.setenv("MARL_CACHE", str(tmp_path / "actors.py" / "cache"))
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "absent"))
    get_version = doctor._get_installed_version
    monkeypatch.setattr(
        doctor, "_get_installed_version", lambda name: "4.57.0" if name == "transformers" else get_version(name)
    )
    exit_code, checks = run_doctor()
    hints = {name: check["mend"] for name, check in checks.items() if check["status"] == "fail"}
    assert exit_code == 1 and hints.keys() == {"folder", "cache", "token", "transformers"}
    assert "actors.py" in hints["folder"] and ">=5" in hints["transformers"]


def test_gpus_that_torch_cannot_use_or_that_lack_vllm_or_bf16_are_named(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 535.54")
    (tmp_path / "nvidia-smi").chmod(0o755)
    gpus = run_doctor()[1]["gpus"]
    assert gpus["status"] == "warn" and "535.54" in gpus["found"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    gpu_properties = SimpleNamespace(name="T4", total_memory=2**34, major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu_properties)
    monkeypatch.setattr(doctor, "_get_installed_version", lambda name: None)
    checks = run_doctor()[1]
    assert checks["gpus"]["status"] == "fail" and checks["gpus"]["found"].startswith("2 x T4, 16 GiB")
    assert checks["bf16"]["mend"] == "Set dtype=float32."


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_an_address_that_nothing_listens_on_fails(scheme):
    with socket.socket() as unconnected_socket:
        unconnected_socket.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{unconnected_socket.getsockname()[1]}"
        exit_code, checks = run_doctor("--address", address)
    assert exit_code == 1 and address in checks["cluster"]["found"]


@pytest.mark.parametrize("installed", [True, False])
def test_a_dashboard_is_checked_with_a_job_regardless_of_ray_address(monkeypatch, installed):
    head_checks = [("marl", "ok", "9.9"), ("cache", "fail", "full"), ("cluster", "ok", "nodes: 1"), ("node", "ok", "a")]
    logs = (
        "\n".join(json.dumps(vars(doctor.Check(*check))) for check in head_checks) if installed else "marl: not found"
    )
    response = {"ray_version": ray.__version__, "job_id": "a", "submission_id": "a", "logs": logs}
    response |= {"type": "SUBMISSION", "status": "FAILED", "entrypoint": ""}
    fields = {"": ["job_id", "submission_id"], "a": ["type", "status", "entrypoint"], "logs": ["logs"]}

    class Dashboard(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            names = fields.get(self.path.rpartition("/")[2], ["ray_version"])
            self.wfile.write(json.dumps({name: response[name] for name in names}).encode())

        do_POST = do_GET

    monkeypatch.setenv("RAY_ADDRESS", "not an address")
    with HTTPServer(("127.0.0.1", 0), Dashboard) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            checks = doctor.check_cluster(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
    expected = {"head": "warn", "cluster": "ok", "node": "ok"} if installed else {"cluster": "fail"}
    assert {check.name: check.status for check in checks} == expected
