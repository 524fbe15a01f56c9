"""Computes the learner's metrics for a training step. docs/metrics.md defines each metric."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from learners.messages import METRIC_NAMES, LearnerSpec, ModelMetadata, StepStats
from learners.packer import PackedBatch
from marl.records import Metrics


def compute_learner_metrics(
    specs: Mapping[str, LearnerSpec],
    model_metadata: Mapping[str, ModelMetadata],
    batch: PackedBatch,
    rank_stats: Sequence[Mapping[str, StepStats]],
    elapsed_seconds: float,
    peak_flops: float,
) -> Metrics:
    """Return the loss, optimizer and throughput metrics of one step. A non-finite value is replaced with None.

    Every mapping is keyed by policy or critic name. `peak_flops` covers all ranks.
    """
    token_count = 0
    flops = 0.0
    for name, (tokens, attention_pairs, predictions) in batch.work_counts.items():
        full_flops = model_metadata[name].dimensions.compute_training_flops(tokens, attention_pairs, predictions)
        token_count += tokens
        flops += specs[name].train.epochs * _get_flops_fraction(specs[name]) * full_flops
    unshared_token_count = batch.unshared_token_count
    metrics = _compute_optimization_metrics(specs, rank_stats) | {
        "tokens/learned": token_count,
        "tokens/learned_per_second": token_count / elapsed_seconds,
        "tokens/saved_by_tree": 1 - token_count / unshared_token_count if unshared_token_count else None,
        "mfu": flops / elapsed_seconds / peak_flops,
    }
    return {name: None if value is None or not math.isfinite(value) else value for name, value in metrics.items()}


def _compute_optimization_metrics(
    specs: Mapping[str, LearnerSpec], rank_stats: Sequence[Mapping[str, StepStats]]
) -> Metrics:
    """Return the losses, gradient norms and skipped optimizer steps."""
    first_spec = next(iter(specs.values()))
    named_stats = [item for stats_by_name in rank_stats for item in stats_by_name.items()]
    policy_sums = _sum_metrics((stats for name, stats in named_stats if not specs[name].critic), len(first_spec.roles))
    critic_sums = _sum_metrics((stats for name, stats in named_stats if specs[name].critic), len(first_spec.roles))
    # A minibatch without samples has the loss 0, so it counts although it takes no optimizer step.
    optimizer_step_count = first_spec.train.minibatches * first_spec.train.epochs
    policy_sums["loss"] /= optimizer_step_count
    critic_sums["loss"] /= optimizer_step_count
    metrics = _compute_role_metrics(first_spec.roles, policy_sums)

    # Gradient norms and gating are the same on all ranks.
    first_rank = rank_stats[0]
    policy_norms = [norm for name, stats in first_rank.items() if not specs[name].critic for norm in stats.grad_norms]
    metrics["grad_norm"] = max(policy_norms, default=None)
    metrics["skipped"] = sum(not math.isfinite(norm) for stats in first_rank.values() for norm in stats.grad_norms)
    if first_spec.train.kl_gate:
        metrics["gated"] = sum(stats.gated_step_count for stats in first_rank.values())
    if any(spec.critic for spec in specs.values()):
        metrics["value/loss"] = float(critic_sums["loss"].sum())
    metrics["time/blocked"] = max(
        math.fsum(stats.blocked_seconds for stats in stats_by_name.values()) for stats_by_name in rank_stats
    )
    return metrics


def _sum_metrics(step_stats: Iterable[StepStats], role_count: int) -> dict[str, np.ndarray]:
    """Add up `StepStats.metric_sums`. The result has all `METRIC_NAMES`, and any other metric that a loss returned."""
    totals = defaultdict(lambda: np.zeros(role_count), {name: np.zeros(role_count) for name in METRIC_NAMES})
    for stats in step_stats:
        for name, role_sums in stats.metric_sums.items():
            totals[name] += role_sums
    return totals


def _compute_role_metrics(roles: Sequence[str], metric_sums: Mapping[str, np.ndarray]) -> Metrics:
    """Return `logprob_gap` over all roles, and each role's target count, weighted loss and per-target means."""
    total_target_count = metric_sums["targets"].sum()
    logprob_gap = metric_sums["logprob_gap"].sum() / total_target_count if total_target_count else None
    metrics: Metrics = {"logprob_gap": logprob_gap}
    for role_index, role in enumerate(roles):
        role_sums = {name: float(sums[role_index]) for name, sums in metric_sums.items()}
        target_count = int(role_sums.pop("targets"))
        metrics[f"{role}/targets"] = target_count
        metrics[f"{role}/loss"] = role_sums.pop("loss")
        for name, total in role_sums.items():
            metrics[f"{role}/{name}"] = total / target_count if target_count else None
    return metrics


def _get_flops_fraction(spec: LearnerSpec) -> float:
    """Return the cost of training `spec`, relative to full fine-tuning."""
    if spec.trains_full_model:
        return 1
    if spec.adapter:
        return 2 / 3  # The frozen model has no weight gradients.
    return 1 / 3  # Under a value head alone, it has no backward pass.
