"""The `marl` command."""

import gc
import io
import sys

# Importing a module registers its commands, and the help lists them in this order.
from marl.cli import training, evaluation, serving, cluster, data, doctor  # noqa: F401  # isort: skip
from marl.cli.app import app
from marl.errors import UserError
from marl.reporting.console import escape_control_characters


def main() -> None:
    """Run the command in `sys.argv`. Print a UserError without a traceback, and exit with status 1."""
    gc.set_threshold(100_000)  # At the default threshold, garbage collection takes a third of torch's import time.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except UserError as error:
        message = " ".join([str(error), *getattr(error, "__notes__", ())])
        sys.exit(f"marl: {escape_control_characters(message)}")
