"""Parses the commands in deployment files with each program's own parser, without running them."""

import tomllib
import warnings

import typer.main

from marl.cli import app
from marl.config import load_config
from tests.conftest import ROOT
from tests.locks import read_lock

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Ray Serve's, about pydantic
    from ray.scripts.scripts import cli

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
GPU_LOCK = "constraints-gpu.txt"
RAY = read_lock(GPU_LOCK)["ray"]
ROLES = {"marl_learner", "marl_engine", "marl_worker", "marl_tools"}


def parse_train_command(words):
    assert words[:2] == ["marl", "train"]
    parameters = typer.main.get_command(app).commands["train"].make_context("train", words[2:]).params
    return load_config(parameters["recipe"], parameters["overrides"] or ())


def parse_ray_command(words):
    assert words[0] == "ray"
    return cli.commands[words[1]].make_context(words[1], words[2:]).params


def check_roles(nodes):
    """Assert that `nodes`, the Ray resources of each node type, cover every role, with 8 units for each GPU."""
    assert {name for resources in nodes for name in resources if name.startswith("marl_")} == ROLES
    for resources in nodes:
        assert resources.get("marl_learner", 0) + resources.get("marl_engine", 0) == 8 * resources.get("GPU", 0)
