import asyncio
import os
import shutil
import time

import psutil
import pytest

from marl import Outage, UserError
from marl.tools.sandbox import bubblewrap
from marl.tools.sandbox.bubblewrap import Sandbox
from marl.tools.sandbox.monitor import ExecutionResult
from tests.conftest import ROOT
from tests.marl.tools.conftest import call_tool

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
SLEEP_COMMAND = ["sleep", f"600.{os.getpid()}"]
SPAWN_CHILD_CODE = f"import subprocess; subprocess.Popen({SLEEP_COMMAND}, start_new_session=True); print('started')\n"


@pytest.fixture(scope="module")
def run_code():
    """Return a blocking function that runs code in a shared sandbox."""
    sandbox = Sandbox(timeout_seconds=30, memory_mib=512)
    return lambda code, stdin="": asyncio.run(sandbox.run(code, stdin))


def has_running_children():
    return any(process.info["cmdline"] == SLEEP_COMMAND for process in psutil.process_iter(["cmdline"]))


def assert_children_exit():
    """Wait for the kernel to kill the sandbox's `sleep` processes, which it does shortly after the sandbox exits."""
    deadline = time.monotonic() + 5
    while has_running_children() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not has_running_children()


def test_code_reads_stdin_and_stderr_is_returned_only_on_failure(run_code):
    code = "import sys; print(input()[::-1]); print('noise', file=sys.stderr)"
    assert run_code(code, "北京\n") == ExecutionResult("京北\n", 0, False)
    assert run_code(f"{code}; exit(3)", "a") == ExecutionResult("a\nnoise\n", 3, False)
    assert run_code("open('/dev/stdout', 'w').write(open('/dev/stdin').read())", "a").output == "a"


def test_seccomp_denies_memory_outside_the_limit(run_code):
    assert run_code("import ctypes; print(ctypes.CDLL(None).memfd_create(b'more', 0))").output.strip() == "-1"
    assert run_code("import ctypes; print(ctypes.CDLL(None).shmget(0, 4096, 0o1600))").output == "-1\n"


def test_installed_libraries_are_importable(run_code):
    code = "import numpy, sympy; print(numpy.ones(2) @ numpy.ones(2), sympy.sqrt(8))"
    assert run_code(code).output == "2.0 2*sqrt(2)\n"


def test_code_cannot_access_host_files_environment_or_network(run_code, server, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "SECRET")
    secret_path = tmp_path / "secret"
    secret_path.write_text("SECRET")
    code = f"""
import os, socket
print(os.getuid() == 0, any(map(os.path.exists, [{str(secret_path)!r}, {str(ROOT / "README.md")!r}])))
is_connected = socket.socket().connect_ex(("127.0.0.1", {server.port})) == 0
print("SECRET" in str(os.environ) + open("/proc/1/environ").read(), is_connected)
print([path for path in ("/", "/dev", "/usr/lib", os.path.dirname(os.__file__)) if os.access(path, os.W_OK)])
open("leftover", "w").close()
"""
    assert run_code(code) == ExecutionResult("False False\nFalse False\n[]\n", 0, False)
    assert run_code("import os; print('leftover' in os.listdir())").output == "False\n"


def test_timeout_kills_the_program_and_its_children():
    result = asyncio.run(Sandbox(timeout_seconds=1.5).run(SPAWN_CHILD_CODE + "while True: pass"))
    assert (result.timed_out, result.output, result.exit_code) == (True, "started\n", -9)
    assert_children_exit()


def test_children_are_killed_when_the_program_exits(run_code):
    assert run_code(SPAWN_CHILD_CODE) == ExecutionResult("started\n", 0, False)
    assert_children_exit()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("bytearray(2**30)", "MemoryError"),
        (f"import subprocess\nfor _ in range(40): subprocess.Popen({SLEEP_COMMAND})", "BlockingIOError"),
        ("for n in range(9): open(str(n), 'wb').write(bytes(2**24))", "No space left"),
    ],
    ids=["memory", "processes", "disk"],
)
def test_exceeded_resource_limit_is_reported_in_the_output(run_code, code, message):
    result = run_code(code)
    assert result.exit_code == 1
    assert message in result.output
    assert_children_exit()


def test_memory_limit_applies_to_all_processes_together_and_counts_shared_pages_once():
    sandbox = Sandbox(memory_mib=256)
    allocate = "data = b'x' * 100 * 2**20\n"
    fork = "import os, time\nos.fork(), os.fork()\n"
    result = asyncio.run(sandbox.run(f"{fork}{allocate}time.sleep(9)"))
    assert (result.memory_limit_exceeded, result.timed_out, result.exit_code) == (True, False, -9)
    assert asyncio.run(sandbox.run(f"{allocate}{fork}time.sleep(0.3)")).exit_code == 0


def test_output_limit_kills_the_program(run_code):
    result = run_code("while True: print('x' * 9999)")
    assert (result.output_limit_exceeded, result.timed_out, len(result.output)) == (True, False, 4 * 2**20)


def test_old_bubblewrap_has_no_writable_scratch_space(monkeypatch):
    monkeypatch.setattr(bubblewrap, "_supports_tmpfs_size", lambda _: False)
    code = "import os, numpy; print([os.access(path, os.W_OK) for path in ('/tmp', '/dev/shm')])"
    assert asyncio.run(Sandbox().run(code)) == ExecutionResult("[False, False]\n", 0, False)


def test_missing_bubblewrap_is_a_user_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="install bubblewrap"):
        Sandbox()


def test_startup_failure_on_construction_is_a_user_error(monkeypatch, tmp_path):
    invalid_flags = ["--ro-bind", str(tmp_path / "missing"), "/x"]
    monkeypatch.setattr(bubblewrap, "_build_isolation_flags", lambda *_: invalid_flags)
    with pytest.raises(UserError, match="failed to start: bwrap"):
        Sandbox()


def test_startup_failure_after_construction_is_an_outage():
    sandbox = Sandbox()
    sandbox._bwrap_command += ["--ro-bind", "/missing", "/x"]
    with pytest.raises(Outage, match="failed to start"):
        asyncio.run(sandbox.run("print(1)"))


def test_python_tool_reports_each_exit_status_and_is_not_cached(create_executor):
    executor = create_executor(python={"timeout": 1.5, "max_chars": 40})

    def run_python(code):
        return call_tool(executor, "python", code=code)

    assert run_python("```python\nprint(6 * 7)\n```") == "42"
    assert "Use print()" in run_python("6 * 7")
    assert run_python("print('a' * 50 + 'b' * 50)") == f"{'a' * 20}\n[60 characters left out]\n{'b' * 20}"
    assert run_python("1 / 0").endswith("division by zero\nThe program failed with exit code 1.")
    assert run_python("while True: pass") == "The program was stopped after 1.5 s."
    assert len({run_python("import random; print(random.random())") for _ in range(2)}) == 2
