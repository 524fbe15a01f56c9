"""Generate and store a team's predictions for many questions, resumably. Evaluation and curation both use this."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from marl.api.loading import open_inference_plan
from marl.config import Config
from marl.config.metadata import PathKind
from marl.config.paths import map_paths
from marl.config.refine import RefineConfig
from marl.errors import UserError
from marl.evaluation.episode_metrics import Prediction
from marl.evaluation.fingerprint import compute_evaluation_fingerprint, compute_weights_digest
from marl.evaluation.prediction_store import EvaluationDirectory, PredictionWriter
from marl.plugins.loader import make_absolute
from marl.records import Task
from marl.reporting.console import Console
from marl.rollout.factory import validate_team
from marl.rollout.runner import RolloutRequest
from marl.runs.fingerprint import hash_fingerprint
from marl.runs.run_directory import RunDirectory
from marl.workflows.refine.runner import RefinementWrapper

if TYPE_CHECKING:
    from cluster.planning.plan import Plan
    from cluster.rollout.manager import RolloutManager


@dataclass(frozen=True)
class Variant:
    """One refinement configuration to evaluate. Each variant has its own directory of predictions."""

    refine: RefineConfig
    get_output_directory: Callable[[str], Path]
    """Maps the hash of the evaluation fingerprint to the directory of the predictions."""
    oracle: bool = False
    """Whether to also score every attempt against the gold answer, for the best-of-N upper bound."""
    note_conversations: bool = False
    """Whether, with `oracle`, to also store the conversations of the best attempts."""


class VariantResult(NamedTuple):
    predictions: list[list[Prediction]]
    """The samples of each task."""
    directory: Path


@dataclass(frozen=True)
class _OpenEvaluation:
    """The locked directory of one variant, and the rollouts that it must contain."""

    directory: Path
    writer: PredictionWriter
    requests: list[RolloutRequest]


def generate_predictions(
    config: Config,
    run: RunDirectory | None,
    tasks: list[Task],
    sample_count: int,
    temperature: float | None,
    variants: Sequence[Variant],
    store_episodes: bool,
    quiet: bool,
) -> list[VariantResult]:
    """Return `sample_count` predictions for each task under each variant, generating only those not yet stored.

    A `temperature` of None keeps each role's own. The engines start once for all variants.
    """
    validate_team(config)
    weights_digest = compute_weights_digest(config, run)
    # A run stores its reward with absolute paths, and `compare` checks that two rewards are equal.
    reward_settings = map_paths({"reward": config.reward}, lambda path: make_absolute(path.value), PathKind.FILE_IMPORT)
    with open_inference_plan(config, run, ([], tasks), quiet) as plan, contextlib.ExitStack() as stack:
        # Predictions are stored by question, so the digests of the datasets are irrelevant.
        digests = {key: digest for key, digest in plan.compute_data_digests().items() if not key.startswith("data.")}
        evaluations = []
        for variant in variants:
            variant_config = config.model_copy(update={"refine": variant.refine} | reward_settings)
            fingerprint = compute_evaluation_fingerprint(variant_config, run) | digests
            fingerprint["eval.temperature"] = temperature
            if variant.oracle:
                fingerprint["ceiling"] = True
            if run and fingerprint["weights"] != weights_digest:
                raise UserError(
                    f"{run.path} saved a new checkpoint while its weights were read. Run the command again."
                )
            directory = EvaluationDirectory(variant.get_output_directory(hash_fingerprint(fingerprint)))
            writer = stack.enter_context(directory.acquire(variant_config, fingerprint, store_episodes))
            requests = _build_requests(config, variant, tasks, sample_count, temperature)
            evaluations.append(_OpenEvaluation(directory.path, writer, requests))
        _generate_missing_predictions(plan, evaluations, Console(quiet))
        results = [
            VariantResult(evaluation.writer.get_predictions(evaluation.requests), evaluation.directory)
            for evaluation in evaluations
        ]
    for result in results:
        if all(prediction.error is not None for samples in result.predictions for prediction in samples):
            raise UserError(f"Every episode failed. {result.predictions[-1][0].error}")
    return results


def _build_requests(
    config: Config, variant: Variant, tasks: list[Task], sample_count: int, temperature: float | None
) -> list[RolloutRequest]:
    return [
        RolloutRequest(
            group_id,
            task,
            sample_count,
            config.seed,
            temperature,
            allow_checks=config.eval.checks,
            top_p=config.eval.top_p,
            top_k=config.eval.top_k,
            wrapper=RefinementWrapper(variant.refine, variant.oracle, variant.note_conversations),
        )
        for group_id, task in enumerate(tasks)
    ]


def _generate_missing_predictions(plan: "Plan", evaluations: Sequence[_OpenEvaluation], console: Console) -> None:
    """Run the episodes that have no stored prediction, and retry those that failed. Start Ray only if there are any."""
    from cluster import commands
    from cluster.rollout.evaluation import generate_groups

    pending = []
    for evaluation in evaluations:
        new_requests, retry_requests = evaluation.writer.get_pending_requests(evaluation.requests)
        total_count = sum(request.episode_count for request in evaluation.requests)
        stored_count = total_count - sum(len(request.episode_indices) for request in new_requests + retry_requests)
        if stored_count:
            console.info(f"{stored_count:,} of {total_count:,} predictions are already in {evaluation.directory}")
        if new_requests or retry_requests:
            pending.append((evaluation.writer, new_requests, retry_requests))
    if not pending:
        return

    async def run_pending_requests(manager: "RolloutManager") -> None:
        run_requests = functools.partial(generate_groups, manager.generate_group, manager.episode_capacity)
        for writer, new_requests, retry_requests in pending:
            await run_requests(new_requests, writer.add_group, console)
            # These episodes failed before, so consecutive failures among them do not indicate an outage.
            await run_requests(retry_requests, writer.add_group, console, ignore_failures=True)

    try:
        commands.run_with_rollout_manager(plan, run_pending_requests)
    except KeyboardInterrupt:
        console.info(f"Stopped. The same command resumes from the predictions in {evaluations[0].directory}")
        raise
