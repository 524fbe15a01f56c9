"""The result of a training run: its metrics, and how its held-out score changed."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from marl.evaluation.episode_metrics import PairingKey, Prediction, compute_question_means
from marl.evaluation.statistics import ConfidenceInterval, bootstrap_paired_difference
from marl.records import Episode, Metrics
from marl.runs.run_directory import RunDirectory


@dataclass(frozen=True)
class Trained:
    """The result of `train` or `sft`."""

    dir: Path
    """The run directory."""
    plan: str
    """The description of the run that is printed before it starts."""
    metrics: list[Metrics] = field(default_factory=list, repr=False)
    """The rows of `metrics.jsonl`."""
    before: Metrics | None = None
    """The metrics of the first evaluation since the code last changed."""
    after: Metrics | None = None
    """The metrics of the last evaluation."""
    gain: ConfidenceInterval | None = None
    """The change in `score` from the first evaluation to the last, paired by question."""
    score: str = "f1"
    """The summary metric: `f1`, `reward` if that does not measure word overlap, or a held-out `loss`."""
    example: Episode | None = field(default=None, repr=False)
    """The first episode of the last evaluation."""
    regression: str | None = None
    """A warning that names each held-out score that is lower after training than before, or None if none is."""
    code_change: str | None = None
    """A notice that the user's code or a built-in reward changed during or after the run, or None if none did."""


def summarize_run(run: RunDirectory, description: str, score: str) -> Trained:
    """Compare the metric `score` between the first and the last evaluation of `run` with its latest code."""
    from marl.runs.episode_store import read_groups

    metrics = run.read_metrics()
    first_step = run.read_code_history().last_change_step
    evaluations = [row for step, row in run.read_evaluations().items() if step >= first_step]
    if not evaluations:
        return Trained(run.path, description, metrics, score=score)
    before = evaluations[0]
    after = evaluations[-1]
    if first_step and before is after:
        return Trained(run.path, description, metrics, after=after, score="loss" if "eval/loss" in after else score)
    if "eval/loss" in after:
        return Trained(run.path, description, metrics, before, after, score="loss")
    before_path = run.get_episodes_path("eval", before["step"])
    after_path = run.get_episodes_path("eval", after["step"])
    gain = None
    example = None
    if before_path.exists() and after_path.exists():  # They may have been deleted to free disk space.
        gain = bootstrap_paired_difference(
            _read_question_means(before_path, score), _read_question_means(after_path, score)
        )
        first_group, _ = next(read_groups(after_path))
        example = first_group.episodes[0]
    regression = _describe_regression(before, after, score, gain)
    return Trained(run.path, description, metrics, before, after, gain, score, example, regression)


def _read_question_means(path: Path, score: str) -> dict[PairingKey, float]:
    """Return the mean `score` of each distinct question in an evaluation's episode file."""
    from marl.runs.episode_store import read_episode_summaries

    return compute_question_means([list(map(Prediction.from_episode, read_episode_summaries(path)))], score)


def _describe_regression(before: Metrics, after: Metrics, score: str, gain: ConfidenceInterval | None) -> str | None:
    """Return a warning if `score` fell between two evaluations. With `score="f1"`, exact match is checked too."""
    labels = {"f1": "F1", "em": "exact match"} if score == "f1" else {"reward": "reward"}
    decreases = {}
    for name, label in labels.items():
        first, last = before[f"eval/{name}"], after[f"eval/{name}"]
        if first is not None and last is not None and last < first and not math.isclose(first, last):
            decreases[name] = f"{label} fell from {first:.3f} to {last:.3f}"
    if not decreases:
        return None
    sentences = [f"Warning: held-out {' and '.join(decreases.values())}."]
    if score in decreases and gain:
        if gain.high < 0:
            sentences.append(f"Training made the model worse: the 95% paired interval of {labels[score]} is below 0.")
        elif gain.low <= 0:
            sentences.append(f"The 95% paired interval of {labels[score]} includes 0, so the decrease may be noise.")
    sentences.append("Compare the answers before and after training with `marl view`.")
    return " ".join(sentences)
