"""The commands `view` and `serve`."""

import contextlib
import os
import signal
import sys
import threading
import webbrowser
from typing import Annotated

import typer

from marl.api import serving as api
from marl.cli.app import Overrides, app, print_text


@app.command()
def view(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run directories or evaluation directories.")],
    port: Annotated[int | None, typer.Option(help="The port. Default: the first free port from 8300.")] = None,
    browser: Annotated[bool, typer.Option(help="Open a browser, if run from a terminal on a desktop.")] = True,
) -> None:
    """Show the metrics and episodes of finished or active runs in a browser."""
    with api.view(*runs, port=port) as viewer, contextlib.suppress(KeyboardInterrupt):
        print(f"Showing {viewer.url} until Ctrl-C.", flush=True)
        # Without a desktop, `webbrowser` would start a text browser in this terminal.
        if browser and sys.stdout.isatty() and _has_desktop():
            threading.Thread(target=webbrowser.open, args=(viewer.url,), daemon=True).start()
        viewer.wait()


@app.command()
def serve(
    source: Annotated[str, typer.Argument(help="A run directory, an export, a recipe or a YAML file.")],
    overrides: Overrides = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. A non-loopback address requires MARL_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 selects a free port.")] = 8000,
    follow: Annotated[bool, typer.Option("--follow", help="Deploy each new checkpoint of the run.")] = False,
) -> None:
    """Serve a trained team through an OpenAI-compatible API."""
    # Turn SIGTERM into an exception, so that cleanup also runs if the signal arrives during startup.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    with api.serve(source, *overrides or (), host=host, port=port, follow=follow) as server:
        print_text(f"Serving {server.version} at {server.url}")
        sys.stdout.flush()
        server.wait()


def _has_desktop() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
