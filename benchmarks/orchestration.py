"""Measures orchestration overhead: three-turn MARS episodes through real actors, with zero-latency engines."""

import asyncio
import time

from benchmarks.harness import Row, parse_arguments, print_report, summarize_timings
from benchmarks.workloads import SMOLLM
from cluster import commands
from cluster.planning.plan import make_plan
from cluster.rollout.manager import RolloutManager
from marl.config import load_config
from marl.records import Task
from marl.reporting.console import Console
from marl.rollout.runner import RolloutRequest

TARGET_EPISODES_PER_SECOND = 500
GROUP_SIZE = 4


async def run_episodes(manager: RolloutManager, episode_count: int, in_flight: int, seed: int) -> float:
    """Run `episode_count` episodes, `in_flight` at a time, and return the elapsed seconds."""
    requests = (
        RolloutRequest(index, Task("", f"Who founded town {seed}-{index}?", ("nobody",)), GROUP_SIZE, seed)
        for index in range(episode_count // GROUP_SIZE)
    )

    async def run_worker() -> None:
        for request in requests:
            assert all(len(episode.turns) == 3 for episode in (await manager.generate_group(request)).episodes)

    start = time.perf_counter()
    await asyncio.gather(*(run_worker() for _ in range(in_flight // GROUP_SIZE)))
    return time.perf_counter() - start


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=3)
    episode_count, loads = (200, [100]) if arguments.smoke else (10_000, [100, 1000, 5000])

    async def measure_loads(manager: RolloutManager) -> list[Row]:
        await run_episodes(manager, episode_count // 10, 100, seed=0)
        rows = []
        for load in loads:
            times = [
                await run_episodes(manager, episode_count, load, load + repeat) for repeat in range(arguments.repeats)
            ]
            rows.append(
                {"in_flight": load, "episodes_per_second": episode_count * len(times) / sum(times)}
                | summarize_timings(times)
            )
        return rows

    instant = {"engine.kind": "benchmarks.instant:InstantEngine", "tools.search": "benchmarks.instant:search"}
    config = load_config({"model": SMOLLM}, [instant, "cluster.gpus=0", f"rollout.max_episodes={max(loads)}"])
    rows = commands.run_with_rollout_manager(make_plan(config, ([], []), False, Console(quiet=True)), measure_loads)
    min_rate = min(row["episodes_per_second"] for row in rows)
    # There is no baseline here, so `speedup` is against the target.
    print_report(
        f"{episode_count:,} episodes",
        rows,
        arguments.json,
        episodes_per_second=min_rate,
        speedup=min_rate / TARGET_EPISODES_PER_SECOND,
    )


if __name__ == "__main__":
    main()
