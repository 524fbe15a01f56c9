"""Each command has a Python function with the same name and parameters."""

import inspect
from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

import marl
from marl.cli import app

TERMINAL_ONLY_PARAMETERS = {"as_json", "trace", "browser"}
JOB_CONTROL_PARAMETERS = {"wait", "follow", "stop"}
"""In Python, `marl.submit` returns a job without waiting, and `marl.job` returns an existing one."""


def iter_commands(group, prefix=""):
    """Yield each command with the name of its Python function, such as `data_show`."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from iter_commands(command, f"{name}_")
        else:
            yield prefix + name, command


@pytest.mark.parametrize(("name", "command"), list(iter_commands(typer.main.get_command(app))))
def test_command_and_function_have_the_same_parameters(name, command):
    # A repeatable option has a plural name in Python.
    command_parameters = {parameter.name.removesuffix("s") for parameter in command.params} - TERMINAL_ONLY_PARAMETERS
    if name == "submit":
        command_parameters -= JOB_CONTROL_PARAMETERS
    signature = inspect.signature(getattr(marl, name))
    function_parameters = {parameter.removesuffix("s") for parameter in signature.parameters} - {"quiet"}
    assert command_parameters == function_parameters
    assert name in marl.__all__


def test_version_option_prints_the_package_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == version("marl-agents") + "\n"
