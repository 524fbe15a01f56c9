"""The command `doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer

from marl.api import doctor as api
from marl.cli.app import Json, app, print_results


@app.command()
def doctor(
    address: Annotated[
        str | None, typer.Option(help="Also check the Ray cluster with this dashboard URL or host:port.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check this machine, and suggest a fix for each problem. Exit with status 1 if a problem would stop a run."""
    checks = api.doctor(address)
    lines = []
    for check in checks:
        lines.append(f"{check.status:<5} {check.name:<14} {check.found}")
        if check.mend:
            lines.append(f"{'':<21}{check.mend}")
    print_results(map(asdict, checks), lines, as_json)
    has_failure = any(check.status == "fail" for check in checks)
    raise typer.Exit(1 if has_failure else 0)
