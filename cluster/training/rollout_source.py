"""The data of RL: groups of episodes, which the batch actor turns into packs."""

from typing import Any

from cluster.planning.plan import Plan
from cluster.rollout.manager import RolloutManager
from cluster.training.batch_client import BatchClient
from cluster.training.checkpointer import TASK_SAMPLER_KEY
from cluster.training.monitor import TrainingMonitor
from cluster.training.rollout_scheduler import RolloutBatch, RolloutScheduler
from learners.packer import PackedBatch
from marl.data.task_sampler import TaskSampler
from marl.records import Metrics
from marl.runs.run_directory import RunDirectory


class RolloutSource:
    """The `BatchSource` of `marl train`. A step is packed as soon as its groups are complete."""

    _rollouts: RolloutBatch
    """The groups of the current step."""

    def __init__(
        self,
        plan: Plan,
        run: RunDirectory,
        rollout_manager: RolloutManager,
        batch_client: BatchClient,
        monitor: TrainingMonitor,
    ) -> None:
        config = plan.config
        completed_step = run.get_checkpoint_step()
        sampler_state = run.get_latest_checkpoint().read_state()[TASK_SAMPLER_KEY] if completed_step else None
        self._batch_client = batch_client
        self._monitor = monitor
        self._task_sampler = TaskSampler(
            plan.train_tasks, config.seed, sampler_state, config.data.weights, config.data.exclude
        )
        self._scheduler = RolloutScheduler(
            self._task_sampler,
            rollout_manager.generate_stored_group,
            lambda step, rollouts: batch_client.start_packing(step, rollouts.outcomes),
            config.train,
            config.seed,
            completed_step,
        )

    def schedule_steps(self, engine_step: int) -> None:
        self._scheduler.schedule_steps(engine_step)

    def has_started(self, step: int) -> bool:
        return self._scheduler.has_started(step)

    async def wait_for_data(self, step: int) -> None:
        self._rollouts = await self._scheduler.get_batch(step)
        self._monitor.check_episodes(self._rollouts.groups)

    async def get_packed_batch(self, step: int) -> PackedBatch:
        """Return the packs of `step`, and start writing its episodes."""
        batch = await self._batch_client.get_packed_batch(step)
        self._batch_client.start_writing(step)
        return batch

    async def complete_metrics(self, step: int, learner_metrics: Metrics) -> Metrics:
        return await self._batch_client.get_step_metrics(step) | learner_metrics

    def mark_completed(self, step: int) -> None:
        self._task_sampler.mark_completed(group.group_id for group in self._rollouts.groups)

    def state_dict(self) -> dict[str, Any]:
        return self._task_sampler.state_dict()

    async def close(self) -> None:
        await self._scheduler.close()
        await self._batch_client.cancel_jobs()
