"""Generates and scores the episodes of an evaluation."""

import math
from collections.abc import Awaitable, Callable, Sequence

from cluster.planning.plan import Plan
from cluster.rollout.manager import RolloutManager
from marl.data.tasks.exclusion import is_excluded
from marl.errors import UserError
from marl.plugins.workflows import import_refinement_wrapper
from marl.records import Group, GroupSummary
from marl.reporting.console import Console
from marl.rollout.runner import RolloutRequest
from marl.system.concurrency import gather_or_cancel

MAX_CONSECUTIVE_FAILED_GROUPS = 256
"""An evaluation stops after this many consecutive groups in which every episode failed."""


async def generate_evaluation_groups(plan: Plan, manager: RolloutManager, console: Console) -> list[GroupSummary]:
    """Run `plan.eval_tasks` in a training run, and return the summary of each task's group, in task order."""
    eval_config = plan.config.eval
    wrapper = import_refinement_wrapper()(plan.config.refine)  # The workers' own wrapper samples for training.
    requests = [
        RolloutRequest(
            group_id,
            task,
            eval_config.samples,
            plan.config.seed,
            eval_config.temperature,
            allow_checks=eval_config.checks,
            wrapper=wrapper,
            top_p=eval_config.top_p,
            top_k=eval_config.top_k,
        )
        for group_id, task in enumerate(plan.eval_tasks)
        if not is_excluded(task, plan.config.data.exclude)
    ]
    groups_by_id: dict[int, GroupSummary] = {}

    def store_group(request: RolloutRequest, group: GroupSummary) -> None:
        groups_by_id[request.group_id] = group

    await generate_groups(manager.generate_stored_group, manager.episode_capacity, requests, store_group, console)
    groups = [groups_by_id[request.group_id] for request in requests]
    if not any(group.scored_episodes for group in groups):
        raise UserError(f"Every episode of the evaluation failed. {groups[-1].episodes[0].error}")
    return groups


async def generate_groups[G: Group](
    generate_group: Callable[[RolloutRequest], Awaitable[G]],
    episode_capacity: int,
    requests: Sequence[RolloutRequest],
    on_group: Callable[[RolloutRequest, G], None],
    console: Console,
    ignore_failures: bool = False,
) -> None:
    """Run `requests` with `episode_capacity` episodes at a time, and call `on_group` for each group as it finishes.

    Raise UserError after `MAX_CONSECUTIVE_FAILED_GROUPS` failed groups, unless `ignore_failures` is set.
    """
    pending_requests = iter(requests)
    completed_count = 0
    consecutive_failure_count = 0

    async def process_requests(set_progress: Callable[[int], None]) -> None:
        nonlocal completed_count, consecutive_failure_count
        for request in pending_requests:
            group = await generate_group(request)
            on_group(request, group)
            completed_count += 1
            consecutive_failure_count = 0 if group.scored_episodes else consecutive_failure_count + 1
            set_progress(completed_count)
            if consecutive_failure_count >= MAX_CONSECUTIVE_FAILED_GROUPS and not ignore_failures:
                raise UserError(f"{consecutive_failure_count} questions in a row failed. {group.episodes[0].error}")

    group_size = max((len(request.episode_indices) for request in requests), default=1)
    concurrency = min(len(requests), math.ceil(episode_capacity / group_size))
    with console.show_progress("Questions", len(requests)) as set_progress:
        await gather_or_cancel(process_requests(set_progress) for _ in range(concurrency))
