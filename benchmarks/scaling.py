"""Measures throughput while a running pool grows, on engines of fixed latency."""

import asyncio
import time

from benchmarks import workloads
from benchmarks.harness import Row, create_temporary_directory, parse_arguments, print_report, summarize_timings
from cluster import commands
from cluster.planning.plan import make_plan
from cluster.rollout.manager import RolloutManager
from marl.config import load_config
from marl.records import Task
from marl.reporting.console import Console
from marl.rollout.runner import RolloutRequest

SECONDS = 0.25
SLOTS = 16
GROUP = 8


async def run_episodes(manager: RolloutManager, episode_count: int) -> float:
    """Start `episode_count` episodes at once, as a training step does, and return the seconds until all end."""
    prompts = workloads.generate_prompts(episode_count // GROUP, 10, 100)
    start = time.perf_counter()
    await asyncio.gather(
        *(
            manager.generate_group(RolloutRequest(index, Task("", text, ("",)), GROUP, 0))
            for index, text in enumerate(prompts)
        )
    )
    return time.perf_counter() - start


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=2)
    sizes, rounds = ((1, 2), 2) if arguments.smoke else ((1, 2, 4, 8), 20)

    async def measure_pool_sizes(manager: RolloutManager) -> list[Row]:
        rows = []
        for size in sizes:
            manager.fixed_sizes = {"agent": size}
            episode_count = rounds * SLOTS * size
            while len(manager.supervisors["agent"].ready_handles) < size:
                await asyncio.sleep(0.1)
            times = [await run_episodes(manager, episode_count) for _ in range(arguments.repeats)]
            rows.append(
                {"replicas": size, "episodes_per_second": episode_count * len(times) / sum(times)}
                | summarize_timings(times)
            )
        return rows

    engine = {"kind": "benchmarks.latency:FixedLatencyEngine", "args": {"seconds": SECONDS, "slots": SLOTS}}
    with create_temporary_directory() as directory:
        settings = {
            "model": workloads.create_random_model(directory, workloads.TINY),
            "workflow": "benchmarks.latency:ask_once",
        }
        config = load_config(settings | {"roles": {"agent": {}}, "engine": engine, "cluster": {"gpus": 0}})
        rows = commands.run_with_rollout_manager(
            make_plan(config, ([], []), False, Console(quiet=True)), measure_pool_sizes
        )
    speedup = rows[-1]["episodes_per_second"] / rows[0]["episodes_per_second"]
    print_report(f"Engines of {SLOTS} slots and {SECONDS} s", rows, arguments.json, speedup=speedup)


if __name__ == "__main__":
    main()
