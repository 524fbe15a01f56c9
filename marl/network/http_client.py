"""HTTP requests to services that the user configured. URLs that a model chose go through `marl.tools.web.fetch`."""

import asyncio
import contextlib
import email.utils
import functools
import json as jsonlib
import re
import ssl
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any, NamedTuple

import httpx

from marl.errors import Outage, UserError

MAX_RESPONSE_BYTES = 64 * 2**20
MAX_IDLE_CLIENTS = 256
"""For each host and port."""
DEFAULT_HEADERS = {"Accept-Encoding": "gzip", "User-Agent": "marl"}
EXHAUSTED_CREDIT_PATTERN = re.compile(rb"not enough credits|insufficient[ _](quota|credits?|balance)", re.IGNORECASE)
"""Serper reports an empty account with status 400 and OpenAI with 429, which otherwise mean transient failures."""


class RequestRejectedError(UserError):
    """A service answered with an error status that a retry would not change."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class _ClientPool(NamedTuple):
    """The reusable clients of one event loop."""

    idle_clients: defaultdict[bytes, list[httpx.AsyncClient]]
    """By host and port."""
    finalizer: AsyncIterator[None]


_client_pools: dict[asyncio.AbstractEventLoop, _ClientPool] = {}


async def request_json(
    method: str,
    url: str,
    *,
    json: Any = None,
    params: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
    retryable_statuses: Collection[int] = (408, 429),
) -> Any:
    """Send one request and return the parsed JSON response. `call_with_backoff` adds a timeout and retries.

    Error messages never contain header values or the URL's query string, which may hold secrets.

    Raises:
        Outage: If a retry may succeed: a transport error, a 5xx status, one of `retryable_statuses`, or a bad body.
        RequestRejectedError: For any other unsuccessful status, or a response that reports an exhausted quota.
        UserError: For an invalid URL or header.
    """
    parsed_url = parse_service_url(url)
    redacted_url = str(parsed_url.copy_with(userinfo=b"", query=None, fragment=None))
    headers = dict(headers or {})
    if not all(value.isascii() and value.isprintable() and value == value.strip() for value in headers.values()):
        raise UserError(
            f"The API key for {redacted_url} contains a line break, surrounding whitespace or a non-ASCII character. "
            "Correct its environment variable."
        )
    content = None if json is None else jsonlib.dumps(json)
    request_headers = headers if json is None else {"Content-Type": "application/json"} | headers
    request_url = parsed_url.copy_merge_params(params or {})
    try:
        async with (
            _acquire_client(parsed_url) as client,
            client.stream(method, request_url, content=content, headers=request_headers) as response,
        ):
            body = await read_body(response, MAX_RESPONSE_BYTES)
    except httpx.HTTPError as error:
        raise Outage(f"The request to {redacted_url} failed: {error!r}.") from None
    if not response.is_success:
        status = f"{response.status_code} {response.reason_phrase}"
        message = f"{redacted_url} returned HTTP {status}. {_format_body_excerpt(body, headers)}".strip()
        is_retryable = response.status_code in retryable_statuses and not EXHAUSTED_CREDIT_PATTERN.search(body)
        if is_retryable or response.is_server_error:
            raise Outage(message, parse_retry_after(response.headers))
        raise RequestRejectedError(message, response.status_code)
    if len(body) > MAX_RESPONSE_BYTES:
        raise Outage(f"The response from {redacted_url} exceeds the limit of {MAX_RESPONSE_BYTES // 2**20} MiB.")
    try:
        return jsonlib.loads(body)
    except (ValueError, RecursionError):
        raise Outage(f"The response from {redacted_url} is not valid JSON.") from None


def parse_service_url(url: str) -> httpx.URL:
    """Parse an HTTP or HTTPS URL. Raise `UserError` if it is invalid, without quoting it: it may hold a password."""
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        parsed_url = httpx.URL(url)
        if is_http_url(parsed_url):
            return parsed_url
    raise UserError("Invalid service URL. Write it as http://host:port/path or https://host/path.")


def is_http_url(url: httpx.URL) -> bool:
    """Return whether `url` has an HTTP or HTTPS scheme, a host and a valid port."""
    return url.scheme in ("http", "https") and bool(url.host) and 0 <= (url.port or 0) < 2**16


async def read_body(response: httpx.Response, max_bytes: int) -> bytes:
    """Read and decompress a streamed response body, stopping as soon as it exceeds `max_bytes`.

    httpx's own decoder would decompress each chunk completely, however large the result.
    """
    is_compressed = "gzip" in response.headers.get("Content-Encoding", "").lower()
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 16)
    body = bytearray()
    async for chunk in response.aiter_raw():
        try:
            body += decompressor.decompress(chunk, max_bytes + 1 - len(body)) if is_compressed else chunk
        except zlib.error as error:
            raise httpx.DecodingError(str(error)) from None
        if len(body) > max_bytes or decompressor.unused_data:
            break
    return bytes(body)


def parse_retry_after(headers: httpx.Headers) -> float | None:
    """Return the seconds to wait according to `retry-after-ms` or else `Retry-After`, or None if neither is valid."""
    with contextlib.suppress(ValueError):
        return max(0.0, float(headers.get("retry-after-ms", "")) / 1000)
    header = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(header))
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(header):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
    return None


@functools.cache
def get_ssl_context() -> ssl.SSLContext:
    """Return the shared TLS context. Loading the CA certificates costs far more than creating a client."""
    return httpx.create_ssl_context()


def _format_body_excerpt(body: bytes, headers: Mapping[str, str]) -> str:
    """Return the start of `body` on one line, with the credentials in `headers` redacted."""
    text = body[:10_000].decode(errors="replace")
    for value in filter(None, headers.values()):
        text = text.replace(value.split()[-1], "***")
    return " ".join(text.split())[:300]


@contextlib.asynccontextmanager
async def _acquire_client(url: httpx.URL) -> AsyncIterator[httpx.AsyncClient]:
    """Yield a client for the exclusive use of one request, reusing an idle client of the same host if there is one.

    One shared client would be slower: for every request, httpx's pool takes time quadratic in its connection count.
    """
    loop = asyncio.get_running_loop()
    if loop not in _client_pools:
        _client_pools[loop] = _ClientPool(defaultdict(list), _close_pool_on_shutdown(loop))
        await anext(_client_pools[loop].finalizer)
    idle_clients = _client_pools[loop].idle_clients[url.netloc]
    if idle_clients:
        client = idle_clients.pop()
    else:
        client = httpx.AsyncClient(verify=get_ssl_context(), timeout=None, headers=DEFAULT_HEADERS)
    try:
        yield client
    finally:
        if len(idle_clients) < MAX_IDLE_CLIENTS:
            idle_clients.append(client)
        else:
            await client.aclose()


async def _close_pool_on_shutdown(loop: asyncio.AbstractEventLoop) -> AsyncIterator[None]:
    """Close the idle clients of `loop` when it shuts down, which is when it finalizes its async generators."""
    try:
        yield
    finally:
        for idle_clients in _client_pools.pop(loop).idle_clients.values():
            for client in idle_clients:
                await client.aclose()
