import asyncio
import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from marl import BadCall, Outage, Passage, UserError
from tests.marl.tools.conftest import call_tool

SERVER_COMMAND = [sys.executable, str(Path(__file__).with_name("mock_mcp_server.py"))]


def test_stdio_server_is_called_restarted_and_stopped(create_executor, monkeypatch):
    monkeypatch.setenv("FORWARDED", "yes")
    monkeypatch.setenv("NOT_FORWARDED", "no")

    async def create_inside_event_loop():
        return create_executor(custom={"use": "mcp", "command": shlex.join(SERVER_COMMAND), "env": ["FORWARDED"]})

    executor = asyncio.run(create_inside_event_loop())
    assert [spec.name for spec in executor.specs] == ["add_numbers", "describe_process", "wait_forever"]
    assert executor.specs[0].description == "Adds."
    assert json.loads(executor.specs[0].parameters)["required"] == ["a", "b"]
    assert call_tool(executor, "add_numbers", a=1, b=2) == "3"
    for arguments, message in [({"a": 13, "b": 0}, "Unlucky"), ({"a": "x"}, "add"), ({"a": "\ud800"}, "Unicode")]:
        with pytest.raises(BadCall, match=message):
            call_tool(executor, "add_numbers", **arguments)

    first_pid, *variables = call_tool(executor, "describe_process").split()
    assert variables == ["yes", "None"]
    psutil.Process(int(first_pid)).kill()
    second_pid = call_tool(executor, "describe_process").split()[0]
    assert second_pid != first_pid
    executor.close()
    assert not psutil.pid_exists(int(second_pid))


def test_http_server_calls_and_errors(create_executor, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        process = subprocess.Popen([*SERVER_COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
    try:
        monkeypatch.setenv("MY_KEY", "SECRET")
        settings = {"use": "mcp", "url": url, "key_env": "MY_KEY"}
        executor = create_executor(custom=settings | {"only": ["add_numbers"], "documents": True})
        assert [spec.name for spec in executor.specs] == ["add_numbers"]
        assert call_tool(executor, "add_numbers", a=1, b=2) == (Passage("add_numbers", "", "3"),)
        with pytest.raises(Outage, match="timed out"):
            call_tool(create_executor(custom=settings | {"timeout": 0.1}), "wait_forever")
        with pytest.raises(UserError, match=r"no tool sum\. Set tools\.custom\.only to some of: add_numbers"):
            create_executor(custom=settings | {"only": ["sum"]})
        with pytest.raises(UserError, match="Two tools are named add_numbers"):
            create_executor(custom=settings, duplicate=settings)
        with pytest.raises(UserError, match=r"tools\.custom cannot be reached"):
            create_executor(custom={"use": "mcp", "url": url})
    finally:
        process.kill()
        process.wait()
    with pytest.raises(Outage, match=r"tools\.custom"):
        call_tool(executor, "add_numbers", a=1, b=2)


@pytest.mark.parametrize("command", ["no-such-program", "true", "'"])
def test_startup_failure_names_the_setting(create_executor, command):
    with pytest.raises(UserError, match=r"tools\.custom cannot be reached"):
        create_executor(custom={"use": "mcp", "command": command})
