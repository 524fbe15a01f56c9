"""Measures what the gateway adds to a model call and to orchestration, through real actors with instant engines."""

import asyncio
import json
import sys
import time

import numpy as np

from benchmarks.gateway_workflows import BARE_SUFFIX
from benchmarks.harness import Row, parse_arguments, print_report
from benchmarks.workloads import SMOLLM
from cluster import commands
from cluster.planning.plan import make_plan
from cluster.rollout.manager import RolloutManager
from marl.config import load_config
from marl.records import Episode, Task
from marl.reporting.console import Console
from marl.rollout.runner import RolloutRequest

CLIENTS = ("native", "aiohttp", f"aiohttp{BARE_SUFFIX}", "openai", f"openai{BARE_SUFFIX}")
GROUP_SIZE = 4
CONCURRENT_EPISODES = 100
LONG_TURN_COUNT = 50


async def run_group(manager: RolloutManager, client: str, seed: int, size: int, turn_count: int) -> list[Episode]:
    metadata = {"client": client, "turn_count": turn_count, "has_search": turn_count < LONG_TURN_COUNT}
    task = Task("", f"Who founded town {CLIENTS.index(client)}-{seed}?", ("nobody",), metadata=metadata)
    episodes = (await manager.generate_group(RolloutRequest(seed, task, size, CLIENTS.index(client)))).episodes
    assert all([turn.agent for turn in episode.turns] == [0] * turn_count for episode in episodes)
    return list(episodes)


async def measure_throughput(manager: RolloutManager, client: str, seeds: range) -> float:
    """Return the episodes per second of three turns and one search, with one group for each of `seeds`."""
    remaining_seeds = iter(seeds)

    async def run_worker() -> None:
        for seed in remaining_seeds:
            await run_group(manager, client, seed, GROUP_SIZE, 3)

    start = time.perf_counter()
    await asyncio.gather(*(run_worker() for _ in range(CONCURRENT_EPISODES // GROUP_SIZE)))
    return len(seeds) * GROUP_SIZE / (time.perf_counter() - start)


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=3)
    group_count, long_episode_count = (25, 1) if arguments.smoke else (100, 3)

    async def measure_clients(manager: RolloutManager) -> list[Row]:
        rates: dict[str, list[float]] = {client: [] for client in CLIENTS}
        call_seconds: dict[str, list[list[float]]] = {client: [] for client in CLIENTS}
        for client in CLIENTS:
            await measure_throughput(manager, client, range(10))
        for repeat in range(1, arguments.repeats + 1):
            seeds = range(repeat * group_count, (repeat + 1) * group_count)
            for client in CLIENTS:
                client_seeds = seeds[:25] if "openai" in client else seeds  # That client takes far longer per call.
                rates[client].append(await measure_throughput(manager, client, client_seeds))
                print(f"{client}: {rates[client][-1]:.0f} episodes per second", file=sys.stderr)
                for seed in seeds[:long_episode_count]:
                    (episode,) = await run_group(manager, client, seed, 1, LONG_TURN_COUNT)
                    call_seconds[client].append(json.loads(episode.answer))
        milliseconds = {client: 1000 * np.array(seconds) for client, seconds in call_seconds.items()}
        return [
            {
                "client": client,
                "ms_per_call": float(np.median(milliseconds[client])),
                "turns_1_to_10": float(np.median(milliseconds[client][:, :10])),
                "turns_41_to_50": float(np.median(milliseconds[client][:, -10:])),
                "episodes_per_second": float(np.mean(rates[client])),
                "min": min(rates[client]),
                "max": max(rates[client]),
            }
            for client in CLIENTS
        ]

    settings = {
        "model": SMOLLM,
        "workflow": "benchmarks.gateway_workflows:run_turns",
        "roles": {"agent": {"max_tokens": 64, "max_context": 8192}},
        "engine": {"kind": "benchmarks.instant:InstantEngine"},
        "tools": {"search": "benchmarks.instant:search"},
    }
    config = load_config(settings, ["cluster.gpus=0", f"rollout.max_episodes={CONCURRENT_EPISODES}"])
    rows = commands.run_with_rollout_manager(make_plan(config, ([], []), False, Console(quiet=True)), measure_clients)
    native, gateway, bare, *_ = rows
    print_report(
        "Calls and episodes by client",
        rows,
        arguments.json,
        added_ms_per_call=gateway["ms_per_call"] - native["ms_per_call"],
        added_ms_over_bare_server=gateway["ms_per_call"] - bare["ms_per_call"],
        speedup=gateway["episodes_per_second"] / native["episodes_per_second"],
    )


if __name__ == "__main__":
    main()
