"""The Ray actor between the rollout workers and the learner ranks. It holds a run's groups, so the driver need not."""

import gc
import pickle
from collections.abc import Collection, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import ray

from learners.model_scorer import LearnerModelScorer, ScoringRequest
from learners.packer import PackedBatch, Packer, RankScores
from marl.algorithms.batch_builder import BatchBuilder
from marl.algorithms.distillation import evaluate_teacher_kl
from marl.config import Config
from marl.evaluation.episode_metrics import Prediction, compute_evaluation_metrics, compute_group_metrics
from marl.records import FloatArray, Group, Metrics, Turn
from marl.rollout.factory import validate_team
from marl.runs.episode_store import write_episodes
from marl.runs.run_directory import RunDirectory
from marl.runs.storage import translate_disk_full_error
from marl.system.logs import redirect_output

CONCURRENCY_GROUPS = {"groups": 1, "health": 1}
"""The thread counts for methods that must respond while the actor's main thread packs or writes."""
EVALUATION_STEP = 0
"""The `RolloutRequest.step` of an evaluation's groups."""

JobId = tuple[Literal["train", "eval"], int]
"""The kind of a job, and its step."""
GroupSelection = Sequence[tuple[int, bytes, str | None]]
"""For each group: its id, its attempt id, and the reason why it was dropped or None."""
Outcomes = list[tuple[Group, str | None]]


class BatchActor:
    """Receives scored groups, and computes their advantages, packs, metrics and episode files.

    A job that needs one of the learner's models returns a `ScoringRequest`, and continues in `resume_job`.
    """

    def __init__(self, log_path: Path | None) -> None:
        redirect_output(log_path)
        gc.set_threshold(100_000)  # At the default threshold, garbage collection repeatedly scans the stored turns.
        self._attempts: dict[tuple[int, int], dict[bytes, Group]] = {}
        """By step and group id, and then by attempt id."""
        self._suspended_jobs: dict[JobId, Coroutine[ScoringRequest, Any, Any]] = {}
        self._unwritten_steps: dict[int, tuple[Outcomes, dict[Turn, float], Metrics]] = {}
        """The groups, mean advantages and algorithm metrics of each step that has been packed."""

    def initialize(
        self,
        config: Config,
        run: RunDirectory,
        packer: Packer,
        model_directories: Mapping[str, str],
        roles_with_other_tokenizer: Collection[str],
    ) -> None:
        """Create the algorithm, which imports a user's advantage function."""
        self._config = config
        self._run = run
        self._packer = packer
        self._models = LearnerModelScorer(config, packer, model_directories, roles_with_other_tokenizer)
        self._batch_builder = BatchBuilder(config, self._models)
        gc.freeze()

    @ray.method(concurrency_group="groups")
    def add_group(self, step: int, group_id: int, attempt_id: bytes, data: bytes) -> None:
        """Store the pickled group in `data`. A group that is retried after a worker's failure may arrive twice."""
        try:
            group = pickle.loads(data)
        except ModuleNotFoundError:  # A task's metadata or a tool call holds an instance of a user's class.
            validate_team(self._config)  # It imports the same files as a rollout worker.
            group = pickle.loads(data)
        self._attempts.setdefault((step, group_id), {})[attempt_id] = group

    def start_job(self, job_id: JobId, selection: GroupSelection) -> ScoringRequest | PackedBatch | Metrics:
        """Start to pack a training step, or to compute an evaluation's metrics and write its episodes."""
        kind, step = job_id
        if kind == "train":
            self._suspended_jobs[job_id] = self._build_batch(step, self._pop_groups(step, selection))
        else:
            self._suspended_jobs[job_id] = self._complete_evaluation(step, self._pop_groups(EVALUATION_STEP, selection))
        return self._advance_job(job_id, None)

    def resume_job(self, job_id: JobId, *rank_scores: list[FloatArray]) -> ScoringRequest | PackedBatch | Metrics:
        """Continue a job with each rank's result for its `ScoringRequest`."""
        return self._advance_job(job_id, rank_scores)

    def complete_step(self, step: int) -> Metrics:
        """Write and release the episodes of a packed `step`, and return their metrics and the algorithm's."""
        outcomes, advantages, algorithm_metrics = self._unwritten_steps.pop(step)
        self._write_episodes("train", step, outcomes, advantages)
        return {
            **compute_group_metrics([group for group, _ in outcomes], step),
            **algorithm_metrics,
            "dropped_groups": sum(drop_reason is not None for _, drop_reason in outcomes),
        }

    @ray.method(concurrency_group="health")
    def check_health(self) -> None:
        """Return immediately. The caller detects an unresponsive actor by a timeout."""

    def _pop_groups(self, step: int, selection: GroupSelection) -> Outcomes:
        """Return the selected attempt of each group, and discard its other attempts."""
        return [
            (self._attempts.pop((step, group_id))[attempt_id], drop_reason)
            for group_id, attempt_id, drop_reason in selection
        ]

    def _advance_job(self, job_id: JobId, rank_scores: RankScores | None) -> Any:
        """Run a job until it needs scores or returns."""
        coroutine = self._suspended_jobs.pop(job_id)
        try:
            request = coroutine.send(rank_scores)
        except StopIteration as completion:
            return completion.value
        self._suspended_jobs[job_id] = coroutine
        return request

    async def _build_batch(self, step: int, outcomes: Outcomes) -> PackedBatch:
        selected_groups = [group for group, drop_reason in outcomes if not drop_reason]
        batch = await self._batch_builder.build_training_batch(selected_groups, step)
        self._unwritten_steps[step] = (outcomes, batch.advantages, batch.metrics)
        return self._packer.pack_minibatches(batch.minibatches)

    async def _complete_evaluation(self, step: int, outcomes: Outcomes) -> Metrics:
        groups = [group for group, _ in outcomes]
        predictions = [[Prediction.from_episode(episode) for episode in group.episodes] for group in groups]
        metrics = compute_evaluation_metrics(predictions, self._config.eval.pass_mark)
        metrics |= await evaluate_teacher_kl(groups, self._config, self._models)
        self._write_episodes("eval", step, outcomes, {})
        return metrics

    def _write_episodes(self, kind: str, step: int, outcomes: Outcomes, advantages: Mapping[Turn, float]) -> None:
        with translate_disk_full_error(self._run.path):
            write_episodes(self._run.get_episodes_path(kind, step), outcomes, advantages)
