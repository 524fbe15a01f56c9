"""Engines with injected faults. They are separate from user_code.py so that rollout workers do not import torch."""

import asyncio
import dataclasses
import re
from pathlib import Path

import numpy as np

from actors.engines.hf.engine import TransformersEngine
from marl.engine import Reply
from marl.inference.chat_tokenizer import ChatTokenizer

VALID_CALL = '{"name": "search", "arguments": {"query": "x"}}'
INVALID_CALLS = (
    '{"name": "search", "arguments": {"q": "x"}}',
    '{"name": "search", "arguments": {}}',
    '{"name": "search"}',
    '{"name": "serch", "arguments": {"query": "x"}}',
    '{"name": "search", "arguments": {"query": "x}',
    "search(x)",
)


class MissingTensorEngine(TransformersEngine):
    """Skips the last tensor of every weight update."""

    async def load(self, weights):
        await super().load(dataclasses.replace(weights, shapes=dict(list(weights.shapes.items())[:-1])))


class DecodingEngine(TransformersEngine):
    """An engine whose subclasses can read their prompts."""

    def __init__(self, spec):
        super().__init__(spec)
        self.chat_tokenizer = ChatTokenizer(spec.model)


class InvalidCallEngine(DecodingEngine):
    """Scripts MARS, with `INVALID_CALLS[n]` between two valid calls for question n. The model scores each reply."""

    async def generate(self, request):
        prompt = self.chat_tokenizer.decode(request.prompt.tolist())
        if "Documents:" in prompt:
            text = "A note."
        elif "A note." in prompt:
            text = f"<answer>{'xy'[request.seed % 2]}</answer>"
        else:
            calls = (VALID_CALL, INVALID_CALLS[int(re.search(r"Case (\d+)", prompt)[1])], VALID_CALL)
            text = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
        tokens = np.array([*self.chat_tokenizer.encode(text), request.end_tokens[0]], np.int32)
        logprobs = await self.score(np.concatenate([request.prompt, tokens]))
        return Reply(tokens, logprobs[-len(tokens) :], "end")


class RecordingEngine(DecodingEngine):
    """Never answers the prompt `stall DIRECTORY`. Creates `started` there and, once cancelled, `aborted`."""

    async def generate(self, request):
        match = re.search(r"stall (/[^\s<]+)", self.chat_tokenizer.decode(request.prompt.tolist()))
        if not match:
            return await super().generate(request)
        Path(match[1], "started").touch()
        try:
            await asyncio.Event().wait()
        finally:
            Path(match[1], "aborted").touch()


class HalfTemperatureEngine(TransformersEngine):
    """Samples at half of the requested temperature."""

    async def generate(self, request):
        return await super().generate(dataclasses.replace(request, temperature=request.temperature / 2))
