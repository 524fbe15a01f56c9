"""An engine and a tool with zero latency. Actors import this module, so it must not import torch."""

import numpy as np

from marl import Passage
from marl.engine import EngineSpec, Reply, Request
from marl.inference.chat_tokenizer import ChatTokenizer


class InstantEngine:
    """Generates queries, notes and answers that depend on the request's seed, so that no episode hits a cache."""

    def __init__(self, spec: EngineSpec) -> None:
        self._chat = ChatTokenizer(spec.model)
        self._digits = [self._chat.encode(str(digit))[0] for digit in range(10)]

    async def generate(self, request: Request) -> Reply:
        if not request.stop:
            words = "The documents say that it is number "
        elif "Note:" in self._chat.decode(request.prompt[-40:].tolist()):
            words = "Answer: "
        else:
            words = "Search: the town with the number "
        seed_digits = [self._digits[int(digit)] for digit in str(request.seed)[-9:]]
        tokens = np.array([*self._chat.encode(words), *seed_digits, request.end_tokens[0]], dtype=np.int32)
        return Reply(tokens, np.zeros(len(tokens), dtype=np.float32), "end")

    async def close(self) -> None:
        pass


async def search(query: str) -> list[Passage]:
    """Finds passages by keywords."""
    text = "lies on a river, and was founded long ago by settlers who came over the hills from the coast."
    return [Passage(str(index), "", f"Of those near {query}, town {index} {text}") for index in range(3)]
