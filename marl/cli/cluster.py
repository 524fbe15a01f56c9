"""The commands `submit`, `status` and `scale`."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from marl.api import cluster as api
from marl.cli.app import Json, Overrides, app, print_results, print_text
from marl.errors import UserError
from marl.reporting.console import escape_control_characters

Address = Annotated[
    str | None, typer.Option(help="The URL of the cluster's Ray Jobs API, such as http://127.0.0.1:8265.")
]


@app.command()
def submit(
    recipe: Annotated[str | None, typer.Argument(help="A recipe or a YAML file.")] = None,
    overrides: Overrides = None,
    address: Address = None,
    secret: Annotated[
        list[str] | None, typer.Option(metavar="VARIABLE", help="Pass this environment variable to the job.")
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Also upload this file or directory with the job.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Stream the job's logs, and exit with its exit code.")] = True,
    follow: Annotated[
        str | None, typer.Option(metavar="JOB", help="Stream the logs of an existing job instead of submitting one.")
    ] = None,
    stop: Annotated[
        str | None, typer.Option(metavar="JOB", help="Make an existing job save a checkpoint and stop.")
    ] = None,
) -> None:
    """Submit a training job to a Ray cluster. Repeating the command resumes the run."""
    if sum(map(bool, (recipe, follow, stop))) != 1:
        raise UserError("Pass exactly one of a recipe, --follow JOB and --stop JOB.")
    if stop:
        api.job(stop, address).stop()
        print_text(f"{stop} has ended.")
        return
    if recipe:
        job = api.submit(recipe, *overrides or (), address=address, secrets=secret or (), include=include or ())
        print_text(job.id)
    else:
        job = api.job(str(follow), address)
    if wait:
        try:
            sys.exit(job.wait(lambda text: print(escape_control_characters(text), end="", flush=True)))
        except KeyboardInterrupt:
            print_text(f"The job is still running. To stop it: marl submit --address {job.address} --stop {job.id}")
            raise


@app.command()
def status(
    run: Annotated[str | None, typer.Argument(help="A run directory. Omit it to list the cluster's jobs.")] = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Show the progress of a run and the state of its pools."""
    if run is None:
        jobs = api.jobs(address)
        print_results(jobs, (f"{job['id']}  {job['state']:<9}  {job['run']}" for job in jobs), as_json)
        return
    report = api.status(run, address)
    print_results([report], _format_status(report), as_json)


@app.command()
def scale(
    run: Annotated[str, typer.Argument(help="A run directory.")],
    pool: Annotated[str, typer.Argument(help="The name of an engine pool, `rollout` or `tools`.")],
    size: Annotated[str, typer.Argument(help="The number of replicas, or `auto` to resume autoscaling.")],
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Resize a pool without stopping its run."""
    if size != "auto" and not size.isdecimal():
        raise UserError(f"The size must be a positive integer or `auto`, not {size}.")
    fixed_sizes = api.scale(run, pool, None if size == "auto" else int(size), address)
    message = f"{pool} is held at {size}." if pool in fixed_sizes else f"{pool} autoscales with its load."
    print_results([fixed_sizes], [message], as_json)


def _format_status(report: dict[str, Any]) -> Iterator[str]:
    """Yield one line for the run, one for its error if it has one, and one for each pool."""
    reward = "" if report["reward"] is None else f", reward {report['reward']:.3f}"
    yield f"{report['state']}: step {report['step']} of {report['steps']}{reward}, saved at step {report['checkpoint']}"
    if "error" in report:
        yield report["error"]
    for name, pool in report["pools"].items():
        state_counts = Counter(replica["state"] for replica in pool["members"])
        replicas = ", ".join(f"{count} {state}" for state, count in state_counts.items())
        limits = f"held at {pool['size']}" if pool["fixed"] else f"{pool['min']} to {pool['max']}"
        load = sum(replica["load"] for replica in pool["members"])
        yield f"  {name:<12} {replicas} ({limits}); {load} in flight; {pool['replaced']} replaced"
