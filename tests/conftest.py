import contextlib
import functools
import gc
import importlib.util
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests import fork_server, tiny, tiny_families

ROOT = Path(__file__).parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"

gc.set_threshold(100_000)  # as in the CLI, since garbage collection is slow once torch is loaded
torch.set_num_threads(1)  # The suite runs one process on each core, where idle OpenMP threads would spin.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("vllm") and importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """Isolate the cache and the Ray token, and make `tests` importable in every subprocess."""
    token = tmp_path_factory.mktemp("ray") / "token"
    token.touch(0o600)
    token.write_text(secrets.token_hex(32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN_PATH", str(token))
        patch.setenv("MARL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="session")
def fork_variables(environment):
    """Run `tests/fork_server.py`, and return the environment variables under which a new Ray forks its workers."""
    from cluster.runtime.launcher import build_actor_environment

    if sys.platform != "linux" or torch.cuda.is_available() or importlib.util.find_spec("vllm"):
        yield {}  # CUDA and vLLM read the worker's environment when they are imported.
        return
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{directory}/socket")
        listener.listen()
        command = [sys.executable, "-m", fork_server.__name__, "--listen-fd", str(listener.fileno())]
        variables = os.environ | build_actor_environment(thread_count=1, has_gpu=False)
        with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            yield {
                "RAY_RUNTIME_ENV_HOOK": "tests.fork_server.add_proxy_to_runtime_env",
                fork_server.SOCKET_VARIABLE: listener.getsockname(),
            }


@pytest.fixture(scope="session")
def start_forking_ray(fork_variables):
    """Return a context manager like `start_local_ray`, whose workers are forked."""
    from cluster.runtime.connection import start_local_ray

    @contextlib.contextmanager
    def start_ray(gpu_count=0):
        with contextlib.ExitStack() as stack:
            with mock.patch.dict(os.environ, fork_variables):
                stack.enter_context(start_local_ray(gpu_count))
            yield

    return start_ray


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return a function from an architecture or a family, and a seed, to the directory of a tiny model."""

    @functools.cache
    def build_model(architecture="llama", seed=0):
        save_model = tiny.save_model if architecture in tiny.ARCHITECTURES else tiny_families.save_family_model
        return save_model(tmp_path_factory.mktemp(architecture), architecture, seed)

    return build_model
