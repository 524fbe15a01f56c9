"""Aggregate episodes into training and evaluation metrics. docs/metrics.md defines each metric."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from marl.algorithms.normalization import has_variance
from marl.algorithms.role_rewards import has_reward_variance, list_role_returns
from marl.evaluation.statistics import bootstrap_mean, compute_mean, compute_pass_at_k
from marl.records import Episode, Group, Metrics, Note, Task

PASS_TOLERANCE = 1e-9
"""In floating point, reward weights such as 0.7, 0.2 and 0.1 do not sum to exactly 1."""

PairingKey = tuple[str, frozenset[str], str]
"""The text of a question with whitespace normalized, its gold answers, and its ID if those do not identify it."""


@dataclass(frozen=True, slots=True)
class Prediction:
    """An episode without its turns and tool calls: enough for every metric, and small enough to keep millions."""

    task: Task
    answer: str
    scores: dict[str, float]
    error: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    usage: dict[str, dict[str, int]] = field(default_factory=dict)
    """Turn, token and tool call totals by role. Tool calls made before any turn are under the empty string."""
    notes: tuple[Note, ...] = ()
    """Only the notes that record how refinement ended."""

    @classmethod
    def from_episode(cls, episode: Episode) -> Self:
        """Summarize `episode`, replacing its turns and tool calls by usage totals."""
        usage: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for turn in episode.turns:
            role_usage = usage[turn.role]
            token_counts = turn.usage
            role_usage["turns"] += 1
            role_usage["prompt_tokens"] += token_counts.prompt
            role_usage["reply_tokens"] += token_counts.reply
            role_usage["cached_tokens"] += turn.cached
            role_usage["truncated"] += turn.stop == "length"
        for call in episode.calls:
            usage[call.role]["tool_calls"] += 1
            usage[call.role]["cached_calls"] += call.cached
        totals = {role: dict(role_usage) for role, role_usage in usage.items()}
        notes = tuple(note for note in episode.notes if note["kind"] in ("refined", "rewards"))
        return cls(episode.task, episode.answer, episode.scores, episode.error, episode.counts, totals, notes)


def select_scored_predictions(predictions: Iterable[Prediction]) -> list[Prediction]:
    """Return the predictions whose episodes did not fail."""
    return [prediction for prediction in predictions if prediction.error is None]


def compute_prediction_metrics(predictions: Sequence[Prediction]) -> Metrics:
    """Return mean scores, counters and usage by role. Failed episodes are counted, but excluded from every mean."""
    scored = select_scored_predictions(predictions)
    metrics: Metrics = {name: compute_mean_score(scored, name) for name in get_score_names(scored)}
    metrics |= {"count": len(predictions), "failed": len(predictions) - len(scored)}
    counts = Counter({"capped": 0})
    usage: dict[str, Counter[str]] = defaultdict(Counter)
    for prediction in scored:
        counts.update(prediction.counts)
        for role, prediction_usage in prediction.usage.items():
            usage[role].update(prediction_usage)
    metrics |= {f"counts/{name}": count / max(len(scored), 1) for name, count in sorted(counts.items())}
    if counts["gateway_calls"]:
        metrics["fork_rate"] = counts["gateway_forks"] / counts["gateway_calls"]
    total_usage = sum(usage.values(), Counter())
    tool_call_count = total_usage["tool_calls"]
    metrics["tools/calls"] = tool_call_count / len(scored) if scored else None
    metrics["tools/cache_hits"] = total_usage["cached_calls"] / tool_call_count if tool_call_count else None
    for role in sorted(usage.keys() - {""}):
        role_usage = usage[role]
        for name in ("turns", "tool_calls"):
            metrics[f"{role}/{name}"] = role_usage[name] / len(scored)
        for name in ("prompt_tokens", "reply_tokens", "truncated"):
            metrics[f"{role}/{name}"] = role_usage[name] / role_usage["turns"]
        metrics[f"{role}/cache_hits"] = role_usage["cached_tokens"] / role_usage["prompt_tokens"]
    return metrics


def compute_group_metrics(groups: Sequence[Group], step: int) -> Metrics:
    """Return the metrics of the groups sampled for training step `step`, including their staleness.

    `flat_groups` is the fraction of groups whose rewards have no variance.
    """
    predictions = [Prediction.from_episode(episode) for group in groups for episode in group.episodes]
    metrics = compute_prediction_metrics(predictions)
    metrics["flat_groups"] = compute_mean(not has_reward_variance(group) for group in groups)
    turns = [turn for group in groups for episode in group.scored_episodes for turn in episode.turns]
    for role in sorted({turn.role for turn in turns}):
        metrics[f"{role}/flat_groups"] = compute_mean(
            not has_variance(list_role_returns(group, role)) for group in groups
        )
    staleness = [step - 1 - turn.versions[0].step for turn in turns if turn.trainable]
    metrics["staleness"] = compute_mean(staleness)
    metrics["staleness/max"] = max(staleness, default=0)
    metrics["tokens/sampled"] = sum(len(turn.tokens) for turn in turns)
    return metrics


def compute_evaluation_metrics(questions: Sequence[Sequence[Prediction]], pass_mark: float) -> Metrics:
    """Return the `eval/` metrics over all questions and, with several datasets, by dataset and macro-averaged.

    Args:
        questions: The samples of each question.
        pass_mark: The minimum reward at which a sample counts toward pass@k.
    """
    metrics = _compute_question_metrics(questions, pass_mark)
    questions_by_source: dict[str, list[Sequence[Prediction]]] = defaultdict(list)
    for samples in questions:
        questions_by_source[samples[0].task.source].append(samples)
    if len(questions_by_source) > 1:
        metrics_by_source = {
            source: _compute_question_metrics(source_questions, pass_mark)
            for source, source_questions in questions_by_source.items()
        }
        score_names = [name for name in metrics if f"{name}/low" in metrics]
        for name in score_names:
            means: list[Any] = [source_metrics.get(name) for source_metrics in metrics_by_source.values()]
            metrics[f"macro/{name}"] = None if None in means else compute_mean(means)
        for source, source_metrics in metrics_by_source.items():
            metrics |= {f"sets/{source}/{name}": value for name, value in source_metrics.items()}
    return {f"eval/{name}": value for name, value in metrics.items()}


def get_score_names(predictions: Iterable[Prediction]) -> list[str]:
    """Return `reward`, `f1` and `em`, followed by the other score names in order of appearance."""
    names = (name for prediction in predictions for name in prediction.scores)
    return list(dict.fromkeys(["reward", "f1", "em", *names]))


def compute_mean_score(predictions: Iterable[Prediction], score_name: str) -> float | None:
    """Return the mean of `score_name` over the predictions that have it, or None if none does.

    A failed episode has no scores, and a role that took no turn has no role reward.
    """
    return compute_mean(prediction.scores[score_name] for prediction in predictions if score_name in prediction.scores)


def get_pairing_key(task: Task) -> PairingKey:
    """Return the key that `task` shares with its copies, in one dataset and across evaluations.

    It includes the answers, because a text such as "In what year?" is a different question in another context. Rows
    without answers may differ only in columns that are not stored, such as an environment's seed, so their ID counts.
    """
    row_id = "" if task.question and task.answers else f"{task.source} {task.id}"
    return " ".join(task.question.split()), frozenset(task.answers), row_id


def compute_question_means(questions: Iterable[Sequence[Prediction]], score_name: str) -> dict[PairingKey, float]:
    """Return the mean `score_name` of each distinct question, omitting questions without that score."""
    return _average_by_question(
        (prediction.task, prediction.scores[score_name])
        for samples in questions
        for prediction in samples
        if score_name in prediction.scores
    )


def count_passes(predictions: Iterable[Prediction], pass_mark: float) -> int:
    """Return the number of successful episodes whose reward is at least `pass_mark`."""
    scored = select_scored_predictions(predictions)
    return sum(prediction.scores["reward"] >= pass_mark - PASS_TOLERANCE for prediction in scored)


def _average_by_question(values: Iterable[tuple[Task, float]]) -> dict[PairingKey, float]:
    """Return the mean of the values of each distinct question."""
    values_by_key = defaultdict(list)
    for task, value in values:
        values_by_key[get_pairing_key(task)].append(value)
    return {key: sum(question_values) / len(question_values) for key, question_values in values_by_key.items()}


def _compute_question_metrics(questions: Sequence[Sequence[Prediction]], pass_mark: float) -> Metrics:
    """Return prediction metrics and pass@k, with scores averaged and bootstrapped over questions.

    The question is the sampling unit, so each has the same weight, however often the dataset repeats it and however
    many of its samples failed.
    """
    metrics = compute_prediction_metrics([prediction for samples in questions for prediction in samples])
    metrics["questions"] = len({get_pairing_key(samples[0].task) for samples in questions})
    scored_questions = [samples for samples in map(select_scored_predictions, questions) if samples]
    score_names = get_score_names(prediction for samples in scored_questions for prediction in samples)
    values_by_name = {name: compute_question_means(scored_questions, name) for name in score_names}
    max_sample_count = max(map(len, questions))
    if max_sample_count > 1:
        counts = [(samples[0].task, len(samples), count_passes(samples, pass_mark)) for samples in scored_questions]
        powers_of_two = {2**exponent for exponent in range(max_sample_count.bit_length())}
        for k in sorted(powers_of_two | {max_sample_count}):
            values_by_name[f"pass@{k}"] = _average_by_question(
                (task, compute_pass_at_k(k, sample_count, pass_count))
                for task, sample_count, pass_count in counts
                if sample_count >= k
            )
    for name, values in values_by_name.items():
        if values:
            metrics |= bootstrap_mean(list(values.values())).to_metrics(name)
    return metrics
