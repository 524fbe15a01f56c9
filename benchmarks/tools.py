"""Times the sandbox against bare Python, HTTP requests against one shared httpx client, and page extraction."""

import asyncio
import contextlib
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from ipaddress import ip_network
from typing import Any

import httpx

from benchmarks.harness import Row, parse_arguments, print_report
from marl.network.http_client import request_json
from marl.tools.sandbox.bubblewrap import Sandbox
from marl.tools.web.extraction import TextExtractor
from marl.tools.web.fetch import PageFetcher

PARAGRAPH = "<p>Paragraph {} tells how the river runs past the hills, the mill and <a href='/'>the old town</a>.</p>"
SERVICE_SECONDS = 0.02


async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Answer HTTP requests: `/N` is a page of N paragraphs, and `/0` is an empty JSON object."""
    with contextlib.suppress(asyncio.IncompleteReadError, asyncio.CancelledError), contextlib.closing(writer):
        while True:
            count = int((await reader.readuntil(b"\r\n\r\n")).split()[1][1:])
            await asyncio.sleep(SERVICE_SECONDS)
            body = f"<html><article>{''.join(map(PARAGRAPH.format, range(count)))}</article></html>" if count else "{}"
            writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


async def measure_calls(name: str, call: Callable[[], Awaitable[Any]], concurrency: int, repeats: int) -> Row:
    """Return the mean time of `concurrency` concurrent calls, after one warm-up repeat."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        await asyncio.gather(*(call() for _ in range(concurrency)))
        times.append(time.perf_counter() - start)
    seconds = statistics.mean(times[1:])
    return {"work": name, "concurrency": concurrency, "seconds": seconds, "calls_per_second": concurrency / seconds}


async def measure_all(max_concurrency: int, repeats: int) -> list[Row]:
    rows = []
    sandbox = Sandbox()
    for code in ("print(1)", "import numpy", "import sympy"):
        bare = functools.partial(subprocess.run, [sys.executable, "-c", code], capture_output=True, check=True)
        rows.append(await measure_calls(f"{code}, bare", functools.partial(asyncio.to_thread, bare), 1, repeats))
        rows.append(await measure_calls(f"{code}, in the sandbox", functools.partial(sandbox.run, code), 1, repeats))
    rows.append(
        await measure_calls("print(1), in the sandbox", lambda: sandbox.run("print(1)"), max_concurrency // 8, repeats)
    )
    server = await asyncio.start_server(handle_connection, "127.0.0.1", 0, backlog=max_concurrency)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    with contextlib.closing(TextExtractor()) as extractor:
        fetcher = PageFetcher(extractor, [ip_network("127.0.0.1")], 200_000, 15)
        for count, concurrency in ((200, max_concurrency // 8), (10_000, 1)):
            page = functools.partial(fetcher.fetch_page, f"{url}/{count}")
            rows.append(await measure_calls(f"a page of {count // 10:,} kB", page, concurrency, repeats))
    async with httpx.AsyncClient(timeout=None) as client:
        rows.append(
            await measure_calls("requests, one httpx client", lambda: client.get(f"{url}/0"), max_concurrency, repeats)
        )
    rows.append(
        await measure_calls("requests, marl", lambda: request_json("GET", f"{url}/0"), max_concurrency, repeats)
    )
    server.close()
    return rows


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=3)
    rows = asyncio.run(measure_all(8 if arguments.smoke else 256, arguments.repeats))
    print_report("Tools", rows, arguments.json, speedup=rows[-2]["seconds"] / rows[-1]["seconds"])


if __name__ == "__main__":
    main()
