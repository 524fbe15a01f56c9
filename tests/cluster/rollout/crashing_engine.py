"""An engine that crashes or hangs on demand. It has its own module so that each replacement starts quickly."""

import asyncio
import os
from pathlib import Path

from benchmarks.latency import FixedLatencyEngine


class CrashingEngine(FixedLatencyEngine):
    """Exits on a prompt of over 100 tokens. The first engine that gets a prompt of over 50 tokens hangs."""

    def __init__(self, spec):
        super().__init__(spec)
        self._marker_file = Path(spec.args["marker_file"])
        self._is_hung = False

    async def generate(self, request):
        if len(request.prompt) > 100:
            os._exit(1)
        if len(request.prompt) > 50 and not self._marker_file.exists():
            self._marker_file.touch()
            self._is_hung = True
        if self._is_hung:
            await asyncio.Event().wait()
        return await super().generate(request)
