"""Runs training, evaluation and single questions for a validated plan, and releases the cluster afterwards."""

import contextlib
import functools
from collections.abc import Awaitable, Callable

from actors.workflow_loop import WorkflowLoop, run_on_loop
from cluster.planning.placement import GpuAllocation
from cluster.planning.plan import Plan
from cluster.planning.summary import format_plan
from cluster.rollout.manager import RolloutManager
from cluster.runtime.connection import connect_to_ray, get_cluster_address
from cluster.runtime.failures import MAX_CONSECUTIVE_FAILURES, RestartLimiter, translate_ray_errors
from cluster.runtime.launcher import ActorLauncher
from cluster.runtime.task_group import run_in_background
from marl.errors import UserError
from marl.plugins.workflows import import_refinement_wrapper
from marl.records import Episode, Group, Task
from marl.reporting.console import Console, logger
from marl.reporting.driver_log import open_driver_log
from marl.rollout.factory import create_runner
from marl.rollout.runner import RolloutRequest
from marl.rollout.tool_setup import create_tool_executor
from marl.runs.run_directory import RunDirectory
from marl.runs.status import track_status
from marl.system.event_loop import run_blocking


def train_team(plan: Plan, run: RunDirectory, console: Console) -> None:
    """Train to the last step, and restart from the last checkpoint whenever a learner rank fails.

    The caller must hold the lock of `run`.
    """
    # Imported here because the learner takes a second to import.
    from cluster.training.driver import run_training
    from cluster.training.learner_group import LearnerFailedError

    with (
        open_driver_log(run.log_directory, plan.config, console),
        track_status(run),
        connect_to_ray(plan.config.cluster, plan.placement.max_gpu_count),
        translate_ray_errors(run.log_directory),
    ):
        logger.debug("Training from step %d with this plan:\n%s", run.get_checkpoint_step(), format_plan(plan))
        for change in run.setting_changes:
            logger.debug("%s.", change)
        if code_change := run.read_code_history().describe_last_change():
            logger.debug("%s", code_change)
        restart_limiter = RestartLimiter(run.get_checkpoint_step)
        while True:
            try:
                return run_blocking(run_training(plan, run, console))
            except LearnerFailedError as error:
                if restart_limiter.record_failure():
                    raise UserError(
                        f"{error} The learner has failed {MAX_CONSECUTIVE_FAILURES} times since the last checkpoint. "
                        f"See its log in {run.log_directory}."
                    ) from None
                logger.warning("%s Starting again from step %d.", error, run.get_checkpoint_step())
                run.verify_weights()
                run.restart()


def answer_question(plan: Plan, task: Task, is_scored: bool) -> Episode:
    """Run one episode on `task`. Ray is used only if the engines or `cluster.address` require it."""
    config = plan.config
    request = RolloutRequest(
        0,
        task,
        1,
        config.seed,
        config.eval.temperature,
        is_scored=is_scored,
        allow_checks=config.eval.checks,
        wrapper=import_refinement_wrapper()(config.refine),
        top_p=config.eval.top_p,
        top_k=config.eval.top_k,
    )
    has_cpu_engines = plan.engine_kind == "transformers" and not plan.placement.gpu_count
    if (has_cpu_engines or not plan.placement.engines) and not get_cluster_address(config.cluster):
        group = run_blocking(_run_group_in_process(plan, request))
    else:
        group = run_with_rollout_manager(plan, lambda manager: manager.generate_group(request))
    return group.episodes[0]


def run_with_rollout_manager[T](plan: Plan, use_manager: Callable[[RolloutManager], Awaitable[T]]) -> T:
    """Start the pools of `plan` with weights from disk, and return the result of `use_manager`."""

    async def run_pools() -> T:
        launcher = ActorLauncher(plan.config.cluster, plan.placement, plan.cpu_process_count, None)
        with contextlib.closing(launcher):
            await launcher.wait_for_resources()
            manager = RolloutManager(launcher, plan, None)
            async with run_in_background(*manager.get_background_coroutines()):
                await manager.wait_until_ready()
                return await use_manager(manager)

    with (
        Console(plan.quiet).activate(),
        connect_to_ray(plan.config.cluster, plan.placement.max_gpu_count),
        translate_ray_errors(None),
    ):
        return run_blocking(run_pools())


async def _run_group_in_process(plan: Plan, request: RolloutRequest) -> Group:
    """Run `request` without Ray, whose startup takes many times as long as one episode on a small model."""
    config = plan.config
    async with contextlib.AsyncExitStack() as stack:
        engines_by_spec = {}
        pools = {}
        for pool in config.role_pools.values():
            # Imported here so that a team with only endpoints does not load torch.
            from actors.engines.hf.engine import TransformersEngine

            _, spec = plan.build_engine_spec(pool, GpuAllocation(), training=False)
            spec_key = repr(spec)
            if spec_key not in engines_by_spec:
                engines_by_spec[spec_key] = TransformersEngine(spec)
                stack.push_async_callback(engines_by_spec[spec_key].close)
            pools[pool] = engines_by_spec[spec_key].generate
        executor = stack.enter_context(contextlib.closing(create_tool_executor(config, plan.index_directory)))

        async def run_group() -> Group:
            runner = create_runner(config, plan.chat_tokenizers, pools, executor.specs, executor.call)
            return await runner.run_group(request)

        return await run_on_loop(_get_workflow_loop(), run_group())


@functools.cache
def _get_workflow_loop() -> WorkflowLoop:
    """Return this process's loop for workflows. It has no watchdog, so a workflow may stop at a breakpoint."""
    return WorkflowLoop()
