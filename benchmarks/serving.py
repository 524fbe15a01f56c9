"""Measures `marl serve` on engines of fixed latency: added latency, overload, engine failure and rolling updates."""

import asyncio
import contextlib
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import psutil

from benchmarks import workloads
from benchmarks.harness import Row, create_temporary_directory, parse_arguments, print_report
from marl.config import load_config
from marl.runs.export_directory import write_team_files

SECONDS = 0.25
SLOTS = 32
CLIENTS = 200
REQUEST_LIMIT = 256
REQUEST_BODY = {"model": "marl", "messages": [{"role": "user", "content": "w600 w601 w602"}]}


class LoadGenerator:
    def __init__(self, url: str, http: aiohttp.ClientSession, server: psutil.Process, directory: Path) -> None:
        self._url = url
        self._http = http
        self._server = server
        self._directory = directory

    async def run_phase(self, name: str, clients: int, action: Awaitable[Row | None], stream: bool = False) -> Row:
        """Send requests from `clients` clients until `action` completes, and return the phase's statistics.

        A client sends its next request as soon as it has a response, or one second after an HTTP 429.
        """
        responses: list[tuple[int, float]] = []
        is_running = True
        start = time.perf_counter()

        async def run_client(index: int) -> None:
            await asyncio.sleep(index / clients)
            while is_running:
                responses.append(await self._send_request(stream))
                await asyncio.sleep(1 if responses[-1][0] == 429 else 0)

        client_tasks = asyncio.gather(*map(run_client, range(clients)))
        extra_columns = await action
        seconds = time.perf_counter() - start
        is_running = False
        await client_tasks
        answered, refused = ([1000 * elapsed for status, elapsed in responses if status == kind] for kind in (200, 429))
        row = {"phase": name, "clients": clients, "seconds": seconds, "answered": len(answered)}
        row |= {"failed": len(responses) - len(answered) - len(refused), "refused": len(refused)}
        row |= {"median_ms": statistics.median(answered), "max_ms": max(answered)}
        row |= {"refusal_ms": statistics.median(refused)} if refused else {}
        return row | (extra_columns or {})

    async def wait_for_engine_count(self, count: int) -> None:
        async with asyncio.timeout(180):
            while True:
                async with self._http.get("/ready") as ready:
                    if ready.ok and (await ready.json())["replicas"]["agent"] == count:
                        return
                await asyncio.sleep(0.5)

    async def kill_engine(self) -> None:
        await asyncio.sleep(2)
        self._list_engines()[0].kill()
        await self.wait_for_engine_count(1)
        await self.wait_for_engine_count(2)

    async def deploy_next_version(self) -> None:
        await asyncio.sleep(2)
        (self._directory / "next").symlink_to("v2")
        (self._directory / "next").replace(self._directory / "current")
        async with self._http.post("/reload", json={}) as done:
            assert await done.json() == {"version": "v2@2"}

    async def measure_overload(self, seconds: float, stalled: bool) -> Row:
        """Return the latency of rejections, and the memory of the server and Ray after each third of `seconds`."""
        processes = self._list_processes()
        probes = []
        sizes = []
        with contextlib.ExitStack() as stack:
            for engine in self._list_engines() if stalled else ():
                engine.suspend()
                stack.callback(engine.resume)
            for _ in range(3):
                probes += await asyncio.to_thread(self._time_rejections, seconds / 3)
                sizes.append(sum(process.memory_info().rss for process in processes) >> 20)
        return {"probe_ms": 1000 * statistics.median(probes), "mib": " ".join(map(str, sizes))}

    def _time_rejections(self, seconds: float) -> list[float]:
        """Return the latencies of HTTP 429 responses. Call it in a thread: the clients saturate the event loop."""
        end = time.perf_counter() + seconds
        times = []
        with httpx.Client(base_url=self._url, timeout=60) as http:
            while (start := time.perf_counter()) < end or not times:
                if http.post("/v1/chat/completions", json={}).status_code == 429:
                    times.append(time.perf_counter() - start)
                time.sleep(0.05)
        return times

    async def _send_request(self, stream: bool) -> tuple[int, float]:
        start = time.perf_counter()
        status = 0
        with contextlib.suppress(aiohttp.ClientError):
            async with self._http.post("/v1/chat/completions", json=REQUEST_BODY | {"stream": stream}) as response:
                await response.read()
                status = response.status
        return status, time.perf_counter() - start

    def _list_engines(self) -> list[psutil.Process]:
        return [process for process in self._list_processes() if ":agent" in "".join(process.cmdline()[:1])]

    def _list_processes(self) -> list[psutil.Process]:
        return [self._server, *self._server.children(recursive=True)]


