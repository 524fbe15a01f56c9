"""The actor's side of the calls of a `BatchingClient`."""

import asyncio
import contextlib
import functools
import pickle
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from actors.rpc.batching import ReplicaUnavailableError, Response
from actors.rpc.error_transport import TransportedError
from actors.rpc.flush_scheduler import FlushScheduler
from actors.rpc.serialization import find_serialization_error, serialize_value

RESPONSE_EXPIRY_SECONDS = 900
"""Results that no call collects within this time are discarded, because their client has probably died."""


@dataclass
class ServerSession:
    """The unanswered requests and calls of one `ClientSession`."""

    tasks: dict[int, asyncio.Task[Any]] = field(default_factory=dict)
    """The running requests, by request id."""
    responses: list[Response] = field(default_factory=list)
    calls: deque[asyncio.Future[list[Response]]] = field(default_factory=deque)
    expiry_timer: asyncio.Handle | None = None

    def answer_calls(self) -> None:
        """Give the responses to the oldest call, and end the calls that exceed the number of running requests."""
        if self.responses and self.calls:
            self.calls.popleft().set_result(self.responses)
            self.responses = []
            if self.expiry_timer:
                self.expiry_timer.cancel()
                self.expiry_timer = None
        elif self.responses and not self.expiry_timer:
            self.expiry_timer = asyncio.get_running_loop().call_later(RESPONSE_EXPIRY_SECONDS, self._discard_results)
        while len(self.calls) > len(self.tasks):
            self.calls.popleft().set_result([])

    def _discard_results(self) -> None:
        """Replace each response with an error, so that a client that is still alive retries the request."""
        self.responses = [(request_id, None, ReplicaUnavailableError()) for request_id, _, _ in self.responses]
        self.expiry_timer = None


class BatchingServer:
    """Runs `handle_request` concurrently for the requests of each batch, and tracks the load."""

    def __init__(self, handle_request: Callable[[Any], Coroutine[Any, Any, Any]]) -> None:
        self.in_flight = 0
        self._handle_request = handle_request
        self._sessions: defaultdict[bytes, ServerSession] = defaultdict(ServerSession)
        self._scheduler = FlushScheduler(self._answer_calls)
        self._last_response_time = self._idle_since = time.monotonic()

    @property
    def unanswered_seconds(self) -> float:
        """The seconds with requests in flight since the last response. Counting cancellations would hide a hang."""
        return time.monotonic() - self._last_response_time if self.in_flight else 0

    @contextlib.contextmanager
    def track_request(self) -> Iterator[None]:
        """Count a request that does not arrive in a batch."""
        self._record_start(1)
        is_cancelled = False
        try:
            yield
        except asyncio.CancelledError:
            is_cancelled = True
            raise
        finally:
            self._record_end(is_cancelled)

    async def exchange_messages(self, session_id: bytes, batch: bytes) -> bytes:
        """Start the requests in `batch`, a pickled dict by request id, and return a pickled list of `Response`.

        The list has the session's next responses, which may be those of earlier batches. It can be empty.
        """
        requests = pickle.loads(batch)
        session = self._sessions[session_id]
        if requests:
            self._record_start(len(requests))
        for request_id, request in requests.items():
            task = asyncio.create_task(self._handle_request(request))
            task.add_done_callback(functools.partial(self._store_response, session, request_id))
            session.tasks[request_id] = task
        call = asyncio.get_running_loop().create_future()
        session.calls.append(call)
        self._scheduler.add_message()
        return _serialize_responses(await call)

    def cancel_requests(self, session_id: bytes, request_ids: Sequence[int]) -> None:
        """Cancel each request once. Ids of requests that have finished, or have yet to arrive, are ignored."""
        tasks = self._sessions.get(session_id, ServerSession()).tasks
        for request_id in tasks.keys() & request_ids:
            if not tasks[request_id].cancelling():
                tasks[request_id].cancel()

    def _store_response(self, session: ServerSession, request_id: int, task: asyncio.Task[Any]) -> None:
        del session.tasks[request_id]
        self._record_end(task.cancelled())
        error = RuntimeError("The request was cancelled.") if task.cancelled() else task.exception()
        if error is None:
            session.responses.append((request_id, task.result(), None))
        else:
            session.responses.append((request_id, None, TransportedError(error)))
        self._scheduler.add_message()

    def _answer_calls(self) -> None:
        for session_id, session in list(self._sessions.items()):
            session.answer_calls()
            if not (session.tasks or session.responses):
                del self._sessions[session_id]

    def _record_start(self, request_count: int) -> None:
        if not self.in_flight:  # Idle time does not count as time without a response.
            self._last_response_time += time.monotonic() - self._idle_since
        self.in_flight += request_count

    def _record_end(self, is_cancelled: bool) -> None:
        now = time.monotonic()
        self.in_flight -= 1
        if not is_cancelled:
            self._last_response_time = now
        if not self.in_flight:
            self._idle_since = now


def _serialize_responses(responses: list[Response]) -> bytes:
    """Return the pickle of `responses`. A result that cannot be pickled becomes the error of its own request."""
    try:
        return serialize_value(responses)
    except Exception:
        for index, (request_id, result, _) in enumerate(responses):
            if error := find_serialization_error(result):
                responses[index] = (request_id, None, TransportedError(error))
        return serialize_value(responses)
