import asyncio
import contextlib

import pytest

from marl.config import load_config
from marl.network import retry
from marl.rollout.tool_setup import create_tool_executor
from marl.tools.web import fetch
from tests.mock_server import MockServer, resolve_test_host


@pytest.fixture(autouse=True)
def loopback_only_network(monkeypatch):
    """Stub DNS, disable proxies and retry delays, and hide any real API key."""
    monkeypatch.setattr(fetch, "resolve_host", resolve_test_host)
    monkeypatch.setattr(retry, "RETRY_DELAYS", (0, 0))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("SERPER_API_KEY", raising=False)


@pytest.fixture
def server():
    with MockServer() as server:
        yield server


@pytest.fixture
def create_executor():
    """Return a function that creates an executor from entries of the `tools` setting, and close them all afterward."""
    with contextlib.ExitStack() as exit_stack:

        def create_executor(**tools):
            return exit_stack.enter_context(contextlib.closing(create_tool_executor(make_tools_config(tools), None)))

        yield create_executor


def make_tools_config(tools, *overrides):
    return load_config({"model": "m", "tools": tools}, overrides)


def call_tool(executor, tool_name, **arguments):
    return asyncio.run(executor.call((tool_name, arguments))).result
