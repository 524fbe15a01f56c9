"""HTTP utilities that `marl serve` and `marl view` share: socket binding, a uvicorn thread and JSON encoding."""

import asyncio
import contextlib
import ipaddress
import json
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from marl.errors import UserError

SHUTDOWN_TIMEOUT_SECONDS = 20
"""How long a server that is closing waits for its requests in flight."""
HEADER_TIMEOUT_SECONDS = 30
"""The time that a new connection has to send the headers of its first request."""
KEEP_ALIVE_SECONDS = 90
"""The time that a connection has, after a response, to send the headers of its next request."""
MAX_CONNECTIONS = 16_384


class LimitedHttpProtocol(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    """Closes connections beyond `MAX_CONNECTIONS`, and those that send no complete request headers in time.

    uvicorn's own timeout starts only after a response, and any byte cancels it.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self._abort_if_idle)
        if len(self.connections) > MAX_CONNECTIONS:
            transport.abort()

    def on_response_complete(self) -> None:
        self._header_timer.cancel()
        self._header_timer = self.loop.call_later(KEEP_ALIVE_SECONDS, self._abort_if_idle)
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._header_timer.cancel()
        super().connection_lost(error)

    def _abort_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()


class BackgroundServer:
    """Base class of a server that listens at `url` once constructed, and serves from a thread until `close`."""

    url: str

    def __init__(self) -> None:
        self._closing = threading.Event()
        self._exit_stack = contextlib.ExitStack()

    def wait(self) -> None:
        """Block until Ctrl-C, SIGTERM or a call to `close`."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: self._closing.set())
        with contextlib.suppress(KeyboardInterrupt):
            while not self._closing.is_set():
                time.sleep(0.1)

    def close(self) -> None:
        """Finish the requests in flight, stop serving and release all resources."""
        self._closing.set()
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"


class AsciiJsonResponse(JSONResponse):
    """A JSON response whose body is encoded by `encode_json`."""

    def render(self, content: Any) -> bytes:
        return encode_json(content).encode()


def encode_json(content: Any) -> str:
    """Encode `content` as standard JSON in ASCII, which can also represent a document's lone surrogates.

    Tool arguments can be any Python objects. Those without a JSON type become their `repr`, and NaN and infinities
    become strings, because browsers cannot parse them.
    """
    try:
        return json.dumps(content, allow_nan=False, default=repr)
    except ValueError:
        return json.dumps(json.loads(json.dumps(content, default=repr), parse_constant=str))


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def has_loopback_host(headers: Headers) -> bool:
    """Return whether the Host header names a loopback host. This check prevents DNS rebinding attacks.

    The port is ignored, because an SSH tunnel can change it.
    """
    with contextlib.suppress(ValueError):
        return is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or "")
    return False


def bind_socket(host: str, ports: Sequence[int]) -> socket.socket:
    """Return a socket bound to the first free port in `ports`. It refuses connections until `run_uvicorn`."""
    for port in ports:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
            return listener
        except (OSError, OverflowError) as error:
            listener.close()
            last_error = _build_port_error(host, port, error)
    raise last_error


@contextlib.contextmanager
def run_uvicorn(app: ASGIApp, listener: socket.socket, event_loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Serve `app` on the bound socket `listener` until the block ends, running `event_loop` in a daemon thread."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        http=LimitedHttpProtocol,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        backlog=4096,
        log_config=None,
        access_log=False,
    )
    server = uvicorn.Server(config)
    try:
        listener.listen(config.backlog)
    except OSError as error:  # With SO_REUSEADDR, two servers that start together can both bind the port.
        host, port, *_ = listener.getsockname()
        raise _build_port_error(host, port, error) from None
    thread = threading.Thread(target=event_loop.run_until_complete, args=[server.serve([listener])], daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _build_port_error(host: str, port: int, error: Exception) -> UserError:
    reason = getattr(error, "strerror", "The port must be from 0 to 65535")
    return UserError(f"Cannot listen on port {port} of {host}: {reason}. Choose another port with --port.")
