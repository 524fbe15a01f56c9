"""Helpers for tests in a real browser. Importing this module skips the test module if there is no browser."""

import contextlib

import pytest

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=20_000)

from benchmarks.browser import CHROMIUM  # noqa: E402

if not CHROMIUM:
    pytest.skip("needs chromium on PATH", allow_module_level=True)

XSS_PAYLOAD = '<script>window.ran = 1</script><img src=x onerror="window.ran = 1">'


@contextlib.contextmanager
def open_page(browser, **context_options):
    """Yield a new page, and fail on exit if its script threw an error or violated its Content-Security-Policy."""
    errors = []
    with browser.new_context(viewport={"width": 1366, "height": 768}, **context_options) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
        yield page
    assert not errors


def assert_payload_is_escaped(page, *selectors):
    """Assert that each of `selectors` shows XSS_PAYLOAD as text, and that no part of it was parsed or executed."""
    for selector in selectors:
        assert XSS_PAYLOAD in page.locator(selector).first.text_content(), selector
    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 1, 0]
