"""An engine of fixed latency and a single-turn workflow. Actors import this module, so it must not import torch."""

import asyncio

import numpy as np

import marl
from marl.engine import EngineSpec, Reply, Request


class FixedLatencyEngine:
    """Serves `slots` requests at a time, each in `seconds`."""

    def __init__(self, spec: EngineSpec) -> None:
        self._seconds = spec.args["seconds"]
        self._slots = asyncio.Semaphore(spec.args["slots"])

    async def generate(self, request: Request) -> Reply:
        async with self._slots:
            await asyncio.sleep(self._seconds)
        return Reply(
            np.array([50, request.end_tokens[0] if request.end_tokens else 0], np.int32), np.zeros(2, np.float32), "end"
        )

    async def close(self) -> None:
        pass


async def ask_once(task: marl.Task, team: marl.Team) -> str:
    return (await team.agent("agent").ask(task.question)).text
