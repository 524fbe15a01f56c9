"""The commands `index`, `search`, `data show`, `data curate` and `data refine`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from marl.api import curation
from marl.api import data as api
from marl.cli.app import Json, Overrides, Source, app, data_app, print_results
from marl.records import Task

Corpus = Annotated[str, typer.Argument(help="A file, a quoted glob, an hf:// path, or a directory of documents.")]
SearchOverrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Search settings, such as search.kind=hybrid.")
]
DataOverrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Data settings, such as data.answer_column=label.")
]


@app.command()
def index(corpus: Corpus, overrides: SearchOverrides = None, as_json: Json = False) -> None:
    """Build the search index of a corpus, unless it is up to date."""
    info = api.index(corpus, *overrides or ())
    row = {"dir": str(info.dir), "passages": info.passages}
    print_results([row], [f"{info.passages:,} passages are indexed in {info.dir}"], as_json)


@app.command()
def search(
    corpus: Corpus,
    query: Annotated[str, typer.Argument(help="The search query, in quotes.")],
    overrides: SearchOverrides = None,
    top_k: Annotated[int | None, typer.Option(help="The number of passages to return. Default: 10.")] = None,
    as_json: Json = False,
) -> None:
    """Search a corpus, or a Search-R1 retrieval server given by its URL. The index is built on first use."""
    passages = api.search(corpus, query, *overrides or (), top_k=top_k)
    lines = (f"{passage.score:7.4g}  [{passage.id}] {passage.title}\n         {passage.text}" for passage in passages)
    print_results(map(asdict, passages), lines, as_json)


@data_app.command("curate")
def data_curate(
    source: Source,
    out: Annotated[str, typer.Argument(help="The .jsonl file to write.")],
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(help="The number of episodes per question.")] = 16,
    least: Annotated[int, typer.Option(help="The minimum number of passing episodes for a question to be kept.")] = 1,
    most: Annotated[
        int | None, typer.Option(help="The maximum number of passing episodes. Default: 3/4 of --samples.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Deduplicate the questions of data.train, and filter them by pass rate. Repeating the command resumes it."""
    counts = curation.data_curate(source, out, *overrides or (), samples=samples, least=least, most=most)
    lines = [
        "Kept {kept:,} of {read:,} questions in {out}".format(**counts),
        "Excluded: {duplicates:,} duplicates, {too_hard:,} too hard, {too_easy:,} too easy.".format(**counts),
    ]
    if counts["undecided"]:
        lines.append(
            f"{counts['undecided']:,} are undecided because episodes failed. Repeat the command to retry them."
        )
    print_results([counts], lines, as_json)


@data_app.command("refine")
def data_refine(
    source: Source,
    out: Annotated[str, typer.Argument(help="The output directory for the four .jsonl files.")],
    overrides: Overrides = None,
    limit: Annotated[int | None, typer.Option(help="The maximum number of questions to refine.")] = None,
    as_json: Json = False,
) -> None:
    """Run MARINE on the training questions, and write data for `marl sft` and TRL. Repeating it resumes it."""
    counts = curation.data_refine(source, out, *overrides or (), limit=limit)
    lines = ["Wrote {sft:,} trajectories and {dpo:,} pairs from {questions:,} questions in {out}".format(**counts)]
    lines.append("Wrote {conversations:,} conversations for `marl sft` to {out}/conversations.jsonl".format(**counts))
    lines.append("Wrote {verdicts:,} verdicts for `marl sft` to {out}/verdicts.jsonl".format(**counts))
    if counts["failed"]:
        lines.append(f"{counts['failed']:,} episodes failed. Repeat the command to retry them.")
    print_results([counts], lines, as_json)


@data_app.command("show")
def data_show(
    file: Annotated[str, typer.Argument(help="A file, a quoted glob, an hf:// path or a hub id.")],
    overrides: DataOverrides = None,
    as_json: Json = False,
) -> None:
    """Print the questions and the gold answers of a dataset, as training would read them."""
    tasks = api.data_show(file, *overrides or ())
    print_results(map(_format_task_fields, tasks), map(_format_task_line, tasks), as_json)


def _format_task_fields(task: Task) -> dict[str, Any]:
    optional_fields = {"messages": task.messages, "options": task.options}
    fields = {"id": task.id, "question": task.question, "answers": task.answers}
    return fields | {name: value for name, value in optional_fields.items() if value}


def _format_task_line(task: Task) -> str:
    """Return the id, the whole prompt or else the seed, and the gold answers of `task`."""
    chat = "\n".join(f"{message['role']}: {message['content']}" for message in task.messages)
    answers = f"  ->  {' | '.join(task.answers)}" if task.is_labeled else ""
    return f"[{task.id}] {chat or task.question or task.redact_answers().metadata}{answers}"
