"""A mock HTTP server on loopback, a stub DNS resolver, and builders of test documents."""

import contextlib
import json
import socket
import threading
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

HOST_ADDRESSES = {"site.test": ["127.0.0.1"], "inside.test": ["127.0.0.2"], "both.test": ["127.0.0.1", "127.0.0.2"]}


async def resolve_test_host(host):
    """Resolve only the hosts in `HOST_ADDRESSES`, so that tests never make a DNS query."""
    if host not in HOST_ADDRESSES:
        raise socket.gaierror(socket.EAI_NONAME, "unknown")
    return HOST_ADDRESSES[host]


class RecordedRequest(NamedTuple):
    path: str
    headers: Message
    body: bytes
    client_address: tuple[str, int]


class MockRequestHandler(BaseHTTPRequestHandler):
    """Record each request, and pass it to the next responder of its route."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.request_log.append(RecordedRequest(self.path, self.headers, self.body, self.client_address))
        responders = self.server.routes.get(urlsplit(self.path).path, [make_response(status=404)])
        responder = responders.pop(0) if len(responders) > 1 else responders[0]
        with contextlib.suppress(OSError):  # The client may have disconnected.
            responder(self)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    """An HTTP server on a free port, which serves from construction until its `with` block exits."""

    request_queue_size = 1024

    def __init__(self, address="127.0.0.1", ssl_context=None):
        self.routes = {}
        self.request_log = []
        self.shutdown_event = threading.Event()
        super().__init__((address, 0), MockRequestHandler)
        if ssl_context:
            self.socket = ssl_context.wrap_socket(self.socket, server_side=True)
        self.port = self.server_address[1]
        self.url = f"http://{address}:{self.port}"
        self.hostname_url = f"http://site.test:{self.port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self):
        """Bind without the reverse DNS lookup of the base class."""
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def set_route(self, path, *responders):
        """Serve `path` with `responders` in order, repeating the last. A responder is a function of the handler."""
        self.routes[path] = list(responders)

    def __exit__(self, *_):
        self.shutdown_event.set()
        self.shutdown()
        self.server_close()


def make_response(body=b"", status=200, **headers):
    """Return a responder. A `body` other than bytes or text is sent as JSON, and `_` in header names becomes `-`."""
    if not isinstance(body, bytes | str):
        body = json.dumps(body)
    if isinstance(body, str):
        body = body.encode()

    def send_response(handler):
        handler.send_response(status)
        for name, value in ({"Content_Type": "text/html", "Content_Length": len(body)} | headers).items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()
        handler.wfile.write(body)

    return send_response


def hang_until_shutdown(handler):
    """Send no response."""
    handler.server.shutdown_event.wait()


def send_body_slowly(handler):
    """Send the headers, and then one byte of a long body every 10 ms."""
    make_response(Content_Length=10**6)(handler)
    while not handler.server.shutdown_event.wait(0.01):
        handler.wfile.write(b"x")


def make_article_html(title, *paragraphs):
    """Return a page with an article, and a navigation menu that text extraction should drop."""
    body = "".join(f"<p>{paragraph}</p>" for paragraph in paragraphs)
    menu = "<nav><a href='/'>MENU</a></nav>"
    return f"<html><head><title>{title}</title></head><body>{menu}<article>{body}</article></body></html>"


def make_pdf(text, repeats=1):
    """Return a one-page PDF that shows `text` `repeats` times."""
    content = b"BT /F 12 Tf 72 700 Td " + f"({text}) Tj ".encode() * repeats + b"ET"
    pdf_objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>>>",
        b"<</Length %d>>\nstream\n%s\nendstream" % (len(content), content),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    data = b"%PDF-1.4\n"
    xref_table = b"xref\n0 6\n0000000000 65535 f \n"
    for object_id, pdf_object in enumerate(pdf_objects, 1):
        xref_table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (object_id, pdf_object)
    return data + xref_table + b"trailer\n<</Size 6/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF" % len(data)
