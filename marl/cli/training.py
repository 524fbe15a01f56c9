"""The commands `train`, `sft` and `export`."""

from typing import Annotated, Literal

import typer

from marl.api import export as export_api
from marl.api import training as training_api
from marl.cli.app import Overrides, Source, app, print_text
from marl.reporting.console import format_transcript

DryRun = Annotated[bool, typer.Option("--dry-run", help="Validate the settings and print the plan, without training.")]


@app.command()
def train(recipe: Source, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Train a team. Repeating the command resumes the run."""
    _print_result(training_api.run_training(recipe, *overrides or (), dry_run=dry_run), dry_run)


@app.command()
def sft(
    recipe: Source,
    overrides: Overrides = None,
    epochs: Annotated[float | None, typer.Option(help="The passes over the data, in place of train.steps.")] = None,
    dry_run: DryRun = False,
) -> None:
    """Fine-tune a team on the conversations in data.train. Repeating the command resumes the run."""
    result = training_api.run_training(recipe, *overrides or (), dry_run=dry_run, supervised=True, epochs=epochs)
    _print_result(result, dry_run)


def _print_result(result: training_api.Trained, dry_run: bool) -> None:
    if dry_run:
        print_text(result.plan)
        return
    if result.example:
        print_text(f"\n{format_transcript(result.example)}\n")
    if result.before and result.after and result.gain:
        label = "F1" if result.score == "f1" else result.score
        key = f"eval/{result.score}"
        print_text(
            f"Held-out {label}: {result.before[key]:.3f} before, {result.after[key]:.3f} after "
            f"({result.gain.mean:+.3f}, 95% paired interval {result.gain.low:+.3f} to {result.gain.high:+.3f})"
        )
    if result.code_change:
        print_text(result.code_change)
    if result.regression:
        print_text(result.regression)
    print_text(f"The run is in {result.dir}")


@app.command()
def export(
    run: Annotated[str, typer.Argument(help="A run directory, or one of its checkpoints.")],
    out: Annotated[str, typer.Argument(help="The output directory, which must be new or empty.")],
    overrides: Overrides = None,
    dtype: Annotated[
        Literal["bfloat16", "float32"] | None,
        typer.Option(help="The dtype of the weights. Default: the run's dtype, or float32 with --merge."),
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge each adapter into a copy of its base model.")] = False,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Omit the settings, code, search index and untrained models.")
    ] = False,
) -> None:
    """Export a run's team to a directory that marl can serve, with weights that transformers, PEFT and vLLM load."""
    output_directory = export_api.export(run, out, dtype, merge, weights_only, overrides or ())
    print_text(f"The export is in {output_directory}")
