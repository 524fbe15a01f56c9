"""The limits on connections, which apply before a request is authenticated."""

import asyncio
import contextlib
import socket

import pytest
from starlette.responses import PlainTextResponse

from serve import http_server

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def connect(monkeypatch):
    """Serve responses that take longer than the timeouts, and return a function that connects and sends bytes."""

    async def respond_slowly(scope, receive, send):
        await asyncio.sleep(0.6)
        await PlainTextResponse("done")(scope, receive, send)

    for name, value in {"HEADER_TIMEOUT_SECONDS": 0.3, "KEEP_ALIVE_SECONDS": 0.3, "MAX_CONNECTIONS": 3}.items():
        monkeypatch.setattr(http_server, name, value)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(http_server.bind_socket("127.0.0.1", [0]))
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        stack.enter_context(http_server.run_uvicorn(respond_slowly, listener, loop))

        def connect_and_send(data):
            connection = stack.enter_context(socket.create_connection(listener.getsockname(), timeout=20))
            connection.sendall(data)
            return connection

        yield connect_and_send


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(4096):
            received += chunk
    return received


@pytest.mark.parametrize("data", [b"", REQUEST[:20]])
def test_connection_without_complete_headers_is_closed(connect, data):
    assert read_until_closed(connect(data)) == b""


def test_slow_response_completes_and_a_partial_next_request_is_closed(connect):
    connection = connect(REQUEST)
    assert connection.recv(12) == b"HTTP/1.1 200"
    connection.sendall(REQUEST[:20])
    assert read_until_closed(connection).endswith(b"done")


def test_connections_beyond_the_limit_are_closed(connect):
    connections = [connect(REQUEST) for _ in range(4)]
    assert [read_until_closed(connection).endswith(b"done") for connection in connections] == [True, True, True, False]