@contextlib.contextmanager
def start_server(directory: Path) -> Iterator[tuple[str, psutil.Process]]:
    """Run `marl serve` on an export written to `directory`, and yield its URL and process."""
    engine = {"kind": "benchmarks.latency:FixedLatencyEngine", "args": {"seconds": SECONDS, "slots": SLOTS}}
    settings: dict[str, Any] = {"workflow": "benchmarks.latency:ask_once", "roles": {"agent": {}}, "engine": engine}
    settings |= {"model": workloads.create_random_model(directory / "model", workloads.TINY), "cluster": {"gpus": 0}}
    for step in (1, 2):
        write_team_files(load_config(settings), step, directory / f"v{step}", lambda done: None)
    (directory / "current").symlink_to("v1")
    sizes = [
        "pools.agent.max=2",
        f"pools.agent.target={SLOTS}",
        "cluster.scale_seconds=3",
        f"serve.requests={REQUEST_LIMIT}",
    ]
    command = [sys.executable, "-m", "marl", "serve", str(directory / "current"), "--port=0", *sizes]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], psutil.Process(process.pid)
        finally:
            process.terminate()


async def run_phases(generator: LoadGenerator, seconds: float) -> AsyncIterator[Row]:
    await generator.run_phase("warm-up", 1, asyncio.sleep(1))
    yield await generator.run_phase("light", 1, asyncio.sleep(seconds))
    yield await generator.run_phase("light, streamed", 1, asyncio.sleep(seconds), stream=True)
    yield await generator.run_phase("growing to 2 engines", CLIENTS, generator.wait_for_engine_count(2))
    yield await generator.run_phase("steady", CLIENTS, asyncio.sleep(seconds))
    yield await generator.run_phase(
        "10 times the limit", 10 * REQUEST_LIMIT, generator.measure_overload(2 * seconds, stalled=False)
    )
    yield await generator.run_phase(
        "the same, engines stalled", 10 * REQUEST_LIMIT, generator.measure_overload(2 * seconds, stalled=True)
    )
    yield await generator.run_phase("an engine killed and replaced", CLIENTS, generator.kill_engine())
    yield await generator.run_phase("shrinking to 1 engine", 4, generator.wait_for_engine_count(1))
    yield await generator.run_phase("a roll-out", CLIENTS, generator.deploy_next_version())


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=1)
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * resource.getrlimit(resource.RLIMIT_NOFILE)[1:])

    async def measure_phases(url: str, server: psutil.Process, directory: Path) -> list[Row]:
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
            return [
                row
                async for row in run_phases(
                    LoadGenerator(url, http, server, directory), 2 if arguments.smoke else 5 * arguments.repeats
                )
            ]

    with create_temporary_directory() as directory, start_server(directory) as (url, server):
        rows = asyncio.run(measure_phases(url, server, directory))
    summary = {"added_ms": rows[0]["median_ms"] - 1000 * SECONDS, "failed": sum(row["failed"] for row in rows)}
    print_report(f"Engines of {SLOTS} slots and {SECONDS} s", rows, arguments.json, speedup=None, **summary)


if __name__ == "__main__":
    main()
