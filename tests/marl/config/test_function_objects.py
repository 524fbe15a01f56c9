"""Function objects in settings become import paths that another process, a run and an export can load."""

import asyncio
import functools
import linecache
import shutil
import subprocess
import sys
import threading

import pytest

import marl
from marl import Task, UserError
from marl.config import load_config
from marl.plugins.loader import import_object
from marl.runs.fingerprint import compute_run_fingerprint
from marl.runs.run_directory import RunDirectory
from marl.runs.storage import SETTINGS_FILE_NAME, write_yaml
from marl.tools.factory import build_tool_executor

CELL = '''
from __future__ import annotations
from typing import Literal

PRICES = {"apple": 3}

def get_price(item: Literal["apple", "pear"]) -> int:
    """Look up a price."""
    return PRICES[item]
'''


@pytest.fixture
def notebook(monkeypatch):
    """The globals of a cell that ran as IPython runs it: in `__main__`, with its source only in `linecache`."""
    monkeypatch.setitem(linecache.cache, "/cells/1.py", (len(CELL), None, CELL.splitlines(True), "/cells/1.py"))
    namespace = {"__name__": "__main__"}
    exec(compile(CELL, "/cells/1.py", "exec"), namespace)
    monkeypatch.setattr(sys.modules["__main__"], "get_price", namespace["get_price"], raising=False)
    return namespace


def scale_length(answer, task, scale=1):
    return scale * len(answer)


def test_importable_function_keeps_its_import_path_and_a_list_of_rewards_is_summed():
    config = load_config({"model": "m", "reward": [scale_length, "em"], "options": {"key": len}})
    assert config.reward == {f"{__name__}:scale_length": 1, "em": 1}
    assert config.options == {"key": len}


@pytest.mark.parametrize("by_name", [False, True])
def test_notebook_function_keeps_its_globals_annotations_and_docstring(notebook, by_name):
    tool = "__main__:get_price" if by_name else notebook["get_price"]
    config = load_config({"model": "m", "tools": {"price": tool}}, ["tools.price.rate=100"])
    executor = build_tool_executor(config.tools, config, None, {})
    assert executor.specs[0].description == "Look up a price."
    assert "pear" in executor.specs[0].parameters
    assert asyncio.run(executor.call(("price", {"item": "apple"}))).result == "3"


def test_run_keeps_a_copy_that_another_process_loads_with_source_lines(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("MARL_CACHE", str(tmp_path / "cache"))
    run = RunDirectory(tmp_path / "run")
    with run.acquire(load_config({"model": "m", "tools": {"price": notebook["get_price"]}}), {}):
        shutil.rmtree(tmp_path / "cache")
    file = run.read_settings()["tools"]["price"]["use"].rpartition(":")[0]
    program = f"import runpy; runpy.run_path({file!r})['get_price']('pear')"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "return PRICES[item]" in process.stderr


def test_run_fingerprint_distinguishes_bound_values_but_not_edits(notebook):
    def compute_fingerprint(reward):
        return str(compute_run_fingerprint(load_config({"model": "m", "reward": reward}), {}))

    rewards = [functools.partial(scale_length, scale=scale) for scale in (1, 2)]
    rewards += [lambda answer, task: 1, lambda answer, task: 2]
    assert len(set(map(compute_fingerprint, rewards))) == 4
    assert import_object(load_config({"model": "m", "reward": rewards[1]}).reward, "")("abc", Task("t")) == 6
    original_fingerprint = compute_fingerprint(notebook["get_price"])
    notebook["PRICES"]["pear"] = 5
    assert compute_fingerprint(notebook["get_price"]) == original_fingerprint


@pytest.mark.parametrize(
    "value",
    [
        "sk-proj-a1b2c3d4e5f6g7h8i9j0",
        {"headers": {"Authorization": "Token plain words"}},
        ["https://grader.example/plain-words-from-the-environment"],
    ],
)
def test_function_that_holds_a_credential_is_rejected_and_not_stored(notebook, tmp_path, monkeypatch, value):
    monkeypatch.setenv("MARL_CACHE", str(tmp_path))
    monkeypatch.setenv("GRADER_API_KEY", "plain-words-from-the-environment")
    notebook["PRICES"] = value
    with pytest.raises(UserError, match="get_price uses a credential") as error:
        load_config({"model": "m", "tools": {"price": notebook["get_price"]}})
    assert "plain" not in str(error.value)
    assert not any(tmp_path.iterdir())


def test_function_may_name_a_credential_that_it_reads_when_it_runs(notebook, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", "value-of-the-variable")
    notebook["PRICES"] = {"fields": ["password", "username"], "api_key": None, "key_env": "GRADER_API_KEY"}
    exec("import os\ndef get_key() -> str:\n    return os.environ[PRICES['key_env']]", notebook)
    config = load_config({"model": "m", "tools": {"key": notebook["get_key"]}})
    assert import_object(config.tools["key"].use, "")() == "value-of-the-variable"


def test_function_that_cannot_be_serialized_is_rejected():
    lock = threading.Lock()
    with pytest.raises(UserError, match=r"reward: the function lambda_\w+ uses .*lock"):
        marl.train({"model": "m", "reward": lambda answer, task: lock.locked()}, dry_run=True)


@pytest.mark.parametrize("is_released_run", [False, True])
def test_run_resumes_with_the_tool_caching_that_it_had(tmp_path, is_released_run):
    config = load_config({"model": "m", "tools": {"draw": "uuid:uuid4"}})
    run = RunDirectory(tmp_path / "run")
    with run.acquire(config, {}):
        run.append_metrics({"step": 0})
    if is_released_run:  # It stored `cache: null`.
        write_yaml(run.path / SETTINGS_FILE_NAME, config.model_dump(mode="json"))
    with run.acquire(config, {}) as resumed_config:
        assert resumed_config.tools["draw"].cache is is_released_run
    assert run.read_settings()["tools"]["draw"]["cache"] is is_released_run
