"""The evaluation directory, which stores predictions as they arrive. docs/formats.md describes its format."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from marl.config import Config
from marl.data.tasks.split import compute_input_digest
from marl.errors import UserError
from marl.evaluation.episode_metrics import Prediction
from marl.records import Group, Task
from marl.rollout.runner import RolloutRequest
from marl.runs import storage
from marl.runs.code_fingerprint import CodeFingerprint, compute_code_fingerprint
from marl.runs.fingerprint import find_differing_keys
from marl.system.atomic_write import write_text_atomically

FORMAT_VERSION = 2
PREDICTIONS_FILE_NAME = "predictions.jsonl"
EPISODES_PER_FILE = 1024


class QuestionKey(NamedTuple):
    """Identifies a question by its content, because task IDs and positions can change between invocations."""

    source: str
    question: str
    answers: tuple[str, ...]
    input_digest: str
    """A hash of the task's messages and metadata."""
    repeat_index: int
    """The number of identical questions before this one."""


SamplesByQuestion = dict[QuestionKey, dict[int, Prediction]]
"""Predictions by question, and then by sample index."""


class EvaluationDirectory:
    """The stored state of one resumable evaluation."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self._failures_path = self.path / "failures.jsonl"
        self._predictions_path = self.path / PREDICTIONS_FILE_NAME
        self._manifest_path = self.path / "evaluation.json"

    def exists(self) -> bool:
        """Return whether the directory has an evaluation manifest."""
        return self._manifest_path.is_file()

    def read_fingerprint(self) -> dict[str, Any]:
        """Return the settings and digests that the stored predictions depend on."""
        return self._read_manifest().get("identity", {})

    def read_code_fingerprint(self) -> CodeFingerprint:
        """Return the fingerprint of the code that made and scored the predictions."""
        return self._read_manifest().get("code", {})

    def read_predictions(self) -> SamplesByQuestion:
        """Return all stored predictions. A scored sample replaces an earlier failure with the same index."""
        self._read_manifest()  # Rejects other format versions.
        predictions: SamplesByQuestion = {}
        for path in (self._failures_path, self._predictions_path):
            for key, sample_index, prediction in storage.read_json_lines(path, _parse_row):
                predictions.setdefault(key, {})[sample_index] = prediction
        return predictions

    @contextlib.contextmanager
    def acquire(
        self, config: Config, fingerprint: Mapping[str, Any], save_episodes: bool
    ) -> Iterator["PredictionWriter"]:
        """Lock the directory, and yield a writer that resumes from the stored predictions.

        Args:
            fingerprint: Must equal the stored fingerprint, if there is one.
            save_episodes: Whether to also store every turn and tool call.
        """
        with storage.acquire_directory(self.path, lambda: self._validate_fingerprint(fingerprint)):
            manifest = {"format": FORMAT_VERSION, "identity": fingerprint, "code": compute_code_fingerprint(config)}
            storage.write_manifest(self._manifest_path, manifest)
            storage.write_settings(self.path, config)
            predictions = self.read_predictions()
            for path in (self._failures_path, self._predictions_path):
                storage.truncate_lines(path)
            with (
                self._predictions_path.open("a", buffering=1) as predictions_file,
                self._failures_path.open("a", buffering=1) as failures_file,
            ):
                episode_directory = self.path / "episodes" if save_episodes else None
                writer = PredictionWriter(predictions, predictions_file, failures_file, episode_directory)
                try:
                    yield writer
                finally:
                    writer.flush_episodes()
                    self._rewrite_failures(predictions)

    def _read_manifest(self) -> dict[str, Any]:
        return storage.read_manifest(self._manifest_path, "an evaluation", FORMAT_VERSION)

    def _validate_fingerprint(self, fingerprint: Mapping[str, Any]) -> None:
        """Raise `UserError` unless the directory is empty or contains an evaluation with `fingerprint`."""
        if not self.exists():
            if not storage.is_empty_directory(self.path):
                raise UserError(f"{self.path} contains other files and is not an evaluation. Choose another directory.")
            return
        differing_keys = find_differing_keys(self.read_fingerprint(), fingerprint)
        if differing_keys:
            raise UserError(
                f"{self.path} contains predictions with a different {', '.join(differing_keys)}. "
                "Choose another directory."
            )

    def _rewrite_failures(self, predictions: SamplesByQuestion) -> None:
        """Rewrite `failures.jsonl` without the samples that have since succeeded."""
        lines = [
            _format_row(key, sample_index, prediction)
            for key, samples in predictions.items()
            for sample_index, prediction in samples.items()
            if prediction.error is not None
        ]
        write_text_atomically(self._failures_path, "".join(lines))


class PredictionWriter:
    """Append predictions to an evaluation directory, and track which samples are still missing.

    Args:
        predictions: The stored predictions. New predictions are added to this dict in place.
        episode_directory: Where to write full episodes, or None to discard them.
    """

    def __init__(
        self,
        predictions: SamplesByQuestion,
        predictions_file: TextIO,
        failures_file: TextIO,
        episode_directory: Path | None,
    ) -> None:
        self._predictions = predictions
        self._predictions_file = predictions_file
        self._failures_file = failures_file
        self._episode_directory = episode_directory
        self._buffered_groups: list[Group] = []
        self._keys_by_group_id: dict[int, QuestionKey] = {}

    def get_pending_requests(
        self, requests: Sequence[RolloutRequest]
    ) -> tuple[list[RolloutRequest], list[RolloutRequest]]:
        """Register `requests`, and return the incomplete ones with their scored episodes marked as skipped.

        Call this before `add_group` and `get_predictions`.

        Returns:
            The requests with an episode that was never attempted, and those whose remaining episodes all failed.
        """
        repeat_counts: Counter[tuple[str, str, tuple[str, ...], str]] = Counter()
        new_requests: list[RolloutRequest] = []
        retry_requests: list[RolloutRequest] = []
        for request in requests:
            task = request.task
            content = (task.source, task.question, task.answers, compute_input_digest(task))
            key = QuestionKey(*content, repeat_counts[content])
            repeat_counts[content] += 1
            self._keys_by_group_id[request.group_id] = key
            samples = self._predictions.get(key, {})
            scored_indices = frozenset(index for index, prediction in samples.items() if prediction.error is None)
            pending_request = replace(request, skipped_indices=scored_indices)
            if not pending_request.episode_indices:
                continue
            if samples.keys() >= set(pending_request.episode_indices):
                retry_requests.append(pending_request)
            else:
                new_requests.append(pending_request)
        return new_requests, retry_requests

    def add_group(self, request: RolloutRequest, group: Group) -> None:
        """Store the predictions of `group`, the result of `request`, and buffer its episodes if they are saved."""
        key = self._keys_by_group_id[request.group_id]
        samples = dict(zip(request.episode_indices, map(Prediction.from_episode, group.episodes), strict=True))
        self._predictions.setdefault(key, {}).update(samples)
        for sample_index, prediction in samples.items():
            file = self._predictions_file if prediction.error is None else self._failures_file
            file.write(_format_row(key, sample_index, prediction))
        if self._episode_directory:
            self._buffered_groups.append(group)
            if len(self._buffered_groups) * len(group.episodes) >= EPISODES_PER_FILE:
                self.flush_episodes()

    def get_predictions(self, requests: Iterable[RolloutRequest]) -> list[list[Prediction]]:
        """Return the predictions of each request, in sample order."""
        questions = []
        for request in requests:
            samples = self._predictions[self._keys_by_group_id[request.group_id]]
            questions.append([samples[index] for index in range(request.episode_count)])
        return questions

    def flush_episodes(self) -> None:
        """Write the buffered episodes to the next numbered Parquet file."""
        from marl.runs.episode_store import write_episodes

        if not (self._episode_directory and self._buffered_groups):
            return
        self._episode_directory.mkdir(exist_ok=True)
        last_index = max((int(path.stem) for path in self._episode_directory.glob("[0-9]*.parquet")), default=0)
        path = self._episode_directory / f"{last_index + 1:06}.parquet"
        write_episodes(path, ((group, None) for group in self._buffered_groups))
        self._buffered_groups = []


def _format_row(key: QuestionKey, sample_index: int, prediction: Prediction) -> str:
    """Serialize a prediction as a line of `predictions.jsonl` or `failures.jsonl`."""
    row = {
        "source": prediction.task.source,
        "id": prediction.task.id,
        "question": prediction.task.question,
        "answers": prediction.task.answers,
        "prediction": prediction.answer,
        "scores": prediction.scores,
        "error": prediction.error,
        "input_digest": key.input_digest,
        "repeat": key.repeat_index,
        "sample": sample_index,
        "counts": prediction.counts,
        "usage": prediction.usage,
        "notes": prediction.notes,
    }
    return json.dumps(row) + "\n"


def _parse_row(row: dict[str, Any]) -> tuple[QuestionKey, int, Prediction]:
    """Return the question key, the sample index and the prediction of a row that `_format_row` wrote."""
    task = Task(row["id"], row["question"], tuple(row["answers"]), row["source"])
    prediction = Prediction(
        task=task,
        answer=row["prediction"],
        scores=row["scores"],
        error=row["error"],
        counts=row["counts"],
        usage=row["usage"],
        notes=tuple(row["notes"]),
    )
    key = QuestionKey(task.source, task.question, task.answers, row.get("input_digest", ""), row["repeat"])
    return key, row["sample"], prediction
