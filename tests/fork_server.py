"""Starts Ray workers by forking a process that has already imported torch and transformers.

Those imports take about 5 s in each engine and learner, which is most of an end-to-end test on a tiny model. Ray runs
this file in place of Python, as a proxy. The proxy passes its arguments, environment and standard streams to the
server, which forks the worker. Each of the two exits when the other does.

A forked worker is not a descendant of Ray, so tests of process cleanup must not use this module.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from pathlib import Path

SOCKET_VARIABLE = "MARL_TEST_FORK_SERVER"
PRELOADED_MODULES = (
    # Not Ray, which reads its configuration from the environment when it is imported.
    "learners.checkpoint",
    "learners.learner",
    "actors.engines.hf.engine",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)
STARTUP_VARIABLES = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
"""A process reads these only when it starts, so a worker that needs other values than the server's is not forked."""
PARENT_POLL_SECONDS = 0.5


def add_proxy_to_runtime_env(runtime_env):
    """Make the job's workers start through the proxy. Ray calls this function if RAY_RUNTIME_ENV_HOOK names it."""
    return {**(runtime_env or {}), "py_executable": f"{sys.executable} -S {__file__} {os.environ[SOCKET_VARIABLE]}"}


def serve_forks(listener):
    """Fork a worker for each proxy that connects to `listener`, until standard input is closed."""
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()  # Otherwise each worker's garbage collector would copy the shared pages.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while select.select([listener, sys.stdin], [], [])[0] == [listener]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return run_worker(connection)
        connection.close()


def run_worker(connection):
    """Become the process that the proxy on `connection` describes, and run its script."""
    message, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
    arguments, environment, directory = json.loads(message)
    if any(environment.get(name) != os.environ.get(name) for name in STARTUP_VARIABLES):
        connection.send(b"refused")
        os._exit(0)
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.argv = arguments
    sys.path[:1] = environment["PYTHONPATH"].split(os.pathsep)
    sys.modules["torch"].set_num_threads(int(environment.get("OMP_NUM_THREADS", 1)))

    def exit_with_proxy():
        connection.recv(1)
        os._exit(1)

    threading.Thread(target=exit_with_proxy, daemon=True).start()
    runpy.run_path(arguments[0], run_name="__main__")


def run_proxy(socket_path, arguments):
    """Have the server run the script in `arguments`, and return when that worker or this process's parent exits."""
    parent_pid = os.getppid()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(socket_path)
        socket.send_fds(connection, [json.dumps([arguments, dict(os.environ), str(Path.cwd())]).encode()], [0, 1, 2])
        connection.settimeout(PARENT_POLL_SECONDS)
        while os.getppid() == parent_pid:
            with contextlib.suppress(TimeoutError):
                if connection.recv(16) == b"refused":
                    os.execv(sys.executable, [sys.executable, *arguments])
                return


if __name__ == "__main__":
    if sys.argv[1] == "--listen-fd":
        serve_forks(socket.socket(fileno=int(sys.argv[2])))
    else:
        run_proxy(sys.argv[1], sys.argv[2:])
