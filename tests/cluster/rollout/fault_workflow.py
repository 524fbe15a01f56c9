"""A user's file, loaded as `file.py:name`: a workflow whose question selects a fault, a tool and an engine."""

import asyncio
import sys
import threading
import time
from pathlib import Path

import numpy as np

import marl
from marl.engine import Reply
from marl.errors import UnknownNameError

LOCK = asyncio.Lock()
"""Shared between episodes, so it must keep working after one of them has blocked the loop."""


class QuotaError(marl.BadCall):
    def __init__(self, service, *, limit):
        super().__init__(f"{service} allows {limit} calls.")
        self.limit = limit
        self.unpicklable = threading.Lock()


class LicenseError(marl.UserError):
    def __init__(self, *, product):
        super().__init__(f"{product} has no license.")
        self.product = product


TOOL_ERRORS = {
    "QuotaError": lambda: QuotaError("search", limit=3),
    "LicenseError": lambda: LicenseError(product="search"),
    "UnknownNameError": lambda: UnknownNameError("wrong name"),
    "BadCall": lambda: marl.BadCall("wrong value"),
    "UserError": lambda: marl.UserError("wrong setting"),
    "Outage": lambda: marl.Outage("down", retry_after=0.01),
}


async def raise_error(name: str):
    if name == "SystemExit":
        sys.exit(4)
    raise TOOL_ERRORS[name]()


class CountingEngine:
    """Never answers a prompt of over 100 tokens. Writes one line to the file `args["log"]` for each abort."""

    def __init__(self, spec):
        self._log_path = Path(spec.args["log"])

    async def generate(self, request):
        if len(request.prompt) > 100:
            try:
                await asyncio.Event().wait()
            finally:
                with self._log_path.open("a") as log:
                    log.write("aborted\n")
        return Reply(np.array([50], np.int32), np.zeros(1, np.float32), "length")

    async def close(self):
        pass


async def call_exit():
    sys.exit(3)  # location: exit


async def run_fault(fault, argument, team):
    if fault == "sleep":
        time.sleep(float(argument))  # location: sleep
    elif fault == "spin":
        while True: pass  # location: spin  # noqa: E701  # fmt: skip
    elif fault == "exit":
        await asyncio.gather(call_exit())
    elif fault == "cancel":
        cancelled_task = asyncio.create_task(asyncio.sleep(3600))
        cancelled_task.cancel()
        await cancelled_task  # location: cancel
    elif fault == "stall":
        background_task = asyncio.create_task(team.agent("agent").ask("?" * 200))
        await team.agent("agent").ask("?" * 200)  # location: stall
        await background_task
    elif fault == "wait":
        await asyncio.sleep(float(argument))
    elif fault == "raise":
        raise FileNotFoundError(2, "No such file", "notes.txt")


async def run_workflow(task, team):
    """Inject the fault of the question `FAULT ARGUMENT SEED`. With SEED, only the episode with that seed has it."""
    fault, argument, seed = (*task.question.split(), None, None)[:3]
    start_time = time.monotonic()
    if fault == "tool":
        try:
            await team.call("raise_error", name=argument)
        except QuotaError as error:
            return f"caught QuotaError: {error} {error.limit}"
        except (marl.BadCall, marl.Outage, marl.UserError) as error:
            return f"{type(error).__name__}: {error}"
    elif fault == "uncaught":
        await team.call("raise_error", name=argument)
    elif seed is None or int(seed) == team.seed:
        await run_fault(fault, argument, team)
    if fault in ("sleep", "spin", "exit"):
        async with LOCK:
            await team.agent("agent").ask("?")
    team.note("interval", start=start_time, end=time.monotonic())
    return "done"
