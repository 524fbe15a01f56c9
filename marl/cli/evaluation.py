"""The commands `eval`, `compare`, `ask` and `score`."""

import contextlib
import json
from typing import Annotated, Any

import typer

from marl.api import evaluation as api
from marl.cli.app import Json, Overrides, Source, app, print_results, print_text
from marl.errors import UserError
from marl.reporting.console import format_transcript
from marl.reporting.tables import format_comparison_report, format_evaluation_report, format_sweep_report

EvaluationPath = Annotated[
    str,
    typer.Argument(
        help="A run directory, a checkpoint, a directory of predictions or an eval-N.parquet file. "
        "For several seeds, a quoted glob or a comma-separated list."
    ),
]


@app.command()
def eval(
    source: Source,
    overrides: Overrides = None,
    out: Annotated[
        str | None, typer.Option(help="The output directory for predictions. Default: named by a hash of the settings.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Evaluate a run's latest checkpoint, or a recipe's untrained model. Repeating the command resumes it."""
    metrics = api.eval(source, *overrides or (), out=out)
    report = format_sweep_report(metrics) if "eval/methods" in metrics else format_evaluation_report(metrics)
    print_results([metrics], [report], as_json)


@app.command()
def compare(first: EvaluationPath, second: EvaluationPath, as_json: Json = False) -> None:
    """Compare two evaluations: print the scores of SECOND minus those of FIRST, paired by question."""
    metrics = api.compare(first, second)
    print_results([metrics], [format_comparison_report(metrics)], as_json)


@app.command()
def ask(
    source: Source,
    question: Annotated[str, typer.Argument(help="The question, in quotes.")],
    overrides: Overrides = None,
    trace: Annotated[bool, typer.Option("--trace", help="Also print the turns and tool calls, in order.")] = False,
    gold: Annotated[
        list[str] | None, typer.Option(help="A gold answer. Runs the reward and implies --trace. May be repeated.")
    ] = None,
    metadata: Annotated[
        str | None, typer.Option(help="A row's other columns, as a JSON object. Runs the reward and implies --trace.")
    ] = None,
) -> None:
    """Run the workflow on one question, and print the answer."""
    episode = api.ask(source, question, *overrides or (), gold=gold or (), metadata=_parse_metadata(metadata))
    print_text(format_transcript(episode) if trace or episode.scores else episode.answer)


def _parse_metadata(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(metadata := json.loads(text), dict):
            return metadata
    raise UserError("""--metadata must be a JSON object, such as '{"seed": 3}'.""")


@app.command()
def score(
    file: Annotated[str, typer.Argument(help="A file with the columns `prediction` and `answers`.")],
    reward: Annotated[
        str | None, typer.Option(help="The reward, such as em, squad_em, math or file.py:function.")
    ] = None,
    settings: Annotated[
        str | None, typer.Option(help="Use the reward of this recipe, YAML file, run or export.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score existing predictions against their gold answers."""
    scores = api.score(file, reward, settings)
    rewards = "".join(f", {name} {value:.3f}" for name, value in scores.items() if name.startswith("reward"))
    failures = f", {scores['failed']} of which failed and are not scored" if scores.get("failed") else ""
    summary = f"F1 {scores['f1']:.3f}, EM {scores['em']:.3f}{rewards} on {scores['count']} rows{failures}"
    print_results([scores], [summary], as_json)
