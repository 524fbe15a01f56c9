"""Format evaluations, comparisons and refinement sweeps as text tables."""

from collections.abc import Iterator, Sequence

from marl.records import Metrics


def format_evaluation_report(metrics: Metrics) -> str:
    """Format `eval/` metrics as a table of scores by dataset, a table of usage by role, and a summary of failures."""
    metrics = {key.removeprefix("eval/"): value for key, value in metrics.items()}
    notes = [f"Intervals are 95%, over questions. The predictions are in {metrics['dir']}"]
    if metrics["failed"]:
        notes.append(f"{metrics['failed']:,} episodes failed and are in no score. The same command tries them again.")
        notes += [f"{count:>6,} x {error}" for error, count in metrics["errors"].items()]
    return "\n\n".join([_format_score_table(metrics), _format_usage_table(metrics), "\n".join(notes)])


def format_comparison_report(metrics: Metrics) -> str:
    """Format the result of `compare_evaluations` as a table with a row for each dataset and score."""
    rows = [["", "questions", "score", "first", "second", "difference"]]
    for label, dataset_metrics in _iter_dataset_metrics(metrics):
        for index, name in enumerate(_get_score_names(metrics)):
            label_cells = [label, f"{dataset_metrics['questions']:,}"] if index == 0 else ["", ""]
            first_mean = format_interval(dataset_metrics, f"{name}/first")
            second_mean = format_interval(dataset_metrics, f"{name}/second")
            rows.append([*label_cells, name, first_mean, second_mean, format_interval(dataset_metrics, name, "+")])
    note = "Intervals are 95%, paired by question."
    if metrics["first_runs"] + metrics["second_runs"] > 2:
        note = (
            f"Scores are means of {metrics['first_runs']} and {metrics['second_runs']} runs. Intervals are 95%, paired "
            "by question, and include the variation between the runs of each side."
        )
    if metrics["only_first"] or metrics["only_second"]:
        note += (
            f" Left out: {metrics['only_first']:,} that only the first scored, {metrics['only_second']:,} the second."
        )
    if "reward" not in metrics:
        note += " Their rewards are defined differently, and are not compared."
    if metrics["rescored"]:
        note += " They were scored by different releases, so F1 and EM are computed again from the stored answers."
    return f"first   {metrics['first']}\nsecond  {metrics['second']}\n\n{format_table(rows)}\n\n{note}"


def format_sweep_report(metrics: Metrics) -> str:
    """Format `eval/methods` as a table with a row for each refinement method and budget."""
    rows = [["method", "budget", "reward", "em", "reward over one sample", "calls", "tokens", "unreadable", "failed"]]
    for method_metrics in metrics["eval/methods"]:
        unreadable_fraction = method_metrics["unreadable"]
        rows.append(
            [
                method_metrics["method"],
                str(method_metrics["budget"] or "-"),
                format_interval(method_metrics, "reward"),
                format_interval(method_metrics, "em"),
                format_interval(method_metrics, "gain", "+"),
                f"{method_metrics['calls']:.1f}",
                f"{method_metrics['tokens']:,.0f}",
                "-" if unreadable_fraction is None else f"{unreadable_fraction:.1%}",
                f"{method_metrics['failed']:,}",
            ]
        )
    return (
        f"{format_table(rows)}\n\nIntervals are 95%, over {metrics['eval/questions']:,} questions. "
        f"Calls and tokens are for one answer, with the operator's.\nThe plot is {metrics['eval/plot']}"
    )


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align `rows` in columns: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def format_interval(metrics: Metrics, name: str, sign: str = "") -> str:
    """Format the metric `name` as `mean [low, high]`, or `-` if it is missing. `sign="+"` also shows plus signs."""
    if metrics.get(name) is None:
        return "-"
    mean = f"{metrics[name]:{sign}.3f}"
    bounds = [f"{metrics[key]:{sign}.3f}" for key in (f"{name}/low", f"{name}/high") if key in metrics]
    return f"{mean} [{', '.join(bounds)}]" if bounds else mean


def _format_score_table(metrics: Metrics) -> str:
    """Format the scores of each dataset, of all questions together, and their macro average."""
    score_names = _get_score_names(metrics)
    rows = [["", "questions", "failed", *score_names]]
    for label, dataset_metrics in _iter_dataset_metrics(metrics):
        intervals = [format_interval(dataset_metrics, name) for name in score_names]
        rows.append([label, f"{dataset_metrics['questions']:,}", f"{dataset_metrics['failed']:,}", *intervals])
    if "macro/f1" in metrics:
        rows.append(["mean of sets", "", "", *(format_interval(metrics, f"macro/{name}") for name in score_names)])
    return format_table(rows)


def _format_usage_table(metrics: Metrics) -> str:
    """Format each role's mean turns, tokens and tool calls per episode."""
    rows = [["an episode", "turns", "prompt tokens", "reply tokens", "tool calls"]]
    for role in (key.removesuffix("/truncated") for key in metrics if key.endswith("/truncated")):
        if role.startswith(("sets/", "counts")):
            continue
        turns = metrics[f"{role}/turns"]
        prompt_tokens = turns * metrics[f"{role}/prompt_tokens"]
        reply_tokens = turns * metrics[f"{role}/reply_tokens"]
        tool_calls = metrics[f"{role}/tool_calls"]
        rows.append([role, f"{turns:.2f}", f"{prompt_tokens:,.0f}", f"{reply_tokens:,.0f}", f"{tool_calls:.2f}"])
    return format_table(rows)


def _get_score_names(metrics: Metrics) -> list[str]:
    """Return the names of the overall metrics that have a confidence interval."""
    return [key for key in metrics if f"{key}/low" in metrics and not key.startswith("sets/")]


def _iter_dataset_metrics(metrics: Metrics) -> Iterator[tuple[str, Metrics]]:
    """Yield each dataset's name with its metrics, without their `sets/<name>/` prefix, and then `("all", metrics)`."""
    for prefix in (key.removesuffix("questions") for key in metrics if key.endswith("/questions")):
        if prefix.startswith("sets/") and not prefix.endswith("/counts/"):
            name = prefix.removeprefix("sets/").removesuffix("/")
            yield name, {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
    yield "all", metrics
