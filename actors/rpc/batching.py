"""Batches many small requests to an actor into few Ray calls. `batching_server.py` has the actor's side.

A Ray call costs far more than the processing of one turn, and each item of a streaming call costs almost as much. A
client therefore sends its requests in batches, and each call is also a long poll, which returns the client's next
responses from any batch. A slow request thus never delays a fast one. Cancellations are batched in a separate call.
"""

import asyncio
import itertools
import pickle
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

import ray

from actors.rpc.flush_scheduler import FlushScheduler
from actors.rpc.serialization import find_serialization_error, serialize_value

Response = tuple[int, Any, BaseException | None]
"""A request's id, its result, and its exception if it failed."""
CANCEL_RETRY_SECONDS = 0.5


class ReplicaUnavailableError(Exception):
    """The actor has died or cannot be reached. The call may have run, and may be retried on another replica."""


@dataclass
class ClientSession:
    """A client's calls since its last failed one. The server may still send responses to a failed call."""

    id: bytes = field(default_factory=lambda: uuid.uuid4().bytes)
    futures: dict[int, asyncio.Future[Any]] = field(default_factory=dict)
    """The future of each request that has been sent and is unanswered, by request id."""
    cancelled_ids: set[int] = field(default_factory=set)
    call_count: int = 0
    """The number of calls in flight."""


class BatchingClient:
    """Calls an actor that delegates `exchange_messages` and `cancel_requests` to a `BatchingServer`."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._request_ids = itertools.count()
        self._unsent: dict[int, tuple[Any, asyncio.Future[Any]]] = {}
        self._session = ClientSession()
        self._scheduler = FlushScheduler(self._send_batch)
        self._cancel_timer: asyncio.Handle | None = None
        self._receivers: set[asyncio.Task[None]] = set()

    @property
    def in_flight(self) -> int:
        """The number of unanswered requests. A cancelled request counts until the actor has stopped working on it."""
        return len(self._unsent) + len(self._session.futures)

    async def __call__(self, request: Any) -> Any:
        """Send `request` in the next batch and return its result. Cancellation propagates to the actor."""
        request_id = next(self._request_ids)
        future = asyncio.get_running_loop().create_future()
        self._unsent[request_id] = (request, future)
        self._scheduler.add_message()
        try:
            return await future
        except asyncio.CancelledError:
            self._cancel_request(request_id)
            raise

    def _send_batch(self) -> None:
        """Send the unsent requests. If there are none, call only if no other call can receive the responses."""
        session = self._session
        if not self._unsent and (session.call_count or not session.futures):
            return
        batch = self._unsent
        self._unsent = {}
        session.futures.update((request_id, future) for request_id, (_, future) in batch.items())
        try:
            requests = _serialize_requests(session, {request_id: request for request_id, (request, _) in batch.items()})
            call = self._handle.exchange_messages.remote(session.id, requests)
        except Exception as error:
            self._fail_session(session, error)
            return
        session.call_count += 1
        receiver = asyncio.create_task(self._receive_responses(session, call))
        self._receivers.add(receiver)
        receiver.add_done_callback(self._receivers.discard)

    async def _receive_responses(self, session: ClientSession, call: Awaitable[bytes]) -> None:
        try:
            responses: list[Response] = pickle.loads(await call)
        except Exception as error:
            self._fail_session(session, error)
            return
        session.call_count -= 1
        for response in responses:
            _finish_request(session, *response)
        if session.futures and not session.call_count:
            self._scheduler.add_message()

    def _fail_session(self, session: ClientSession, error: Exception) -> None:
        """Fail all requests of `session`, since a failed call may have held the response to any of them."""
        if session is self._session:
            self._session = ClientSession()
        is_task_error = isinstance(error, ray.exceptions.RayTaskError)
        is_unavailable = isinstance(error, ray.exceptions.RayError) and not is_task_error
        for request_id in list(session.futures):
            _finish_request(session, request_id, None, ReplicaUnavailableError() if is_unavailable else error)

    def _cancel_request(self, request_id: int) -> None:
        self._unsent.pop(request_id, None)
        if request_id in self._session.futures:
            self._session.cancelled_ids.add(request_id)
            if self._cancel_timer:
                self._cancel_timer.cancel()
            self._cancel_timer = asyncio.get_running_loop().call_soon(self._send_cancellations)

    def _send_cancellations(self) -> None:
        """Resend cancellations until the requests finish, since Ray can deliver a cancellation before its batch."""
        if self._session.cancelled_ids:
            self._handle.cancel_requests.remote(self._session.id, list(self._session.cancelled_ids))
            self._cancel_timer = asyncio.get_running_loop().call_later(CANCEL_RETRY_SECONDS, self._send_cancellations)


def _serialize_requests(session: ClientSession, requests: dict[int, Any]) -> bytes:
    """Return the pickle of `requests`, by id. A request that cannot be pickled fails, and is left out."""
    try:
        return serialize_value(requests)
    except Exception:
        for request_id in list(requests):
            if error := find_serialization_error(requests[request_id]):
                del requests[request_id]
                _finish_request(session, request_id, None, error)
        return serialize_value(requests)


def _finish_request(session: ClientSession, request_id: int, result: Any, error: BaseException | None) -> None:
    """Resolve the future of `request_id`, unless it was cancelled or its session has failed."""
    future = session.futures.pop(request_id, None)
    session.cancelled_ids.discard(request_id)
    if future is None or future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
