"""Calls through a Serve deployment handle, which are retried if a replica dies and canceled with their caller."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from ray.exceptions import RayActorError, RayTaskError

from actors.rpc.batching import ReplicaUnavailableError
from marl.errors import Outage

RETRY_DELAYS_SECONDS = (0, 0, 0.1, 0.5, 1, 2, 4, 8)
"""The delay before each attempt. The total exceeds the time Serve takes to remove a replica whose engine has failed."""
EventCallback = Callable[[Any], None]


async def call_with_retries(method: Any, *arguments: Any, on_event: EventCallback | None = None) -> Any:
    """Call the handle's `method` and return its result. Raise Outage if every attempt loses its replica.

    With `on_event`, the method must be a generator with the protocol of `stream_progress`. Such a call is not retried
    after its first event, because the events would be repeated.
    """
    has_emitted_event = False
    for delay in RETRY_DELAYS_SECONDS:
        if delay:
            await asyncio.sleep(delay)
        with contextlib.suppress(RayActorError, ReplicaUnavailableError):
            if not on_event:
                with _send_request(method, arguments) as response:
                    return await response
            with _send_request(method.options(stream=True), arguments) as stream:
                async for is_final, item in stream:
                    if is_final:
                        return item
                    has_emitted_event = True
                    on_event(item)
        if has_emitted_event:
            break
    raise Outage(f"A replica of the deployment {method.deployment_name} became unavailable. Retry the request.")


async def stream_progress(
    run: Callable[[EventCallback], Coroutine[Any, Any, Any]], keepalive_seconds: float | None = None
) -> AsyncIterator[tuple[bool, Any]]:
    """Call `run(on_event)` in a task, and yield `(False, event)` for each event and finally `(True, result)`.

    After `keepalive_seconds` without an event, yield `(False, None)`. Closing the generator cancels the task.
    """
    events: asyncio.Queue[Any] = asyncio.Queue()
    task = asyncio.create_task(run(events.put_nowait))
    task.add_done_callback(events.put_nowait)  # The task itself is the end-of-stream sentinel.
    try:
        while True:
            event = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(keepalive_seconds):
                    event = await events.get()
            if event is task:
                break
            yield False, event
        yield True, task.result()
    finally:
        task.cancel()


@contextlib.contextmanager
def _send_request(method: Any, arguments: tuple[Any, ...]) -> Iterator[Any]:
    """Yield the response of a remote call. Cancel the call if the block is canceled, and unwrap remote exceptions."""
    # An empty context gives the call a unique request id. Serve's router drops one of two calls with the same id.
    response = contextvars.Context().run(method.remote, *arguments)
    try:
        yield response
    except asyncio.CancelledError:
        response.cancel()
        raise
    except RayTaskError as error:
        raise error.cause from None  # `transport_errors` has restored its class and added its traceback as a note.
