"""Hard limits on the model calls and tokens of agents that may run concurrently."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from dataclasses import dataclass


class OutOfBudget(Exception):
    """Raised when the budget of an agent's team has too few calls or tokens left for a reply."""


@dataclass
class Reservation:
    """The tokens that one model call holds in a `Budget`."""

    max_reply_tokens: int
    """The longest reply that the reservation covers."""
    charged_tokens: int
    """The tokens charged for the call. The caller lowers this to the actual usage."""


class Budget:
    """Limits the number of model calls and tokens. The attributes `calls` and `tokens` hold what remains.

    A call is charged for its prompt and its longest possible reply before it starts, and is refunded the unused tokens.
    """

    def __init__(self, calls: int | None = None, tokens: int | None = None) -> None:
        self.calls: float = math.inf if calls is None else calls
        self.tokens: float = math.inf if tokens is None else tokens
        self._active_calls: set[asyncio.Event] = set()
        """One event per call in progress, which is set when the call ends."""

    @contextlib.asynccontextmanager
    async def reserve(self, prompt_tokens: int, max_reply_tokens: int) -> AsyncIterator[Reservation]:
        """Reserve one call and its tokens. The reservation covers a shorter reply if too few tokens remain.

        Raises:
            OutOfBudget: No call remains, or the remaining tokens do not exceed `prompt_tokens`.
        """
        # Calls in progress may refund tokens, so wait for them before shortening the reply.
        while self.calls >= 1 and self.tokens < prompt_tokens + max_reply_tokens and self._active_calls:
            await next(iter(self._active_calls)).wait()
        if self.calls < 1 or self.tokens <= prompt_tokens:
            raise OutOfBudget
        max_reply_tokens = int(min(max_reply_tokens, self.tokens - prompt_tokens))
        reserved_tokens = prompt_tokens + max_reply_tokens
        reservation = Reservation(max_reply_tokens, reserved_tokens)
        call_ended = asyncio.Event()
        self.calls -= 1
        self.tokens -= reserved_tokens
        self._active_calls.add(call_ended)
        try:
            yield reservation
        finally:
            self.tokens += reserved_tokens - reservation.charged_tokens
            self._active_calls.remove(call_ended)
            call_ended.set()

    async def close(self) -> None:
        """Reject further calls, and wait for the calls in progress."""
        self.calls = 0
        while self._active_calls:
            await next(iter(self._active_calls)).wait()
