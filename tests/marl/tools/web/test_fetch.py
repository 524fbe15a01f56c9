import asyncio
import contextlib
import gzip
import random
import socket
import ssl
import subprocess
from ipaddress import ip_network

import psutil
import pytest

from marl import BadCall, Outage
from marl.tools.web import fetch
from marl.tools.web.extraction import TextExtractor
from marl.tools.web.fetch import PageFetcher
from tests.mock_server import (
    HOST_ADDRESSES,
    MockServer,
    hang_until_shutdown,
    make_article_html,
    make_pdf,
    make_response,
    send_body_slowly,
)

ENGLISH_TEXT = "The mayor of Belmar is Tam Dor, who has held the office for many years. " * 5
CHINESE_TEXT = "贝尔马的市长是谭多尔。"


@pytest.fixture(scope="module")
def extractor():
    with contextlib.closing(TextExtractor()) as extractor:
        yield extractor


@pytest.fixture
def fetch_page(extractor):
    """Return a blocking function that fetches a URL with a new `PageFetcher`."""

    def fetch_page(url, allowed_networks=("127.0.0.1",), max_chars=1000, timeout_seconds=10):
        fetcher = PageFetcher(extractor, list(map(ip_network, allowed_networks)), max_chars, timeout_seconds)
        return asyncio.run(fetcher.fetch_page(url))

    return fetch_page


def test_main_text_is_extracted_after_redirect_and_gzip(server, fetch_page):
    compressed_html = gzip.compress(make_article_html("Belmar", ENGLISH_TEXT).encode())
    server.set_route("/old", make_response(status=301, Location="/new", Set_Cookie="a=b"))
    server.set_route("/new", make_response(compressed_html, Content_Encoding="gzip"))
    page = fetch_page(f"{server.hostname_url}/old#part")
    assert (page.id, page.title, page.text) == (f"{server.hostname_url}/old", "Belmar", ENGLISH_TEXT.strip())
    sent_headers = [(request.headers["Host"], request.headers["Cookie"]) for request in server.request_log]
    assert sent_headers == [(f"site.test:{server.port}", None)] * 2
    assert fetch_page(f"{server.hostname_url}/new", max_chars=9).text == "The mayor"


@pytest.mark.parametrize(
    ("body", "content_type", "expected_text"),
    [
        (make_pdf("Tam Dor"), "application/octet-stream", "Tam Dor"),
        (CHINESE_TEXT.encode("gbk"), "text/plain; charset=GBK", CHINESE_TEXT),
        (make_article_html("", CHINESE_TEXT).encode("gbk"), "text/html; charset=gbk", CHINESE_TEXT),
        (b'{"a": "<b>"}', "application/json; charset=nonsense", '{"a": "<b>"}'),
    ],
    ids=["pdf", "text", "html", "json"],
)
def test_document_types_and_charsets(server, fetch_page, body, content_type, expected_text):
    server.set_route("/", make_response(body, Content_Type=content_type))
    assert fetch_page(server.hostname_url).text.endswith(expected_text)


def test_non_public_address_is_never_contacted(server, fetch_page):
    with MockServer("127.0.0.2") as internal_server:
        internal_url = f"http://inside.test:{internal_server.port}"
        server.set_route("/", make_response(status=302, Location=f"{internal_url}/"))
        for url in (server.hostname_url, internal_url, f"http://both.test:{internal_server.port}"):
            with pytest.raises(BadCall, match="not on the public internet"):
                fetch_page(url)
        with pytest.raises(BadCall, match="not on the public internet"):
            fetch_page(server.hostname_url, allowed_networks=())
        assert len(server.request_log) == 1
        assert internal_server.request_log == []


def test_host_is_resolved_once_and_proxies_are_ignored(server, fetch_page, monkeypatch):
    dns_responses = [["127.0.0.1"], ["127.0.0.2"]]

    async def resolve_with_rebinding(host):
        return dns_responses.pop(0)

    with MockServer() as proxy:
        monkeypatch.delenv("no_proxy")
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setattr(fetch, "resolve_host", resolve_with_rebinding)
        server.set_route("/", make_response(make_article_html("", ENGLISH_TEXT)))
        assert fetch_page(server.hostname_url).text == ENGLISH_TEXT.strip()
        assert len(dns_responses) == 1
        assert proxy.request_log == []


