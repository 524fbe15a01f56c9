import pytest


@pytest.fixture(scope="package")
def browser():
    """One Chromium for all page tests.

    The scope cannot be the session: Playwright occupies the thread's event loop, which other tests need.
    """
    from benchmarks.browser import launch_chromium  # Playwright is optional, and a conftest.py cannot be skipped.

    with launch_chromium() as browser:
        yield browser
