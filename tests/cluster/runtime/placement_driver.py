"""A driver for a cluster that has only its head so far. It prints what it observes as JSON.

Usage: python -m tests.cluster.runtime.placement_driver MODEL_DIRECTORY OUTPUT_DIRECTORY
"""

import asyncio
import json
import os
import sys
from contextlib import closing
from pathlib import Path

import ray


class NodeReporter:
    """An actor that reports the node on which it runs."""

    def __init__(self, log_path):
        pass

    def get_node_id(self):
        return ray.get_runtime_context().get_node_id()


class ThreadReportingEngine:
    """Writes the thread count that torch would read on import to the file `engine.args.output`."""

    def __init__(self, spec):
        assert "torch" not in sys.modules
        Path(spec.args["output"]).write_text(os.environ["OMP_NUM_THREADS"])

    async def close(self):
        pass


def main(model, output_directory):
    # Imported here so that the actors, which import this module, start quickly.
    from cluster.commands import run_with_rollout_manager
    from cluster.planning.placement import compute_placement
    from cluster.planning.plan import make_plan
    from cluster.runtime.connection import connect_to_ray
    from cluster.runtime.launcher import ActorLauncher
    from marl.config import load_config
    from marl.reporting.console import Console

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    thread_file = Path(output_directory, "threads")
    engine = {
        "kind": "tests.cluster.runtime.placement_driver:ThreadReportingEngine",
        "args": {"output": str(thread_file)},
    }
    settings = {
        "model": model,
        "workflow": "tests.cluster.user_code:run_relay_workflow",
        "engine": engine,
        "cluster": {"deadline": 120},
    }
    settings["roles"] = {role: {"max_tokens": 4, "max_context": 128} for role in ("drafter", "editor")}

    def create_plan(*overrides, training=True):
        return make_plan(load_config(settings, overrides), ([], []), training, Console(quiet=True))

    config = load_config(settings)
    results = {}
    with connect_to_ray(config.cluster, 0):
        results["live_gpus"] = ray.cluster_resources().get("GPU", 0)
        results["default_gpus"] = create_plan().placement.gpu_count
        results["requested_gpus"] = create_plan("cluster.gpus=24").placement.gpu_count
        evaluation_plan = create_plan("roles.editor.pool=drafter", training=False)
        placement = compute_placement(load_config(settings, ["learner.ranks=16"]), 18, training=True)
        with closing(ActorLauncher(config.cluster, placement, 0, None)) as launcher:
            asyncio.run(launcher.wait_for_resources())
            results["reserved_nodes"] = launcher.get_rank_node_ids()
            actors = {
                rank: launcher.create_actor(NodeReporter, f"learner-{rank}", "learner", placement.ranks[rank])
                for rank in (0, 7, 8, 15)
            }
            results["actor_nodes"] = {
                rank: ray.get(actor.handle.get_node_id.remote()) for rank, actor in actors.items()
            }
            results["rank_cores"] = launcher.count_cores(results["reserved_nodes"][0])
        run_with_rollout_manager(evaluation_plan, lambda manager: asyncio.sleep(0))
        results["engine_threads"] = int(thread_file.read_text())
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
