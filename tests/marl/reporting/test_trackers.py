import contextlib
import json
import select
import socket
import struct
import sys
import threading

import pytest

from marl.config import load_config
from marl.errors import UserError
from marl.reporting import trackers
from marl.reporting.console import Console
from marl.reporting.trackers import check_tracking, open_trackers
from marl.runs.run_directory import RunDirectory

FAKE_API_KEY = "0123456789abcdef" * 2 + "01234567"
FAKE_HF_TOKEN = "hunter2-hunter2"


@pytest.fixture(autouse=True)
def offline_wandb(monkeypatch, tmp_path):
    """Run W&B offline, isolated from the user's credentials and directories."""
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path / "run")


def simulate_training(run, config, steps, reward, checkpoint_step=None):
    """Log a training and an evaluation record for each of `steps`, and return the trackers' failure messages."""
    console = Console()
    messages = []
    console.print_message = messages.append
    with console.activate(), run.acquire(config, {}), open_trackers(config, run.path) as log_metrics:
        for step in steps:
            for record in ({"step": step, "reward": reward, "logprob_gap": None}, {"step": step, "eval/f1": reward}):
                run.append_metrics(record)
                log_metrics(record)
            if step == checkpoint_step:
                with run.create_checkpoint({"step": step}, keep=1):
                    pass
    return messages


def read_wandb_records(path):
    """Parse a W&B log of one block: a 7-byte header, then each record after its checksum, length and type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    offset = 7
    while offset < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, offset)
        yield Record.FromString(data[offset + 7 : offset + 7 + length])
        offset += 7 + length


def test_tensorboard_has_each_step_once_after_a_rollback(run):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = load_config("quickstart", ["tracking.tensorboard=true"])
    assert not simulate_training(run, config, [1, 2, 3, 4, 5], 0.25, checkpoint_step=2)
    assert not simulate_training(run, config, [3, 4], 0.75)
    events = event_accumulator.EventAccumulator(str(run.path / "tensorboard"), purge_orphaned_data=False).Reload()
    assert sorted(events.Tags()["scalars"]) == ["eval/f1", "reward"]
    for tag in ("reward", "eval/f1"):
        points = [(event.step, event.value) for event in events.Scalars(tag)]
        assert points == [(1, 0.25), (2, 0.25), (3, 0.75), (4, 0.75)]


def test_wandb_run_resumes_unless_rolled_back_and_stores_no_secrets(run, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("HUB_LOGIN", FAKE_HF_TOKEN)
    token_override = "engine.args.hf_token=${env:HUB_LOGIN}"
    monkeypatch.setenv("WANDB_API_KEY", FAKE_API_KEY)
    monkeypatch.setattr(sys, "argv", ["marl", "train", token_override])
    config = load_config("quickstart", ["tracking.wandb_project=example", token_override])
    check_tracking(config.tracking)
    assert not simulate_training(run, config, [1], 0.25, checkpoint_step=1)
    assert not simulate_training(run, config, [2], 0.25)
    assert not simulate_training(run, config, [2, 3], 0.75)

    rewards_by_run = {}
    for path in run.path.glob("wandb/offline-run-*/*.wandb"):
        records = list(read_wandb_records(path))
        wandb_run = next(record.run for record in records if record.HasField("run"))
        assert wandb_run.project == "example"
        assert "model" in {item.key for item in wandb_run.config.update}
        history = [record.history.item for record in records if record.HasField("history")]
        rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in history]
        rewards = rewards_by_run.setdefault((wandb_run.display_name, wandb_run.run_id), [])
        rewards += [(row["step"], row["reward"]) for row in rows if "reward" in row]
    assert [(name, sorted(rewards)) for (name, _), rewards in sorted(rewards_by_run.items())] == [
        ("run", [(1, 0.25), (2, 0.25)]),
        ("run (2)", [(1, 0.25), (2, 0.75), (3, 0.75)]),
    ]
    for path in tmp_path.rglob("*"):
        if path.is_file():
            assert FAKE_API_KEY.encode() not in path.read_bytes(), path
            assert FAKE_HF_TOKEN.encode() not in path.read_bytes(), path


def test_failed_tracker_is_reported_once_and_training_continues(run):
    pytest.importorskip("tensorboard")
    config = load_config("quickstart", ["tracking.tensorboard=true"])
    with run.acquire(config, {}):
        (run.path / "tensorboard").write_text("a file where the directory should be")
    (message,) = simulate_training(run, config, [1, 2, 3], 0.5)
    assert message.startswith("TensorBoard failed")
    assert len(run.read_metrics()) == 6


def test_hung_tracker_blocks_neither_training_nor_shutdown(run, monkeypatch):
    release_event = threading.Event()
    monkeypatch.setattr(trackers, "_log_to_wandb", lambda *_: release_event.wait())
    monkeypatch.setattr(trackers, "CLOSE_TIMEOUT_SECONDS", 0.1)
    simulate_training(run, load_config("quickstart", ["tracking.wandb_project=example"]), [1, 2], 0.5)
    release_event.set()
    assert len(run.read_metrics()) == 4


@pytest.mark.parametrize(("setting", "module"), [("tensorboard=true", "tensorboard"), ("wandb_project=a", "wandb")])
def test_missing_extra_is_reported(monkeypatch, setting, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"needs {module}.*`tracking` extra"):
        check_tracking(load_config("quickstart", [f"tracking.{setting}"]).tracking)


@pytest.mark.parametrize(
    ("api_key", "message"), [("", "needs a login"), ("hunter2!", "malformed"), (FAKE_API_KEY, None)]
)
def test_wandb_login_is_checked_without_connecting(monkeypatch, api_key, message):
    pytest.importorskip("wandb")
    config = load_config("quickstart", ["tracking.wandb_project=example"]).tracking
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", api_key)
        monkeypatch.delenv("WANDB_MODE")
        with pytest.raises(UserError, match=message) if message else contextlib.nullcontext() as exc_info:
            check_tracking(config)
        pending_connections, _, _ = select.select([listener], [], [], 0)
        assert not pending_connections
    if exc_info:
        assert "hunter2" not in str(exc_info.value)
