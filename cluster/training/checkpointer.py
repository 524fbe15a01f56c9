"""Writes checkpoints in the background while training continues."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Any

from cluster.planning.plan import Plan
from cluster.training.learner_group import LearnerGroup
from marl.algorithms.schedules import compute_learning_rates
from marl.models.hub import copy_config_and_tokenizer
from marl.runs.run_directory import RunDirectory

TASK_SAMPLER_KEY = "ledger"
"""The key of `TaskSampler.state_dict()` in a checkpoint's state.json."""


class Checkpointer:
    """Saves a run's checkpoints, at most one at a time."""

    def __init__(self, plan: Plan, run: RunDirectory, learner_group: LearnerGroup) -> None:
        self._plan = plan
        self._run = run
        self._learner_group = learner_group
        self._last_attempted_step = run.get_checkpoint_step()
        self._last_save_time = time.monotonic()
        self._save_task: asyncio.Task[None] | None = None

    def is_due(self, step: int) -> bool:
        """Return whether `checkpoint.every` or `checkpoint.minutes` requires a checkpoint after `step`."""
        config = self._plan.config.checkpoint
        return step % config.every == 0 or time.monotonic() - self._last_save_time >= 60 * config.minutes

    async def start_save(self, step: int, task_sampler_state: dict[str, Any]) -> None:
        """Wait for the previous save, start saving `step`, and return once the ranks can train again."""
        if self._save_task:
            await self._save_task
        config = self._plan.config
        policies = self._get_policy_metadata()
        state = {
            "step": step,
            "dtype": self._plan.dtype,
            "policies": policies,
            TASK_SAMPLER_KEY: task_sampler_state,
            "seed": config.seed,
            "learning_rates": compute_learning_rates(config, step),
        }
        self._last_attempted_step = step  # It is set first, so that `save_and_wait` does not retry a failed save.
        with contextlib.ExitStack() as exit_stack:
            checkpoint = exit_stack.enter_context(
                self._run.create_checkpoint(state, config.checkpoint.keep, config.checkpoint.keep_every)
            )
            for name, policy in policies.items():
                model_directory = Path(self._plan.models[policy["model"]].directory)
                copy_config_and_tokenizer(model_directory, checkpoint.get_model_directory(name))
            await self._learner_group.start_save(checkpoint.shard_directory)
            self._last_save_time = time.monotonic()
            self._save_task = asyncio.create_task(self._commit_checkpoint(exit_stack.pop_all()))

    def raise_if_failed(self) -> None:
        """Raise the exception of the latest save, if it has failed."""
        if self._save_task and self._save_task.done():
            self._save_task.result()

    async def save_and_wait(self, step: int | None, task_sampler_state: dict[str, Any]) -> None:
        """Save `step` unless that was already attempted, and wait for the latest save.

        `step` is None if the learner's current state must not be saved.
        """
        if step is not None and step != self._last_attempted_step:
            await self.start_save(step, task_sampler_state)
        if self._save_task:
            await self._save_task

    async def _commit_checkpoint(self, exit_stack: contextlib.ExitStack) -> None:
        """Wait for the ranks' shards, then exit `create_checkpoint`, which commits the checkpoint or discards it."""
        with exit_stack:
            await self._learner_group.wait_for_save()
            await asyncio.to_thread(exit_stack.pop_all().close)  # Deleting an old checkpoint can be slow.

    def _get_policy_metadata(self) -> dict[str, dict[str, Any]]:
        """Return each trained policy's model and, for an adapter, its LoRA rank, alpha and targets."""
        adapters = {
            name: {"rank": spec.rank, "alpha": spec.alpha, "targets": spec.targets}
            for name, spec in self._plan.adapters.items()
        }
        return {
            name: {"model": policy.model} | adapters.get(name, {})
            for name, policy in self._plan.config.local_policies.items()
            if policy.is_trainable
        }
