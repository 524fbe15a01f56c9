"""Builds the two web pages.

Each is one HTML document, whose Content-Security-Policy allows only its inline script and style, and requests to its
own origin. A page's scripts are concatenated into one module, in the order listed here. They create every node with
`h` in dom.js and never parse HTML, so markup in a question, passage or answer is displayed as text.
"""

import base64
import functools
import hashlib
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import NamedTuple

SHARED_ASSETS = ("dom.js", "base.css", "events.js", "notes.js", "timeline.js", "events.css")
ASK_ASSETS = ("ask.css", "ask.js")
VIEWER_ASSETS = (
    "viewer.css",
    "state.js",
    "chart.js",
    "curves.js",
    "curves.css",
    "graph.js",
    "episode.js",
    "episodes.js",
    "episodes.css",
    "settings.js",
    "viewer.js",
)


class HtmlPage(NamedTuple):
    html: str
    headers: dict[str, str]
    """The security headers to send with `html`."""


@functools.cache
def build_ask_page() -> HtmlPage:
    """Return the page that `marl serve` has at /."""
    return _build_page("ask.html", SHARED_ASSETS + ASK_ASSETS)


@functools.cache
def build_viewer_page() -> HtmlPage:
    """Return the page that `marl view` has at /."""
    return _build_page("viewer.html", SHARED_ASSETS + VIEWER_ASSETS)


def _build_page(body_name: str, asset_names: Sequence[str]) -> HtmlPage:
    """Inline the HTML file `body_name` and the CSS and JavaScript files `asset_names` into page.html."""
    style = "\n".join(_read_asset(name) for name in asset_names if name.endswith(".css"))
    script = "\n".join(_read_asset(name) for name in asset_names if name.endswith(".js"))
    policy = (
        f"default-src 'none'; script-src {_compute_csp_hash(script)}; style-src {_compute_csp_hash(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}
    html = Template(_read_asset("page.html")).substitute(style=style, body=_read_asset(body_name), script=script)
    return HtmlPage(html, headers)


def _read_asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _compute_csp_hash(text: str) -> str:
    """Return the Content-Security-Policy source that allows an inline script or style with exactly this `text`."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
