"""The training loop. Rollouts run ahead of it by up to `train.max_staleness` versions, and 0 makes it synchronous."""

import asyncio
import time
from collections.abc import Callable

from cluster.planning.plan import Plan
from cluster.rollout.evaluation import generate_evaluation_groups
from cluster.rollout.manager import RolloutManager
from cluster.runtime.task_group import shield_from_cancellation
from cluster.training.batch_client import BatchClient
from cluster.training.batch_source import BatchSource
from cluster.training.checkpointer import Checkpointer
from cluster.training.conversation_source import ConversationSource, evaluate_loss
from cluster.training.learner_group import LearnerGroup
from cluster.training.monitor import TrainingMonitor
from cluster.training.rollout_source import RolloutSource
from cluster.training.weight_sync import WeightSync
from marl.algorithms.schedules import compute_learning_rate, compute_learning_rates
from marl.errors import UserError
from marl.records import Metrics
from marl.reporting.console import Console, format_scores
from marl.runs.best_checkpoint import update_best_checkpoint
from marl.runs.run_directory import RunDirectory


class TrainingLoop:
    """Alternates between rollouts, training steps and weight updates, with periodic checkpoints and evaluations."""

    def __init__(
        self,
        plan: Plan,
        run: RunDirectory,
        rollout_manager: RolloutManager,
        learner_group: LearnerGroup,
        batch_client: BatchClient | None,
        weight_sync: WeightSync,
        console: Console,
        record_metrics: Callable[[Metrics], None],
    ) -> None:
        """`batch_client` is None if the run has no rollouts."""
        config = plan.config
        self._config = config
        self._plan = plan
        self._run = run
        self._rollout_manager = rollout_manager
        self._learner_group = learner_group
        self._batch_client = batch_client
        self._weight_sync = weight_sync
        self._time_sharing = learner_group.time_sharing
        self._console = console
        self._record_metrics = record_metrics
        self._completed_step = run.get_checkpoint_step()
        self._checkpointer = Checkpointer(plan, run, learner_group)
        self._monitor = TrainingMonitor(config.algorithm_requirements.needs_group_variance and not config.role_teachers)
        self._source: BatchSource
        if plan.dataset:
            self._source = ConversationSource(plan.dataset, config, learner_group)
        else:
            assert batch_client
            self._source = RolloutSource(plan, run, rollout_manager, batch_client, self._monitor)
        self._evaluated_steps = set(run.read_evaluations())
        self._weight_push: asyncio.Task[Metrics] | None = None
        self._is_checkpointable = True
        """Whether the learner holds the weights of `_completed_step`, and that step passed its checks."""

    async def train(self) -> None:
        """Train up to `train.steps`. On any exit, save a checkpoint if the learner's state is consistent."""
        await self._update_best_checkpoint()  # The previous process may have stopped right after an evaluation.
        with self._console.show_progress("Starting"):
            await self._learner_group.wait_until_ready()
            async with self._time_sharing.request_engine_phase():
                await self._rollout_manager.wait_until_ready()
            if self._batch_client:
                await self._batch_client.wait_until_ready()
            await self._learner_group.measure_peak_flops()
        self._source.schedule_steps(self._completed_step)
        try:
            with self._console.show_progress("Training", self._config.train.steps) as set_progress:
                await self._evaluate_if_due()
                while self._completed_step < self._config.train.steps:
                    set_progress(self._completed_step)
                    step = self._completed_step + 1
                    start_time = time.perf_counter()
                    if not self._source.has_started(step):
                        await self._wait_for_weight_push()
                    async with self._time_sharing.request_engine_phase():
                        await self._source.wait_for_data(step)
                    await shield_from_cancellation(self._train_step(step, start_time))
                    await self._save_checkpoint_if_due()
                    await self._evaluate_if_due()
        finally:
            if self._weight_push:
                self._weight_push.cancel()
            await self._source.close()
            final_step = self._completed_step if self._is_checkpointable else None
            await shield_from_cancellation(self._checkpointer.save_and_wait(final_step, self._source.state_dict()))

    async def _train_step(self, step: int, start_time: float) -> None:
        """Train on the data of `step`, start pushing the new weights to the engines, and record the step's metrics."""
        self._checkpointer.raise_if_failed()
        self._run.validate_ownership()
        wait_seconds = time.perf_counter() - start_time
        batch = await self._source.get_packed_batch(step)
        pack_seconds = time.perf_counter() - start_time - wait_seconds
        self._is_checkpointable = False
        learning_rates = compute_learning_rates(self._config, step)
        async with self._time_sharing.hold_learner_phase():  # Here, so that time/learn excludes the switch.
            learner_metrics = await self._learner_group.train_step(batch, learning_rates)
        previous_push_metrics = await self._wait_for_weight_push()
        self._weight_push = asyncio.create_task(self._push_weights(step))

        metrics = {
            "step": step,
            **await self._source.complete_metrics(step, learner_metrics),
            "lr": compute_learning_rate(self._config.train, step),
            **previous_push_metrics,
            **self._time_sharing.pop_metrics(),
            "time/wait": wait_seconds,
            "time/pack": pack_seconds,
            "seconds": time.perf_counter() - start_time,
        }
        if "tokens/sampled" in metrics:
            metrics["tokens/sampled_per_second"] = metrics["tokens/sampled"] / metrics["seconds"]
        self._record_metrics(metrics)
        self._console.report_step(metrics, self._config.train.steps)
        await self._check_logprob_gap(metrics)

        self._source.mark_completed(step)
        self._completed_step = step
        self._is_checkpointable = True
        if warning := self._monitor.check_step(metrics):
            self._console.info(warning)

    async def _push_weights(self, step: int) -> Metrics:
        """Load the weights of `step` into every engine, then start the rollouts that were waiting for them."""
        metrics = await self._weight_sync.push_weights(step)
        self._source.schedule_steps(step)
        return metrics

    async def _wait_for_weight_push(self) -> Metrics:
        """Wait for the latest weight push, if there is one, and return its metrics."""
        return await asyncio.shield(self._weight_push) if self._weight_push else {}

    async def _check_logprob_gap(self, metrics: Metrics) -> None:
        """Raise UserError if `logprob_gap` exceeds the tolerance, unless stale samples explain it.

        Staleness is accepted as the explanation only after every engine has been verified against the learner.
        """
        gap = metrics.get("logprob_gap") or 0
        tolerance = self._weight_sync.tolerance
        if gap <= tolerance:
            return
        await self._wait_for_weight_push()
        await self._weight_sync.verify_engines()
        if not metrics["staleness/max"]:
            raise UserError(
                f"logprob_gap is {gap:.3g} at step {metrics['step']}, above the rounding tolerance of {tolerance}. "
                "The samples were on-policy and the weights match, so the engine does not sample from the model's "
                "distribution at the requested temperature. Check engine.args."
            )

    async def _save_checkpoint_if_due(self) -> None:
        # An evaluation can take longer than a step. Saving first means that a run killed during one repeats no step.
        if self._checkpointer.is_due(self._completed_step) or self._is_evaluation_due():
            sampler_state = self._source.state_dict()
            await shield_from_cancellation(self._checkpointer.start_save(self._completed_step, sampler_state))

    def _is_evaluation_due(self) -> bool:
        step = self._completed_step
        is_scheduled = step % self._config.eval.every == 0 or step >= self._config.train.steps
        return is_scheduled and step not in self._evaluated_steps and self._plan.has_evaluation

    async def _evaluate_if_due(self) -> None:
        if not self._is_evaluation_due():
            return
        step = self._completed_step
        await self._wait_for_weight_push()
        if self._plan.dataset and self._plan.dataset.eval_conversations:
            metrics = await evaluate_loss(self._plan.dataset, self._config, self._learner_group)
        else:
            assert self._batch_client
            start_time = time.perf_counter()
            async with self._time_sharing.request_engine_phase():
                groups = await generate_evaluation_groups(self._plan, self._rollout_manager, self._console)
            self._rollout_manager.trim_engine_memory()  # An evaluation can fill far more of the caches than a step.
            metrics = await self._batch_client.complete_evaluation(step, groups)
            metrics["eval/seconds"] = time.perf_counter() - start_time
        self._record_metrics({"step": step} | metrics)
        self._console.info(f"evaluation at step {step}: {format_scores(metrics)}")
        await self._update_best_checkpoint()

    async def _update_best_checkpoint(self) -> None:
        if self._config.checkpoint.keep_best:
            await shield_from_cancellation(self._checkpointer.save_and_wait(None, {}))
            await asyncio.to_thread(update_best_checkpoint, self._run, self._config.checkpoint)
