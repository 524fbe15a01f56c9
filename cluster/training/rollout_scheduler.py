"""Schedules the rollouts of future training steps, as far ahead as `train.max_staleness` allows."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from marl.config.training import TrainConfig
from marl.data.task_sampler import TaskSampler
from marl.records import GroupSummary
from marl.rollout.runner import RolloutRequest


@dataclass(frozen=True)
class RolloutBatch:
    """The groups that were generated for one training step."""

    outcomes: list[tuple[GroupSummary, str | None]]
    """Each group with the reason why it was dropped, or with None if it is selected for training."""

    @property
    def groups(self) -> list[GroupSummary]:
        return [group for group, _ in self.outcomes]


class RolloutScheduler:
    """Generates the rollout batch of each step. A group is assigned to its step when it starts.

    This bounds staleness without dropping slow groups, which would bias training toward short episodes. While one step
    waits for its slowest group, the engines work on the next step.
    """

    def __init__(
        self,
        task_sampler: TaskSampler,
        generate_group: Callable[[RolloutRequest], Awaitable[GroupSummary]],
        on_batch: Callable[[int, RolloutBatch], None],
        config: TrainConfig,
        seed: int,
        completed_step: int,
    ) -> None:
        """`on_batch` is called with a step and its batch, as soon as all of the batch's groups are complete."""
        self._task_sampler = task_sampler
        self._generate_group = generate_group
        self._on_batch = on_batch
        self._config = config
        self._seed = seed
        self._last_scheduled_step = completed_step
        self._batch_tasks: dict[int, asyncio.Task[RolloutBatch]] = {}

    def schedule_steps(self, engine_step: int) -> None:
        """Start the rollouts that are allowed now that every engine holds the weights of `engine_step`."""
        last_allowed_step = min(engine_step + 1 + self._config.max_staleness, self._config.steps)
        for step in range(self._last_scheduled_step + 1, last_allowed_step + 1):
            self._batch_tasks[step] = asyncio.create_task(self._generate_batch(step))
            self._last_scheduled_step = step

    def has_started(self, step: int) -> bool:
        """Return whether the rollouts of `step` have been scheduled."""
        return step <= self._last_scheduled_step

    def get_batch(self, step: int) -> asyncio.Task[RolloutBatch]:
        """Return the task that generates the batch of a scheduled `step`, and release the previous step's batch."""
        self._batch_tasks.pop(step - 1, None)
        return self._batch_tasks[step]

    async def close(self) -> None:
        """Cancel all rollouts, and wait until they have stopped."""
        for task in self._batch_tasks.values():
            task.cancel()
        await asyncio.gather(*self._batch_tasks.values(), return_exceptions=True)

    async def _generate_batch(self, step: int) -> RolloutBatch:
        """Generate `train.questions` groups, and replace up to `train.max_replacements` that have no variance."""
        config = self._config
        groups: list[GroupSummary] = []
        remaining_replacements = config.max_replacements

        async def fill_slot() -> None:
            nonlocal remaining_replacements
            while True:
                group_id, task = self._task_sampler.sample_task()
                request = RolloutRequest(group_id, task, config.episodes, self._seed, step=step)
                group = await self._generate_group(request)
                groups.append(group)
                if not remaining_replacements or group.has_reward_variance:
                    return
                remaining_replacements -= 1

        await asyncio.gather(*(fill_slot() for _ in range(config.questions)))
        groups.sort(key=lambda group: group.group_id)
        # Dropping the lowest group ids, whatever the completion order was, makes the run reproducible.
        replaced_count = len(groups) - config.questions
        replaced_groups = [group for group in groups if not group.has_reward_variance][:replaced_count]
        drop_reasons = dict.fromkeys(replaced_groups, "no variance")
        drop_reasons |= {group: "every episode failed" for group in groups if not group.scored_episodes}
        batch = RolloutBatch([(group, drop_reasons.get(group)) for group in groups])
        self._on_batch(step, batch)
        return batch
