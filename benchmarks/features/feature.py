"""The definition of a timed feature, and helpers that write its input and call its interfaces."""

import contextlib
import functools
import io
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import marl
from marl.cli import app

Calls = dict[str, Callable[[], Any]]
"""A function without arguments for each interface: `command`, `Python` or `HTTP`."""


@dataclass(frozen=True)
class Feature:
    name: str
    size: int
    unit: str
    prepare: Callable[[Path, int], Calls]
    """Write an input of the given size to an empty directory, and return the calls that process it."""
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """What must run during the calls, such as Ray. Consecutive features with the same context share it."""


def write_rows(path: Path, rows: Iterable[Any]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_config(directory: Path, settings: dict[str, Any]) -> str:
    """Write `settings` for a CPU as a YAML file, and return its path."""
    return write_rows(directory / "config.yaml", [settings | {"cluster": {"gpus": 0}}])


def run_command(*words: str) -> None:
    """Run `marl WORDS` in this process, and discard its output."""
    with contextlib.redirect_stdout(io.StringIO()):
        app(list(words), standalone_mode=False)


def build_calls(command: str, *arguments: str, **options: str | bool) -> Calls:
    """Return the calls of `marl COMMAND` and of its function in the Python API, with the same arguments."""
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    return {
        "command": functools.partial(run_command, *command.split(), *arguments, *flags),
        "Python": functools.partial(getattr(marl, command.replace(" ", "_")), *arguments, **options),
    }


def build_separate_calls(build: Callable[[str], Calls]) -> Calls:
    """Return each interface's call from `build(interface)`, for commands that would resume each other's output."""
    return {interface: build(interface)[interface] for interface in ("command", "Python")}
