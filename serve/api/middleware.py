"""ASGI middleware. A request passes `ResponseMiddleware`, `AuthMiddleware` and `RequestLimitMiddleware`, in order."""

import asyncio
import base64
import contextlib
import hmac
import os
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from marl.errors import UserError
from serve.api.dispatcher import RequestDispatcher
from serve.api.errors import ApiError
from serve.api.metrics import ServerMetrics
from serve.http_server import has_loopback_host

API_KEY_VARIABLE = "MARL_API_KEY"
MIN_API_KEY_LENGTH = 16
CLIENT_TIMEOUT_SECONDS = 30
"""The time that a client has to send the request body, or to accept one chunk of the response."""
CLIENT_CLOSED_STATUS = 499
"""The status in the metrics of a request whose client disconnected before the response started."""


def read_api_key(required: bool) -> str | None:
    """Return $MARL_API_KEY, or None if it is empty. If `required`, raise UserError for a missing or short key."""
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if required and len(api_key) < MIN_API_KEY_LENGTH:
        raise UserError(
            f"To serve on a non-loopback address, set {API_KEY_VARIABLE} to a key of "
            f"{MIN_API_KEY_LENGTH} characters or more."
        )
    return api_key or None


class ResponseMiddleware:
    """Sends an `ApiError` of inner middleware as the response, times out slow readers and records request metrics.

    It also rejects WebSocket connections, which the inner middleware does not check.
    """

    def __init__(self, app: ASGIApp, metrics: ServerMetrics, routes: Collection[str]) -> None:
        """Wrap `app`. Paths outside `routes` share the metric label `other`, which bounds the number of time series."""
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close", "code": 1008})
        start_time = time.perf_counter()
        status = CLIENT_CLOSED_STATUS

        async def send_with_timeout(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                await send(message)

        try:
            await self._app(scope, receive, send_with_timeout)
        except ApiError as error:
            await error.response(scope, receive, send_with_timeout)
        finally:
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.record_request(route, status, time.perf_counter() - start_time)


class AuthMiddleware:
    """Requires `api_key` on every route except /health. If it is None, requires a loopback Host header instead."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            self._authenticate_request(Headers(scope=scope))
        await self._app(scope, receive, send)

    def _authenticate_request(self, headers: Headers) -> None:
        if not self._api_key:
            if not has_loopback_host(headers):
                message = f"The Host header must be localhost or a loopback address, unless {API_KEY_VARIABLE} is set."
                raise ApiError(403, "bad_host", message)
        elif not hmac.compare_digest(_parse_api_key(headers), self._api_key.encode()):
            message = "Send the API key as `Authorization: Bearer KEY`, or in a browser as the password."
            raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": 'Basic realm="marl"'})


class RequestLimitMiddleware:
    """Limits the content type, size and concurrency of POST requests, and cancels one whose client disconnects."""

    def __init__(self, app: ASGIApp, dispatcher: RequestDispatcher) -> None:
        self._app = app
        self._dispatcher = dispatcher
        self._in_flight_count = 0
        dispatcher.metrics.requests_in_flight.set_function(lambda: self._in_flight_count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        limits = self._dispatcher.deployed.config.serve
        # This prevents CSRF: a cross-origin page can post a form or plain text without a CORS preflight, but not JSON.
        media_type = Headers(scope=scope).get("content-type", "").partition(";")[0].strip().lower()
        if media_type != "application/json":
            raise ApiError(415, "bad_content_type", "Send a JSON body, with `Content-Type: application/json`.")
        if self._in_flight_count >= limits.requests:
            message = f"The server has reached its limit of serve.requests={limits.requests} in flight. Retry later."
            raise ApiError(429, "rate_limit_exceeded", message, headers={"Retry-After": "1"})
        self._in_flight_count += 1
        try:
            body = await _read_body(receive, limits.request_kib)
            if body is not None:
                await self._run_until_disconnect(scope, body, receive, send)
        finally:
            self._in_flight_count -= 1

    async def _run_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the app on `body`, and cancel it if the client disconnects. Starlette itself would let it continue."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        app_task = asyncio.ensure_future(self._app(scope, messages.get, send))
        disconnect_task = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([app_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
            if app_task.done():
                app_task.result()
        finally:
            app_task.cancel()
            disconnect_task.cancel()


async def _read_body(receive: Receive, max_kib: int) -> bytes | None:
    """Return the request body, or None if the client disconnects first. Raise ApiError if it is too large or slow."""
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            while True:
                message = await receive()
                if message["type"] != "http.request":
                    return None
                body += message.get("body", b"")
                if len(body) > max_kib * 1024:
                    raise ApiError(413, "too_large", f"The request body exceeds {max_kib:,} KiB (serve.request_kib).")
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise ApiError(408, "timeout", f"The request body did not arrive within {CLIENT_TIMEOUT_SECONDS} s.") from None


def _parse_api_key(headers: Headers) -> bytes:
    """Return the bearer token or the Basic password of the Authorization header, or b"" if it has neither."""
    scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
    with contextlib.suppress(ValueError):
        if scheme.lower() == b"basic":
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip() if scheme.lower() == b"bearer" else b""
