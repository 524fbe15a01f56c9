"""Stores an engine's replies on disk, so that methods share identical requests and an interrupted run resumes."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from marl.engine import Generate, Reply, Request


class ReplyCache:
    """Wraps `generate`. A request is identified by all of its fields, except the seed of a greedy one."""

    def __init__(self, generate: Generate, path: Path) -> None:
        self._generate = generate
        self._path = path
        text = path.read_text() if path.exists() else ""
        complete_text = text[: text.rfind("\n") + 1]  # An interruption may have left a partial line.
        if complete_text != text:
            path.write_text(complete_text)
        self._replies = {key: fields for key, *fields in map(json.loads, complete_text.splitlines())}

    async def generate(self, request: Request) -> Reply:
        fields = asdict(request) | {"prompt": request.prompt.tolist(), "seed": request.temperature and request.seed}
        key = hashlib.blake2b(json.dumps(fields).encode(), digest_size=16).hexdigest()
        if key not in self._replies:
            reply = await self._generate(request)
            if key not in self._replies:  # Otherwise a concurrent, identical request has finished first.
                self._replies[key] = [reply.tokens.tolist(), reply.logprobs.tolist(), reply.stop]
                with self._path.open("a") as file:
                    file.write(json.dumps([key, *self._replies[key]]) + "\n")
        tokens, logprobs, stop_reason = self._replies[key]
        return Reply(np.array(tokens, np.int32), np.array(logprobs, np.float32), stop_reason)
