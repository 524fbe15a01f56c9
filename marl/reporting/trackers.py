"""Mirror `metrics.jsonl` to TensorBoard and Weights & Biases in background threads, which never block training."""

import contextlib
import contextvars
import importlib.util
import itertools
import json
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from marl.config import Config
from marl.config.credentials import replace_credentials
from marl.config.training import TrackingConfig
from marl.errors import UserError
from marl.records import Metrics
from marl.reporting.console import logger
from marl.runs.run_directory import RunDirectory
from marl.system.atomic_write import write_text_atomically

CLOSE_TIMEOUT_SECONDS = 30
Tracker = Callable[[Iterable[Metrics]], None]
"""Writes metrics records as they arrive, and returns when the iterable is exhausted."""


def check_tracking(config: TrackingConfig) -> None:
    """Raise `UserError` if an enabled tracker is not installed or has no credentials. Makes no network requests."""
    for setting, module_name in [("tensorboard", "tensorboard"), ("wandb_project", "wandb")]:
        if getattr(config, setting) and importlib.util.find_spec(module_name) is None:
            raise UserError(f"tracking.{setting} needs {module_name}. Install marl's `tracking` extra.")
    if config.wandb_project:
        _check_wandb_login()


@contextlib.contextmanager
def open_trackers(config: Config, run_path: Path) -> Iterator[Callable[[Metrics], None]]:
    """Start the enabled trackers, and yield a function that sends them a new metrics record.

    The trackers first receive the run's history, so call this after `RunDirectory.acquire` has rolled it back.
    """
    history = [select_numeric_metrics(record) for record in RunDirectory(run_path).read_metrics()]
    trackers: dict[str, Tracker] = {}
    if config.tracking.tensorboard:
        trackers["TensorBoard"] = lambda records: _log_to_tensorboard(run_path / "tensorboard", history, records)
    if config.tracking.wandb_project:
        trackers["Weights & Biases"] = lambda records: _log_to_wandb(config, run_path, history, records)
    threads = [_TrackerThread(name, tracker) for name, tracker in trackers.items()]

    def log_metrics(record: Metrics) -> None:
        for thread in threads:
            thread.enqueue_record(select_numeric_metrics(record))

    try:
        yield log_metrics
    finally:
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        for thread in threads:
            thread.enqueue_record(None)
        for thread in threads:
            thread.join(deadline - time.monotonic())


def select_numeric_metrics(metrics: Metrics) -> dict[str, float]:
    """Return the metrics whose values are numbers."""
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


class _TrackerThread(threading.Thread):
    """Run a tracker in a daemon thread, so that training continues if the tracker fails or hangs."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        super().__init__(name=name, daemon=True)
        self._tracker = tracker
        self._logging_context = contextvars.copy_context()  # It selects the console of the calling command.
        self._queue: queue.SimpleQueue[Metrics | None] = queue.SimpleQueue()
        self.start()

    def enqueue_record(self, record: Metrics | None) -> None:
        """Queue `record` unless the tracker has failed. None tells the tracker to finish."""
        if self.is_alive():
            self._queue.put(record)

    def run(self) -> None:
        try:
            self._tracker(iter(self._queue.get, None))
        except Exception as error:
            cause = " ".join(str(error).split())[:200] or type(error).__name__
            message = f"{self.name} failed and is disabled. All metrics are still in metrics.jsonl. {cause}"
            self._logging_context.run(logger.warning, message)


def _log_to_tensorboard(directory: Path, history: list[Metrics], new_records: Iterable[Metrics]) -> None:
    """Replace marl's event files in `directory` with `history`, followed by `new_records`.

    The old files may contain steps that were rolled back, or lack steps that were not.
    """
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    for event_file in directory.glob("events.out.tfevents.*.marl"):
        event_file.unlink()
    with contextlib.closing(EventFileWriter(str(directory), flush_secs=5, filename_suffix=".marl")) as writer:
        for record in itertools.chain(history, new_records):
            values = [{"tag": name, "simple_value": value} for name, value in record.items() if name != "step"]
            writer.add_event(Event(wall_time=time.time(), step=record["step"], summary={"value": values}))


def _check_wandb_login() -> None:
    """Raise `UserError` if W&B is online and its credentials are missing or malformed."""
    _disable_wandb_error_reporting()
    # `wandb.login` would contact the server. These functions only read the environment, .netrc and wandb's settings.
    from wandb.errors import AuthenticationError
    from wandb.sdk.lib.wbauth import authenticate_session
    from wandb.sdk.wandb_setup import singleton

    try:
        settings = singleton().settings
        if settings.mode in ("offline", "dryrun", "disabled"):
            return
        login = authenticate_session(host=settings.base_url, source="marl", prompt=False, update_session=False)
    except (AuthenticationError, ValueError):  # Their messages may contain the API key.
        raise UserError("The W&B API key or another WANDB_ variable is malformed. Check WANDB_API_KEY.") from None
    if login is None:
        raise UserError("tracking.wandb_project needs a login: set WANDB_API_KEY, or WANDB_MODE=offline.")


def _log_to_wandb(config: Config, run_path: Path, history: list[Metrics], new_records: Iterable[Metrics]) -> None:
    """Send the unsent part of `history`, followed by `new_records`, to W&B.

    W&B cannot delete records. If the last record that it received was rolled back, a new W&B run gets all of
    `history`. `wandb/marl.json` stores the W&B run's ID and sequence number, and the last record sent.
    """
    _disable_wandb_error_reporting()
    import wandb

    state_path = run_path / "wandb" / "marl.json"
    state_path.parent.mkdir(exist_ok=True)
    initial_state: dict[str, Any] = {"id": secrets.token_hex(8), "number": 1, "last": None}
    state = json.loads(state_path.read_bytes()) if state_path.exists() else initial_state
    unsent_records = history
    if state["last"] in history:
        unsent_records = history[history.index(state["last"]) + 1 :]
    elif state["last"]:
        state = initial_state | {"number": state["number"] + 1}
    write_text_atomically(state_path, json.dumps(state))
    settings = wandb.Settings(
        # By default W&B uploads the command line, which may contain a secret, and console output, code and git state.
        x_disable_meta=True,
        x_disable_stats=True,
        console="off",
        save_code=False,
        disable_git=True,
        quiet=True,
        finish_timeout=CLOSE_TIMEOUT_SECONDS - 5,
    )
    with wandb.init(
        project=config.tracking.wandb_project,
        name=run_path.name if state["number"] == 1 else f"{run_path.name} ({state['number']})",
        id=state["id"],
        dir=run_path,
        config=replace_credentials(config.model_dump(mode="json"), quiet=True),
        resume="allow",
        allow_val_change=True,
        reinit="create_new",
        settings=settings,
    ) as wandb_run:
        # W&B's built-in step counts records, and evaluations add records without adding training steps.
        wandb_run.define_metric("*", step_metric="step")

        def send_records(records: list[Metrics]) -> None:
            for record in records:
                wandb_run.log(dict(record))
            write_text_atomically(state_path, json.dumps(state | {"last": records[-1]}))

        if unsent_records:
            send_records(unsent_records)
        for new_record in new_records:
            send_records([new_record])


def _disable_wandb_error_reporting() -> None:
    """Turn off wandb's crash reports unless the user has enabled them. Call this before importing wandb."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
