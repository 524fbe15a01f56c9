"""Read and write a run directory. docs/formats.md describes the format."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from marl.config import Config, load_config
from marl.errors import UserError
from marl.models.hub import download_model
from marl.records import Metrics
from marl.runs import relocation, storage
from marl.runs.checkpoint import CHECKPOINT_NAME_PATTERN, Checkpoint
from marl.runs.checksums import describe_damage, write_checksums
from marl.runs.code_fingerprint import compute_code_fingerprint
from marl.runs.code_history import CodeHistory
from marl.runs.code_snapshot import get_job_directory, snapshot_job_code
from marl.runs.rollback import METRICS_FILE_NAME, roll_back
from marl.runs.setting_changes import SettingChange, find_setting_changes
from marl.runs.tool_caching import inherit_tool_caching
from marl.system.atomic_write import TEMPORARY_SUFFIX, remove_path, write_atomically, write_text_atomically

FORMAT_VERSION = 2
INITIAL_WEIGHTS_DIRECTORY_NAME = "initial_weights"
RESTART_COUNT_KEY = "incarnation"
"""The key of `RunDirectory.restart_count` in run.json."""


class RunDirectory:
    """The settings, metrics, episodes and checkpoints of one training run.

    `path` is the run directory, or the directory of one of its checkpoints, which then counts as the latest.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.pinned_checkpoint: Checkpoint | None = None
        if re.search(r"/checkpoints/step-[0-9]+$", str(self.path)):
            self.pinned_checkpoint = Checkpoint(self.path)
            self.path = self.path.parent.parent
        self.restart_count = 0
        """The number of times that the run has started or restarted. It is 0 until `acquire` is called."""
        self.log_directory = self.path / "logs"
        self.best_checkpoint_link = self.path / "checkpoints" / "best"
        self.setting_changes: list[SettingChange] = []
        """The optimizer settings that changed in the call to `acquire`."""
        self._manifest_path = self.path / "run.json"
        self._metrics_path = self.path / METRICS_FILE_NAME

    def exists(self) -> bool:
        return self._manifest_path.is_file()

    def has_progress(self) -> bool:
        """Return whether the run has stored a checkpoint or any metrics."""
        return bool(self.list_checkpoints() or self.read_metrics())

    def read_settings(self) -> dict[str, Any]:
        """Return the contents of config.yaml, with the current paths of the files that have moved with the run.

        Raise UserError if the directory is not a run in a supported format.
        """
        self._read_manifest()
        settings = relocation.relocate_paths(storage.read_settings(self.path), self.path)
        # Release 0.1.0 had neither setting, and read data as these values do.
        for section, key, value in (("data", "reader_version", 1), ("search", "html_text", "main")):
            settings[section] = {key: value} | (settings.get(section) or {})
        return settings

    def read_model_records(self) -> dict[str, relocation.ModelRecord]:
        """Return the original path and, if it is known, the digest of each model, by dotted key."""
        return relocation.list_model_records(storage.read_settings(self.path)) | self._read_manifest().get("models", {})

    def find_same_models(self, config: Config) -> dict[str, str]:
        """Return, by dotted key, the paths in `config` that name the run's models, even if those have moved."""
        return relocation.find_same_models(self.read_model_records(), self.read_settings(), config.model_dump())

    def validate_models(self, models: Iterable[str | None]) -> None:
        """Raise UserError if one of `models` is a model of the run, and now has other weights."""
        records = self.read_model_records()
        if path := relocation.find_replaced_model(records, self.read_settings(), filter(None, models)):
            raise UserError(
                f"{path.value} no longer holds the weights with which {self.path} was trained. Restore them, pass "
                f"{path.key}=PATH with a copy of them, or set run.dir to a new directory to train from the start."
            )

    def validate_base_model(self, name: str) -> None:
        """Raise UserError if the model `name`, once downloaded, is not the one on which the run trained an adapter."""
        if not Path(name).expanduser().is_dir():
            with contextlib.suppress(UserError):  # Loading the model reports this.
                download_model(name)
        self.validate_models([name])

    def read_code_history(self) -> CodeHistory:
        return CodeHistory.from_json(self._read_manifest().get("code") if self.exists() else None)

    def compute_code_history(self, config: Config) -> CodeHistory:
        """Return the history that the run has if it continues with the current code of `config`."""
        step = self.get_checkpoint_step()
        # An evaluation of `step` that is still to be made uses the current code.
        is_step_complete = step in self.read_evaluations()
        return self.read_code_history().add_fingerprint(compute_code_fingerprint(config), step + is_step_complete)

    def validate_config(self, config: Config, digests: Mapping[str, str]) -> list[SettingChange]:
        """Raise UserError unless the directory is unused, or holds the run that `config` and `digests` identify.

        Return the optimizer settings in which `config` differs from that run.
        """
        if self.pinned_checkpoint:
            raise UserError(
                f"Training resumes only from the latest checkpoint. Pass the run directory, {self.path}, "
                "or set run.dir to a new directory to start a new run from this checkpoint."
            )
        job_directory = get_job_directory()
        if job_directory and self.path.is_relative_to(job_directory):
            raise UserError(
                "A Ray job's working directory is deleted when the job ends. "
                "Set run.dir to an absolute path on shared storage."
            )
        if not self.exists():
            if not storage.is_empty_directory(self.path):
                raise UserError(f"{self.path} contains other files, and is not a run. Set run.dir to a new directory.")
            return []
        manifest = self._read_manifest()
        self._validate_checkpoints_exist(manifest)
        if not self.has_progress():  # There is nothing to lose, so any settings may replace the stored ones.
            return []
        step = self.get_checkpoint_step()
        changes = find_setting_changes(load_config(self.read_settings()), manifest["digests"], config, digests, step)
        same_models = self.find_same_models(config)
        changes = [change for change in changes if change.key not in same_models]
        if fixed_keys := [change.key for change in changes if not change.is_allowed]:
            raise UserError(
                f"{self.path} contains a run with a different {', '.join(fixed_keys)}. "
                "Set run.dir to a new directory, or resume the run with the settings in its config.yaml."
            )
        self.validate_models(same_models.values())
        if changes and step >= config.train.steps:
            raise UserError(
                f"{self.path} has completed step {step} with a different {changes[0].key}. "
                "Raise train.steps to continue with the new value, or set run.dir to a new directory."
            )
        return changes

    @contextlib.contextmanager
    def acquire(self, config: Config, digests: Mapping[str, str]) -> Iterator[Config]:
        """Lock the directory for this driver, store `config`, and roll back to the latest checkpoint.

        Yield the config to train with, which refers to the run's copies of function objects and of a job's files.
        """
        with storage.acquire_directory(self.path, lambda: self.validate_config(config, digests)):
            self.setting_changes = self.validate_config(config, digests)
            manifest: dict[str, Any] = self._read_manifest() if self.exists() else {RESTART_COUNT_KEY: 0}
            self.verify_weights()
            manifest["format"] = FORMAT_VERSION  # A run of an earlier format gets episode files of this one.
            manifest["digests"] = dict(digests)
            manifest["code"] = self.compute_code_history(config).to_json()
            model_records = self.read_model_records() if self.has_progress() else {}
            manifest["models"] = relocation.update_model_records(model_records, config.model_dump())
            if self.setting_changes:
                manifest["changes"] = [*manifest.get("changes", []), *map(asdict, self.setting_changes)]
            storage.write_manifest(self._manifest_path, manifest)
            if self.has_progress():
                config = inherit_tool_caching(config, load_config(self.read_settings()))
            config = snapshot_job_code(config, self.path / "code")
            storage.write_settings(self.path, config)
            for name in ("episodes", "checkpoints", "logs"):
                (self.path / name).mkdir(exist_ok=True)
            self.restart()
            yield config

    def restart(self) -> None:
        """Increment `restart_count` and roll back to the latest checkpoint. Call it only inside `acquire`."""
        manifest = self._read_manifest()
        self.restart_count = manifest[RESTART_COUNT_KEY] + 1
        storage.write_manifest(self._manifest_path, manifest | {RESTART_COUNT_KEY: self.restart_count})
        archive_directory = self.path / "rolled_back" / f"start-{self.restart_count - 1}"
        roll_back(self.path, self.read_metrics(), self.get_checkpoint_step(), archive_directory)

    def verify_weights(self) -> None:
        """Raise UserError if the checkpoint or the initial weights from which the run would resume are damaged."""
        if not self.list_checkpoints():
            return
        self.get_latest_checkpoint().verify()
        for directory in (self.path / INITIAL_WEIGHTS_DIRECTORY_NAME).glob("[!.]*"):
            if damage := describe_damage(directory):
                raise UserError(f"{damage} Restore the file, or train in a new run.dir.")

    def read_metrics(self) -> list[Metrics]:
        """Return the rows of metrics.jsonl."""
        return list(storage.read_json_lines(self._metrics_path, dict))

    def read_evaluations(self) -> dict[int, Metrics]:
        """Return the metrics of each evaluation, by step."""
        return {row["step"]: row for row in self.read_metrics() if "eval/f1" in row or "eval/loss" in row}

    def read_comparable_metrics(self) -> list[Metrics]:
        """Return the rows of metrics.jsonl since the code last changed."""
        first_step = self.read_code_history().last_change_step
        return [row for row in self.read_metrics() if row["step"] >= first_step]

    def validate_ownership(self) -> None:
        """Raise UserError if another driver has acquired the directory since this one did.

        Some network file systems lock only within one machine, so the driver that started last takes precedence.
        """
        if self.restart_count not in (0, self._read_manifest()[RESTART_COUNT_KEY]):
            raise UserError(f"Another process has taken over {self.path}, so this process stops.")

    def append_metrics(self, metrics: Metrics) -> None:
        """Append one row to metrics.jsonl."""
        self.validate_ownership()
        with self._metrics_path.open("a") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")

    def get_episodes_path(self, kind: str, step: int) -> Path:
        """Return the path of the Parquet file with the episodes of `step`. `kind` is `train` or `eval`."""
        return self.path / "episodes" / f"{kind}-{step:06}.parquet"

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints, oldest first."""
        return list(map(Checkpoint, storage.list_paths_by_step(self.path / "checkpoints", CHECKPOINT_NAME_PATTERN)))

    def get_checkpoint_step(self) -> int:
        """Return the step of the latest checkpoint, from which the run would resume, or 0 if there is none."""
        if self.pinned_checkpoint:
            return self.pinned_checkpoint.step
        checkpoints = self.list_checkpoints()
        return checkpoints[-1].step if checkpoints else 0

    def get_latest_checkpoint(self) -> Checkpoint:
        """Return the pinned checkpoint, or else the latest. Raise UserError if it does not exist."""
        self._validate_checkpoints_exist(self._read_manifest())
        checkpoints = self.list_checkpoints()
        if not checkpoints:
            raise UserError(f"{self.path} has no checkpoint yet.")
        if self.pinned_checkpoint and self.pinned_checkpoint not in checkpoints:
            raise UserError(f"There is no checkpoint {self.pinned_checkpoint.path}.")
        return self.pinned_checkpoint or checkpoints[-1]

    @contextlib.contextmanager
    def create_checkpoint(
        self, state: dict[str, Any], keep: int, keep_every: int | None = None
    ) -> Iterator[Checkpoint]:
        """Yield a temporary checkpoint to write into, and publish it atomically when the block succeeds.

        Then call `delete_old_checkpoints`.
        """
        with write_atomically(self.path / "checkpoints" / f"step-{state['step']:06}") as temporary_path:
            temporary_path.mkdir()
            yield Checkpoint(temporary_path)
            write_text_atomically(temporary_path / "state.json", json.dumps(state))
            write_checksums(temporary_path)
            self.validate_ownership()
        manifest = self._read_manifest()
        if not manifest.get("has_checkpoint"):
            storage.write_manifest(self._manifest_path, manifest | {"has_checkpoint": True})
        self.delete_old_checkpoints(keep, keep_every)

    def delete_old_checkpoints(self, keep: int, keep_every: int | None) -> None:
        """Delete all but the `keep` latest checkpoints, the best, and those at a multiple of `keep_every` steps."""
        best_paths = {link.resolve() for link in self.path.glob("checkpoints/best*")}
        for checkpoint in self.list_checkpoints()[:-keep]:
            if checkpoint.path.resolve() not in best_paths and (not keep_every or checkpoint.step % keep_every):
                # Rename first, so that an interrupted deletion does not leave a partial checkpoint.
                hidden_path = checkpoint.path.with_name(f".{checkpoint.path.name}{TEMPORARY_SUFFIX}")
                remove_path(checkpoint.path.rename(hidden_path))

    def _validate_checkpoints_exist(self, manifest: Mapping[str, Any]) -> None:
        """Raise UserError if the checkpoints have disappeared, because resuming would restart the run from step 0."""
        directory = self.path / "checkpoints"
        if self.list_checkpoints():
            return
        last_step = max((row["step"] for row in self.read_metrics()), default=0)
        if manifest.get("has_checkpoint") or (last_step and not directory.is_dir()):
            raise UserError(
                f"{directory} is missing or has no checkpoint, although the run has been trained. "
                "Restore it, or set run.dir to a new directory to train from the start."
            )

    def _read_manifest(self) -> dict[str, Any]:
        return storage.read_manifest(self._manifest_path, "a run directory", FORMAT_VERSION, RESTART_COUNT_KEY)
