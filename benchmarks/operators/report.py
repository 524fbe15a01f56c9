"""Formats the comparison as a Markdown table, with 95% bootstrap intervals over questions."""

from collections.abc import Mapping, Sequence
from statistics import mean

from benchmarks.operators.methods import METHODS, ONE_SAMPLE, SELF_CONSISTENCY, Method
from marl.evaluation.statistics import bootstrap_mean
from marl.records import ORACLE_SCORE_PREFIX, Episode

COLUMNS = (
    "Method",
    "F1",
    "Exact match",
    "Gain over one sample",
    "Gain over self-consistency",
    "Fraction of the way to pass@N",
    "Attempts",
    "Calls",
    "Tokens",
    "Unparsable replies",
)


def format_table(episodes: Mapping[Method, Sequence[Episode]]) -> str:
    """Return a row for each method, and one for pass@N: the best of self-consistency's attempts."""

    def get_scores(method: Method, name: str) -> list[float]:
        return [episode.scores[name] for episode in episodes[method]]

    one_sample = get_scores(ONE_SAMPLE, "f1")
    oracle_gain = mean(get_scores(SELF_CONSISTENCY, ORACLE_SCORE_PREFIX + "f1")) - mean(one_sample)

    def format_row(label: str, method: Method, prefix: str = "") -> Sequence[str]:
        scores = get_scores(method, prefix + "f1")
        return (
            label,
            f"{mean(scores):.3f}",
            f"{mean(get_scores(method, prefix + 'em')):.3f}",
            _format_gain(scores, one_sample),
            _format_gain(scores, get_scores(SELF_CONSISTENCY, "f1")),
            f"{(mean(scores) - mean(one_sample)) / oracle_gain:.2f}" if oracle_gain else "",
            f"{mean(episode.counts.get('attempts', 1) for episode in episodes[method]):.1f}",
            f"{mean(len(episode.turns) for episode in episodes[method]):.1f}",
            f"{mean(sum(sum(turn.usage) for turn in episode.turns) for episode in episodes[method]):,.0f}",
            f"{sum(episode.counts.get('unreadable', 0) for episode in episodes[method]):.0f}",
        )

    rows = [format_row(method.name, method) for method in dict.fromkeys((ONE_SAMPLE, *METHODS))]
    rows.append(format_row("pass@N (oracle)", SELF_CONSISTENCY, ORACLE_SCORE_PREFIX))
    return "".join(f"| {' | '.join(row)} |\n" for row in (COLUMNS, ["---"] * len(COLUMNS), *rows))


def _format_gain(scores: Sequence[float], baseline: Sequence[float]) -> str:
    if scores == baseline:
        return "0"
    gain = bootstrap_mean([score - baseline_score for score, baseline_score in zip(scores, baseline, strict=True)])
    return f"{gain.mean:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})"
