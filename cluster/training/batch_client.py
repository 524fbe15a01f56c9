"""The driver's client for the batch actor. Only group ids, object references and metrics pass through it."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

import ray

from cluster.planning.plan import Plan
from cluster.runtime.failures import ACTOR_ERRORS, format_actor_failure
from cluster.runtime.launcher import ActorLauncher
from cluster.runtime.supervisor import STARTUP_TIMEOUT_MULTIPLIER, get_health_check_interval
from cluster.training.learner_group import LearnerFailedError, LearnerGroup
from learners.batch_actor import CONCURRENCY_GROUPS, BatchActor, JobId
from learners.model_scorer import ScoringRequest
from learners.packer import PackedBatch
from marl.records import GroupSummary, Metrics
from marl.runs.run_directory import RunDirectory

SummaryOutcomes = Iterable[tuple[GroupSummary, str | None]]
"""Each group with the reason why it was dropped, or None."""


class BatchClient:
    """Starts, monitors and calls the `BatchActor`, and relays its scoring requests to the learner."""

    def __init__(self, launcher: ActorLauncher, plan: Plan, run: RunDirectory, learner_group: LearnerGroup) -> None:
        self._launcher = launcher
        self._plan = plan
        self._run = run
        self._learner_group = learner_group
        # The driver's node has the run directory and the tokenizers, and losing it ends the run in any case.
        self._actor = launcher.create_actor_on_node(
            ray.get_runtime_context().get_node_id(), BatchActor, "batches", concurrency_groups=CONCURRENCY_GROUPS
        )
        self.handle = self._actor.handle
        self._ready = asyncio.Event()
        self._jobs: dict[JobId, asyncio.Task[Any]] = {}
        """For each job whose result has not been requested, the first response of the actor."""
        self._writes: dict[int, asyncio.Task[Metrics]] = {}

    async def run(self) -> None:
        """Initialize the actor and monitor it. If it fails, its groups are lost, so raise LearnerFailedError."""
        plan = self._plan
        config = plan.config.cluster
        await self._learner_group.wait_until_ready()
        initialization = self.handle.initialize.remote(
            plan.config,
            self._run,
            self._learner_group.packer,
            {name: model.directory for name, model in plan.models.items()},
            plan.get_roles_with_other_tokenizer(),
        )
        await self._wait_for_result(asyncio.wait_for(initialization, STARTUP_TIMEOUT_MULTIPLIER * config.hang))
        self._ready.set()
        while True:
            await asyncio.sleep(get_health_check_interval(config))
            await self._wait_for_result(asyncio.wait_for(self.handle.check_health.remote(), config.hang))

    async def wait_until_ready(self) -> None:
        await self._ready.wait()

    def start_packing(self, step: int, outcomes: SummaryOutcomes) -> None:
        """Start to build the packs of `step`. The learner may still be training on an earlier step."""
        self._start_job(("train", step), outcomes)

    async def get_packed_batch(self, step: int) -> PackedBatch:
        """Return the result of `start_packing`. The learner must have the weights from the start of `step`."""
        return await self._finish_job(("train", step))

    def start_writing(self, step: int) -> None:
        """Start to write the episodes of a packed `step`."""
        self._writes[step] = asyncio.create_task(self._wait_for_result(self.handle.complete_step.remote(step)))

    async def get_step_metrics(self, step: int) -> Metrics:
        """Wait for the write of `start_writing`, and return the metrics of the step's episodes and of the algorithm."""
        return await self._writes.pop(step)

    async def complete_evaluation(self, step: int, groups: Sequence[GroupSummary]) -> Metrics:
        """Write the episodes of the evaluation at `step`, and return their metrics."""
        self._start_job(("eval", step), ((group, None) for group in groups))
        return await self._finish_job(("eval", step))

    async def cancel_jobs(self) -> None:
        """Discard the results and errors that have not been requested."""
        tasks = [*self._jobs.values(), *self._writes.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start_job(self, job_id: JobId, outcomes: SummaryOutcomes) -> None:
        selection = [(group.group_id, group.attempt_id, drop_reason) for group, drop_reason in outcomes]
        self._jobs[job_id] = asyncio.create_task(self._wait_for_result(self.handle.start_job.remote(job_id, selection)))

    async def _finish_job(self, job_id: JobId) -> Any:
        """Serve the job's scoring requests, and return its result."""
        response = await self._jobs.pop(job_id)
        while isinstance(response, ScoringRequest):
            score_references = await self._learner_group.score_packs(response)
            response = await self._wait_for_result(self.handle.resume_job.remote(job_id, *score_references))
        return response

    async def _wait_for_result(self, call: Awaitable[Any]) -> Any:
        """Return the result of a remote call. Raise LearnerFailedError if the actor has died or is unresponsive."""
        try:
            return await call
        except ray.exceptions.RayTaskError:
            raise
        except ACTOR_ERRORS as error:
            self._launcher.kill_actor(self._actor)  # This ends the other calls to an unresponsive actor.
            reason = format_actor_failure(error, self._launcher.config.hang)
            raise LearnerFailedError(f"Actor {self._actor.name} failed. {reason}") from None
