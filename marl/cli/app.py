"""The Typer application, and the parameters and output helpers that commands share.

Each command calls the function of the same name in `marl.api`, and prints the result.
"""

import json
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from marl.config import list_recipes
from marl.reporting.console import escape_control_characters

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data_app = typer.Typer(help="Inspect datasets, filter them, and generate fine-tuning data.", no_args_is_help=True)
app.add_typer(data_app, name="data")

Source = Annotated[str, typer.Argument(help=f"A recipe ({', '.join(list_recipes())}), a YAML file or a run directory.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override, such as seed=1.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, one object per line.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_text(version("marl-agents"))
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train teams of LLM agents by reinforcement learning on Ray."""


def print_results(rows: Iterable[dict[str, Any]], lines: Iterable[str], as_json: bool) -> None:
    """Print `rows` as JSON Lines if `as_json`, and otherwise print `lines`."""
    if as_json:
        for row in rows:
            print(json.dumps(row))
    else:
        for line in lines:
            print_text(line)


def print_text(text: str) -> None:
    """Print `text` with its control characters escaped, because it may come from a model or a dataset."""
    print(escape_control_characters(text))
