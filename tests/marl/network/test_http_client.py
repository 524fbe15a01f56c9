import asyncio
import email.utils
import functools
import gzip
import json
import pickle
import socket
import time

import httpx
import pytest

from marl import Outage, UserError
from marl.network import http_client, retry
from marl.network.http_client import parse_retry_after, request_json
from marl.network.retry import call_with_backoff
from tests.mock_server import MockServer, hang_until_shutdown, make_response, send_body_slowly


@pytest.fixture
def server(monkeypatch):
    """A mock server, reached without a proxy and retried without delay."""
    monkeypatch.setattr(retry, "RETRY_DELAYS", (0, 0))
    monkeypatch.setenv("no_proxy", "*")
    with MockServer() as server:
        yield server


def post_with_retries(server, timeout_seconds=5, **kwargs):
    send_request = functools.partial(request_json, "POST", f"{server.url}/api", **kwargs)
    return asyncio.run(call_with_backoff(send_request, timeout=timeout_seconds, name="The service"))


def test_requests_encode_any_text_and_reuse_a_connection(server):
    server.set_route("/api", make_response(gzip.compress(b'{"a": 1}'), Content_Encoding="gzip"))

    async def send_two_requests():
        url = f"{server.url}/api?v=1"
        return [await request_json("POST", url, json="北\ud800", params={"q": "a&b"}) for _ in range(2)]

    assert asyncio.run(send_two_requests()) == [{"a": 1}] * 2
    first_request, second_request = server.request_log
    assert first_request.path == "/api?v=1&q=a%26b"
    assert json.loads(first_request.body) == "北\ud800"
    assert first_request.client_address == second_request.client_address
    assert not http_client._client_pools


@pytest.mark.parametrize(
    ("responder", "message"),
    [
        (hang_until_shutdown, "timed out after 0.2 s"),
        (send_body_slowly, "timed out after 0.2 s"),
        (make_response(status=429), "429"),
        (make_response(status=500), "500"),
        (make_response("<html>"), "JSON"),
        (make_response("[" * 9000), "JSON"),
        (make_response("{}", Content_Encoding="gzip"), "DecodingError"),
        (make_response(gzip.compress(b" " * 10**6), Content_Encoding="gzip"), "exceeds the limit"),
        (lambda handler: handler.connection.shutdown(socket.SHUT_RDWR), "failed"),
    ],
)
def test_transient_failure_is_an_outage_after_three_attempts(server, monkeypatch, responder, message):
    monkeypatch.setattr(http_client, "MAX_RESPONSE_BYTES", 10**4)
    server.set_route("/api", responder)
    with pytest.raises(Outage, match=message):
        post_with_retries(server, timeout_seconds=0.2 if responder in (hang_until_shutdown, send_body_slowly) else 5)
    assert len(server.request_log) == 3


@pytest.mark.parametrize("status", [301, 400, 401, 403, 404])
def test_permanent_failure_is_a_user_error_without_secrets(server, status):
    server.set_route("/api", make_response("Wrong key: SECRET", status))
    with pytest.raises(UserError, match=f"{status}.*Wrong key") as exc_info:
        post_with_retries(server, headers={"Authorization": "Bearer SECRET"}, params={"key": "SECRET"})
    assert "SECRET" not in str(exc_info.value)
    assert len(server.request_log) == 1


def test_invalid_header_value_is_rejected_without_quoting_it(server):
    with pytest.raises(UserError, match="line break") as exc_info:
        post_with_retries(server, headers={"X-API-KEY": "SECRET\n"})
    assert "SECRET" not in str(exc_info.value)


def test_retry_after_is_honored_up_to_a_limit(server, monkeypatch):
    monkeypatch.setattr(retry, "MAX_RETRY_AFTER_SECONDS", 0.3)
    server.set_route("/api", make_response(status=429, Retry_After=86400), make_response([1]))
    start_time = time.monotonic()
    assert post_with_retries(server) == [1]
    assert time.monotonic() - start_time >= 0.3


def test_retry_after_is_parsed_as_seconds_or_date():
    def parse_header(value):
        return parse_retry_after(httpx.Headers({"Retry-After": value}))

    assert parse_header(email.utils.formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=5)
    values = ["7", "-1", "nan", "Sun, 06 Nov 1994 08:49:37 GMT", "soon", ""]
    assert list(map(parse_header, values)) == [7, 0, 0, 0, None, None]


def test_retry_after_in_milliseconds_takes_precedence(server):
    server.set_route("/api", make_response(status=429, Retry_After=2, retry_after_ms=1500))
    with pytest.raises(Outage) as error:
        asyncio.run(request_json("POST", f"{server.url}/api"))
    assert error.value.retry_after == 1.5


def test_retry_after_survives_pickling():
    outage = pickle.loads(pickle.dumps(Outage("busy", retry_after=7)))
    assert (str(outage), outage.retry_after) == ("busy", 7)