def test_certificate_is_verified_against_the_hostname(tmp_path, fetch_page, monkeypatch):
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=site.test"
    command = ["openssl", "req", *options.split(), "-addext", "subjectAltName=DNS:site.test"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setattr(fetch, "get_ssl_context", lambda: ssl.create_default_context(cafile=tmp_path / "cert"))
    monkeypatch.setitem(HOST_ADDRESSES, "other.test", ["127.0.0.1"])
    with MockServer(ssl_context=server_context) as server:
        server.set_route("/", make_response(make_article_html("", ENGLISH_TEXT)))
        assert fetch_page(f"site.test:{server.port}").text == ENGLISH_TEXT.strip()
        with pytest.raises(BadCall, match="cannot be downloaded"):
            fetch_page(f"https://other.test:{server.port}")


@pytest.mark.parametrize(
    ("responder", "message"),
    [
        (make_response(status=404), "status 404"),
        (make_response(status=503), "status 503"),
        (make_response(status=302, Location="/"), "redirects more than 5"),
        (make_response(status=302, Location="ftp://site.test/"), "Only a valid"),
        (make_response(b"x" * (2**20 + 1)), "larger than 1 MiB"),
        (make_response(gzip.compress(bytes(2**24)), Content_Encoding="gzip"), "larger than 1 MiB"),
        (make_response(b"\x89PNG", Content_Type="image/png"), "neither"),
        (make_response(b"%PDF-1.4 torn"), "unreadable"),
        (make_response(""), "no text"),
        (hang_until_shutdown, "took over"),
        (send_body_slowly, "took over"),
    ],
)
def test_unavailable_page_is_a_bad_call(server, fetch_page, monkeypatch, responder, message):
    monkeypatch.setattr(fetch, "MAX_PAGE_BYTES", 2**20)
    server.set_route("/", responder)
    timeout_seconds = 0.2 if responder in (hang_until_shutdown, send_body_slowly) else 10
    with pytest.raises(BadCall, match=message):
        fetch_page(server.hostname_url, timeout_seconds=timeout_seconds)


def test_extraction_timeout_kills_the_worker_and_the_next_request_succeeds(extractor):
    def extract_text(data, document_type, timeout_seconds):
        return asyncio.run(extractor.extract_text(data, document_type, None, 9, timeout_seconds))

    assert extract_text(b"warm", "text", timeout_seconds=10) == ["", "warm"]
    worker_count = len(psutil.Process().children())
    with pytest.raises(BadCall, match="too complex"):
        extract_text(make_pdf("word", repeats=10**6), "pdf", timeout_seconds=0.05)
    assert len(psutil.Process().children()) == worker_count - 1
    assert extract_text(b"next", "text", timeout_seconds=10) == ["", "next"]


def test_loss_of_connectivity_is_an_outage(server, extractor, monkeypatch):
    server.set_route("/", hang_until_shutdown)
    hosts = [f"{index}.test" for index in range(fetch.MAX_UNRESPONSIVE_HOSTS)]
    for host in hosts:
        monkeypatch.setitem(HOST_ADDRESSES, host, ["127.0.0.1"])
    fetcher = PageFetcher(extractor, [ip_network("127.0.0.1")], max_chars=9, timeout_seconds=0.1)

    async def collect_error_types():
        downloads = (fetcher.fetch_page(f"http://{host}:{server.port}") for host in hosts)
        return [type(error) for error in await asyncio.gather(*downloads, return_exceptions=True)]

    assert asyncio.run(collect_error_types()) == [BadCall] * (len(hosts) - 1) + [Outage]

    async def fail_dns_lookup(host):
        raise socket.gaierror(socket.EAI_AGAIN, "try again")

    monkeypatch.setattr(fetch, "resolve_host", fail_dns_lookup)
    with pytest.raises(Outage, match="name server"):
        asyncio.run(fetcher.fetch_page(server.hostname_url))


def test_fuzzed_urls_raise_only_bad_call(extractor):
    rng = random.Random(0)
    parts = ["http://", "https://", "file://", "a", "xn--", "北", "[", "]", ":", "99999", "@", "%", " ", "\0", ".", "/"]
    fetcher = PageFetcher(extractor, [], max_chars=9, timeout_seconds=10)

    async def fetch_random_urls():
        for _ in range(2000):
            with pytest.raises(BadCall, match=r"Only a valid|no site named"):
                await fetcher.fetch_page("".join(rng.choices([*parts, "\ud800"], k=rng.randrange(7))))

    asyncio.run(fetch_random_urls())
