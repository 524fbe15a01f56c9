"""Compare refinement methods and call budgets by their scores and their costs."""

from collections.abc import Sequence

from marl.config.refine import RefineConfig
from marl.evaluation.episode_metrics import PairingKey, Prediction, compute_question_means, select_scored_predictions
from marl.evaluation.statistics import bootstrap_mean, bootstrap_paired_difference, compute_mean
from marl.records import ORACLE_SCORE_PREFIX, Metrics

QuestionSamples = Sequence[Sequence[Prediction]]
SCORE_NAMES = ("reward", "f1", "em")
ONE_SAMPLE = "one sample"
"""The label of the baseline without refinement."""
PASS_AT_N = "pass@N"
"""The label of the oracle that selects the best of self-consistency's samples."""


def build_sweep_configs(config: RefineConfig) -> list[RefineConfig]:
    """Return a config for each combination of method and call budget, starting with those of `config` itself.

    The method `none` has no budget, so it appears only once.
    """
    methods = (config.method, *config.against)
    budgets = (config.calls, *config.sweep)
    combinations = dict.fromkeys((method, calls) for method in methods for calls in budgets)
    return [
        config.model_copy(update={"method": method, "calls": calls, "against": [], "sweep": []})
        for method, calls in combinations
        if method != "none" or calls == config.calls
    ]


def compute_sweep_metrics(results: Sequence[tuple[RefineConfig, QuestionSamples, str]]) -> list[Metrics]:
    """Return a row of metrics for each `(config, predictions, output directory)`, sorted by budget.

    Each self-consistency result adds a second row, for the oracle that selects its best sample.
    """
    baseline_questions = next((questions for config, questions, _ in results if config.method == "none"), [])
    baseline_rewards = compute_question_means(baseline_questions, "reward")
    rows = []
    for config, questions, output_directory in results:
        is_baseline = config.method == "none"
        common_fields: Metrics = {
            "method": ONE_SAMPLE if is_baseline else config.method,
            "dir": output_directory,
            "budget": None if is_baseline else config.calls,
            **_compute_cost_metrics(questions),
        }
        rows.append(common_fields | _compute_score_metrics(questions, "", baseline_rewards))
        if config.method == "self-consistency":
            oracle_scores = _compute_score_metrics(questions, ORACLE_SCORE_PREFIX, baseline_rewards)
            rows.append(common_fields | {"method": PASS_AT_N} | oracle_scores)
    return sorted(rows, key=lambda row: (row["method"] != ONE_SAMPLE, row["budget"] or 0, row["method"] == PASS_AT_N))


def _compute_score_metrics(
    questions: QuestionSamples, prefix: str, baseline_rewards: dict[PairingKey, float]
) -> Metrics:
    """Return the mean of each score `<prefix><name>`, and `gain`, the paired reward difference to the baseline."""
    means_by_name = {name: compute_question_means(questions, prefix + name) for name in SCORE_NAMES}
    metrics: Metrics = {}
    for name, question_means in means_by_name.items():
        metrics |= bootstrap_mean(list(question_means.values())).to_metrics(name)
    gain = bootstrap_paired_difference(baseline_rewards, means_by_name["reward"])
    if gain:
        metrics |= gain.to_metrics("gain")
    return metrics


def _compute_cost_metrics(questions: QuestionSamples) -> Metrics:
    """Return calls and tokens per answer, the fraction of unparsable operator replies, and the failure count."""
    scored = select_scored_predictions(prediction for samples in questions for prediction in samples)
    request_count = sum(prediction.counts.get("operator_requests", 0) for prediction in scored)
    unreadable_count = sum(prediction.counts.get("unreadable", 0) for prediction in scored)

    def compute_mean_usage(*names: str) -> float | None:
        return compute_mean(
            sum(role_usage.get(name, 0) for role_usage in prediction.usage.values() for name in names)
            for prediction in scored
        )

    return {
        "calls": compute_mean_usage("turns"),
        "tokens": compute_mean_usage("prompt_tokens", "reply_tokens"),
        "unreadable": unreadable_count / request_count if request_count else None,
        "failed": sum(map(len, questions)) - len(scored),
    }
