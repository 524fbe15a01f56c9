"""Download pages from URLs that a model or a search engine chose. Neither the URL nor the server is trusted."""

import asyncio
import contextlib
import importlib.util
import socket
import time
from collections.abc import Sequence

import httpx

from marl.data.readers.documents import DocumentType
from marl.errors import BadCall, Outage, UserError
from marl.network.http_client import DEFAULT_HEADERS, get_ssl_context, is_http_url, read_body
from marl.records import Passage
from marl.system.threads import run_in_daemon_thread
from marl.tools.web.extraction import TextExtractor
from marl.tools.web.ssrf_filter import Network, is_address_allowed

MAX_PAGE_BYTES = 16 * 2**20
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 2048
MAX_UNRESPONSIVE_HOSTS = 10
"""When this many hosts fail with no response from any host in between, the local network is taken to be down."""
OFFLINE_HINT = "Check this machine's internet access. Pages are fetched directly, never through a proxy."


async def resolve_host(host: str) -> list[str]:
    """Return the IP addresses of `host`, with IPv4 first because more machines can reach it."""
    records = await run_in_daemon_thread(lambda: socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM))
    records = sorted(records, key=lambda record: record[0] != socket.AF_INET)
    return [socket_address[0] for *_, socket_address in records]


class PageFetcher:
    """Download web pages and PDFs and extract their text.

    Args:
        allowed_networks: Non-public networks that may be contacted.
        max_chars: The maximum length of a page's text.
        timeout_seconds: The time limit of a download and, separately, of its text extraction.
    """

    def __init__(
        self, extractor: TextExtractor, allowed_networks: Sequence[Network], max_chars: int, timeout_seconds: float
    ) -> None:
        if not all(map(importlib.util.find_spec, ("trafilatura", "pypdf"))):
            raise UserError("Reading web pages needs marl's `web` extra: pip install 'marl-agents[web]'.")
        self._extractor = extractor
        self._allowed_networks = allowed_networks
        self._max_chars = max_chars
        self._timeout_seconds = timeout_seconds
        self._last_response_time = 0.0
        self._unresponsive_hosts: set[str] = set()

    async def fetch_page(self, address: str) -> Passage:
        """Return the page at the URL `address`. The scheme defaults to HTTPS.

        Raises:
            BadCall: If the page is unavailable. Dead links are normal, so the model is shown the reason.
            Outage: If this machine's network appears to be down.
        """
        url = _parse_url(address if "://" in address else f"https://{address}")
        start_time = time.monotonic()
        try:
            async with asyncio.timeout(self._timeout_seconds):
                response, body = await self._download_page(url)
        except (TimeoutError, httpx.HTTPError, OSError) as error:
            if self._last_response_time < start_time:
                self._unresponsive_hosts.add(url.host)
            if len(self._unresponsive_hosts) >= MAX_UNRESPONSIVE_HOSTS:
                raise Outage(f"{MAX_UNRESPONSIVE_HOSTS} consecutive hosts did not respond. {OFFLINE_HINT}") from None
            if isinstance(error, TimeoutError):
                raise BadCall(f"The page took over {self._timeout_seconds:g} s.") from None
            raise BadCall("The page cannot be downloaded.") from None
        document_type = _detect_document_type(response, body)
        title, text = await self._extractor.extract_text(
            body, document_type, response.charset_encoding, self._max_chars, self._timeout_seconds
        )
        if not text:
            raise BadCall("The page has no text.")
        return Passage(str(url), title, text)

    async def _download_page(self, url: httpx.URL) -> tuple[httpx.Response, bytes]:
        """Follow redirects from `url`, and return the final response and its body."""
        for _ in range(1 + MAX_REDIRECTS):
            # Unlike a client, a new transport uses no proxies or cookies, follows no redirects, and shares no sockets.
            async with httpx.AsyncHTTPTransport(verify=get_ssl_context()) as transport:
                response = await self._send_request(transport, url)
                self._last_response_time = time.monotonic()
                self._unresponsive_hosts.clear()
                if response.has_redirect_location:
                    url = _parse_url(response.headers["Location"], base_url=url)
                    continue
                if not response.is_success:
                    raise BadCall(f"The site answered with status {response.status_code}.")
                body = await read_body(response, MAX_PAGE_BYTES)
                if len(body) > MAX_PAGE_BYTES:
                    raise BadCall(f"The page is larger than {MAX_PAGE_BYTES // 2**20} MiB.")
                return response, body
        raise BadCall(f"The page redirects more than {MAX_REDIRECTS} times.")

    async def _send_request(self, transport: httpx.AsyncHTTPTransport, url: httpx.URL) -> httpx.Response:
        """Resolve the host of `url`, check its IP addresses against the SSRF filter, and send a GET request.

        The request goes to an address that was checked, because a second DNS lookup could return a different one.
        """
        host = url.raw_host.decode()
        try:
            ip_addresses = await resolve_host(host)
        except socket.gaierror as error:
            if error.errno == socket.EAI_AGAIN:
                raise Outage(f"No name server responded to the DNS lookup of {host}. {OFFLINE_HINT}") from None
            raise BadCall(f"There is no site named {host}.") from None
        if not all(is_address_allowed(ip_address, self._allowed_networks) for ip_address in ip_addresses):
            raise BadCall(f"{host} is not on the public internet.")

        def build_request(ip_address: str) -> httpx.Request:
            headers = DEFAULT_HEADERS | {"Host": url.netloc.decode(), "Accept": "*/*"}
            target_url = url.copy_with(host=ip_address)
            return httpx.Request("GET", target_url, headers=headers, extensions={"sni_hostname": host})

        try:
            return await transport.handle_async_request(build_request(ip_addresses[0]))
        except httpx.ConnectError:
            if len(ip_addresses) == 1:
                raise
            return await transport.handle_async_request(build_request(ip_addresses[-1]))


def _parse_url(address: str, base_url: httpx.URL | None = None) -> httpx.URL:
    """Parse `address` relative to `base_url`, dropping credentials and the fragment. Raise `BadCall` if invalid."""
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        url = base_url.join(address) if base_url else httpx.URL(address)
        url = url.copy_with(userinfo=b"", fragment=None)
        if is_http_url(url) and len(address) <= MAX_URL_LENGTH:
            return url
    raise BadCall(f"Only a valid http:// or https:// address of up to {MAX_URL_LENGTH} characters can be fetched.")


def _detect_document_type(response: httpx.Response, body: bytes) -> DocumentType:
    """Classify a download by its PDF signature or its `Content-Type`. Raise `BadCall` if the type is unsupported."""
    media_type = response.headers.get("Content-Type", "text/html").partition(";")[0].strip().lower()
    if body.startswith(b"%PDF-"):
        return "pdf"
    if "html" in media_type:
        return "html"
    if media_type.startswith("text/") or media_type.endswith(("json", "xml")):
        return "text"
    raise BadCall("The address leads to neither a web page, a PDF nor text.")
