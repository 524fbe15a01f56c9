"""Creates and connects the components of a training run."""

import asyncio
import contextlib
import time

from cluster.planning.plan import Plan
from cluster.rollout.manager import RolloutManager
from cluster.runtime.launcher import ActorLauncher
from cluster.runtime.supervisor import get_status_interval
from cluster.runtime.task_group import run_in_background
from cluster.training.batch_client import BatchClient
from cluster.training.learner_group import LearnerGroup
from cluster.training.loop import TrainingLoop
from cluster.training.prometheus import PrometheusExporter
from cluster.training.weight_sync import WeightSync
from marl.records import Metrics, Version
from marl.reporting.console import Console
from marl.reporting.trackers import open_trackers
from marl.runs.run_directory import RunDirectory
from marl.runs.status import HEARTBEAT_SECONDS, read_pool_size_overrides, write_status


async def run_training(plan: Plan, run: RunDirectory, console: Console) -> None:
    """Train from the latest checkpoint to `train.steps`. Raise LearnerFailedError if the run must restart."""
    launcher = ActorLauncher(plan.config.cluster, plan.placement, plan.cpu_process_count, run.log_directory)
    with contextlib.closing(launcher), open_trackers(plan.config, run.path) as log_to_trackers:
        exporter = PrometheusExporter(run.path.name)
        learner_group = LearnerGroup(launcher, plan, run)
        weight_sync = WeightSync(launcher, plan, learner_group, Version(run.restart_count, run.get_checkpoint_step()))
        batch_client = BatchClient(launcher, plan, run, learner_group) if plan.has_rollouts else None
        rollout_manager = RolloutManager(launcher, plan, weight_sync, batch_client.handle if batch_client else None)

        def record_metrics(metrics: Metrics) -> None:
            run.append_metrics(metrics)
            log_to_trackers(metrics)
            exporter.export_metrics(metrics)

        async def report_status_periodically() -> None:
            """Publish the status for `marl status` and Prometheus, and apply the pool sizes set by `marl scale`."""
            written_status = None
            write_time = 0.0
            while True:
                pools = rollout_manager.get_pool_status()
                for name, pool in pools.items():
                    ready_count = sum(replica["state"] == "ready" for replica in pool["members"])
                    load = sum(replica["load"] for replica in pool["members"])
                    exporter.export_pool_status(name, ready_count, pool["size"] - ready_count, load)
                status = {"pools": pools, "ranks": learner_group.rank_locations}
                if status != written_status or time.monotonic() - write_time > HEARTBEAT_SECONDS:
                    written_status = status
                    write_time = time.monotonic()
                    await asyncio.to_thread(write_status, run, "running", **status)
                rollout_manager.fixed_sizes = await asyncio.to_thread(read_pool_size_overrides, run)
                await asyncio.sleep(get_status_interval(plan.config.cluster))

        async with run_in_background(report_status_periodically()) as spawn_task:
            with console.show_progress("Reserving resources"):
                await launcher.wait_for_resources()
            for coroutine in (learner_group.run(), weight_sync.run(), *rollout_manager.get_background_coroutines()):
                spawn_task(coroutine)
            if batch_client:
                spawn_task(batch_client.run())
            await TrainingLoop(
                plan, run, rollout_manager, learner_group, batch_client, weight_sync, console, record_metrics
            ).train()
