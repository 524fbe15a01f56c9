"""Evaluate a team, ask it a question, score predictions, and compare evaluations."""

import asyncio
import functools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from marl.api.loading import (
    add_workflow_rows,
    find_export,
    find_run,
    get_source_name,
    load_trained_config,
    open_inference_plan,
)
from marl.api.prediction import Variant, generate_predictions
from marl.api.tasks import load_tasks
from marl.config import Overrides, Source, load_config
from marl.config.refine import RefineConfig
from marl.data import sources
from marl.data.tasks.exclusion import remove_excluded
from marl.data.tasks.gold_columns import find_row_gold_columns
from marl.data.tasks.loader import read_predictions
from marl.errors import Outage, UserError
from marl.evaluation.comparison import EvaluationSources, compare_evaluations, read_evaluation_results
from marl.evaluation.episode_metrics import Prediction, compute_evaluation_metrics, compute_mean_score, get_score_names
from marl.evaluation.refinement_sweep import build_sweep_configs, compute_sweep_metrics
from marl.records import Episode, Metrics, Task
from marl.reporting.console import Console
from marl.reporting.svg_plot import render_sweep_plot
from marl.rewards.scorer import Scorer
from marl.rollout.factory import create_offline_scorer
from marl.rollout.scoring import add_group_scores
from marl.system.atomic_write import write_text_atomically
from marl.system.event_loop import run_blocking

SCORING_CONCURRENCY = 64


def eval(source: Source, *overrides: Overrides, out: str | Path | None = None, quiet: bool = False) -> Metrics:
    """Evaluate a run's latest checkpoint, an export, or a recipe's untrained model. Repeating the call resumes it.

    The result has the evaluation keys of `metrics.jsonl`, the directory of the predictions in `eval/dir`, and the most
    frequent errors in `eval/errors`. With `refine.against` or `refine.sweep`, `eval/methods` has a row for each method
    and budget, and `eval/plot` is the path of their plot.
    """
    start_time = time.perf_counter()
    config, run = load_trained_config(source, overrides)
    config = add_workflow_rows(config)
    _, all_tasks = load_tasks(config, training=False, quiet=quiet)
    tasks = remove_excluded(all_tasks, config.data.exclude)
    if excluded_count := len(all_tasks) - len(tasks):
        Console(quiet).info(f"data.exclude skips {excluded_count:,} of the {len(all_tasks):,} questions.")
    if not tasks:
        raise UserError(
            "There are no questions to evaluate, because data.eval_limit is 0. Raise it, or set it to null."
        )
    refine_configs = build_sweep_configs(config.refine)
    is_sweep = len(refine_configs) > 1

    def get_output_directory(refine: RefineConfig, fingerprint_hash: str) -> Path:
        if out:
            return Path(out, _get_variant_name(refine)) if is_sweep else Path(out)
        if run and os.access(run.path, os.W_OK):
            return run.path / "evaluations" / f"step-{run.get_checkpoint_step():06}-{fingerprint_hash}"
        return Path(f"runs/eval-{get_source_name(source)}-{fingerprint_hash}")

    variants = [
        Variant(refine, functools.partial(get_output_directory, refine), oracle=refine.method == "self-consistency")
        for refine in refine_configs
    ]
    results = generate_predictions(
        config, run, tasks, config.eval.samples, config.eval.temperature, variants, store_episodes=True, quiet=quiet
    )

    predictions, directory = results[0]
    errors = Counter(
        prediction.error
        for task_predictions in predictions
        for prediction in task_predictions
        if prediction.error is not None
    )
    details: Metrics = {"eval/seconds": time.perf_counter() - start_time, "eval/errors": dict(errors.most_common(3))}
    if is_sweep:
        rows = compute_sweep_metrics(
            [
                (refine, result.predictions, str(result.directory))
                for refine, result in zip(refine_configs, results, strict=True)
            ]
        )
        plot_path = directory / "methods.svg"
        write_text_atomically(plot_path, render_sweep_plot(rows))
        details |= {"eval/methods": rows, "eval/plot": str(plot_path)}
    return compute_evaluation_metrics(predictions, config.eval.pass_mark) | details | {"eval/dir": str(directory)}


def compare(first: EvaluationSources, second: EvaluationSources) -> Metrics:
    """Return each score of `second` minus that of `first`, paired by question.

    Each is a run or an evaluation or, for several seeds, a list or a glob of them.
    """
    return compare_evaluations(read_evaluation_results(first), read_evaluation_results(second))


def ask(
    source: Source,
    question: str,
    *overrides: Overrides,
    gold: str | Sequence[str] = (),
    metadata: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Episode:
    """Run the workflow on `question`, and return the episode with its `answer`, turns and tool calls.

    With `gold`, which is one or more gold answers, or with the other columns of a row in `metadata`, the rewards
    run too, and the episode has `scores`.
    """
    if not (question.strip() or metadata):
        raise UserError("The question is empty.")
    answers = (gold,) if isinstance(gold, str) else tuple(gold)
    task = Task("0", question, answers, metadata=dict(metadata or {}), is_labeled=bool(answers))
    task = replace(task, gold_columns=find_row_gold_columns(question, task.metadata))
    scored_tasks = [task] if answers or metadata is not None else []
    config, run = load_trained_config(source, overrides)

    from cluster import commands

    with open_inference_plan(config, run, ([], scored_tasks), quiet) as plan:
        episode = commands.answer_question(plan, task, is_scored=bool(scored_tasks))
    if episode.error:
        raise UserError(episode.error)
    for note in episode.notes:
        if note["kind"] == "bad_call":
            raise UserError(f"A tool call failed, and the workflow did not catch BadCall: {note['error']}")
    if config.refine.method != "none" and not episode.answer:
        raise UserError("No attempt produced an answer. Raise the budget under `refine`, or roles.NAME.max_context.")
    return episode


def score(file: str | Path, reward: str | Mapping[str, float] | None = None, settings: Source | None = None) -> Metrics:
    """Return the mean `em` and `f1` over the rows of `prediction` and `answers` in `file`, and their `count`.

    With a `reward`, or `settings` that define one, also return the mean `reward` and the number of rows that `failed`.
    """
    rows = read_predictions(sources.locate_source(file))
    source: Source = {"model": ""}
    if settings:
        directory = find_run(settings) or find_export(settings)
        source = directory.read_settings() if directory else settings
    config = load_config(source, [{"reward": reward}] if reward else [])
    predictions = run_blocking(_score_rows(create_offline_scorer(config), rows))
    scored = [prediction for prediction in predictions if prediction.error is None]
    if not scored:
        raise UserError(f"No row could be scored. {predictions[-1].error}")
    means: Metrics = {name: compute_mean_score(scored, name) for name in get_score_names(scored)}
    if not (reward or settings):
        return {"em": means["em"], "f1": means["f1"], "count": len(rows)}
    return means | {"count": len(rows), "failed": len(rows) - len(scored)}


def _get_variant_name(refine: RefineConfig) -> str:
    """Return the name of the subdirectory for one method and budget of a sweep."""
    return refine.method if refine.method == "none" or not refine.calls else f"{refine.method}-{refine.calls}"


async def _score_rows(scorer: Scorer, rows: list[tuple[str, Task]]) -> list[Prediction]:
    """Score the (answer, task) rows concurrently, and return the predictions in order of completion.

    For a reward that takes a group, the rows with the same id and question form one.
    """
    groups: dict[object, list[Episode]] = defaultdict(list)
    for row_index, (answer, task) in enumerate(rows):
        groups[task if scorer.has_group_terms else row_index].append(Episode(task, answer=answer))
    pending_groups = iter(groups.values())
    predictions: list[Prediction] = []

    async def score_pending_groups() -> None:
        for episodes in pending_groups:
            await asyncio.sleep(0)  # A built-in reward never yields, so a signal could not cancel the scoring.
            try:
                results = [replace(episode, scores=await scorer.score_episode(episode)) for episode in episodes]
                if scorer.has_group_terms:
                    results = await add_group_scores(scorer, {}, results, step=0)
            except Outage as outage:
                results = [replace(episode, error=str(outage)) for episode in episodes]
            predictions.extend(Prediction(item.task, item.answer, item.scores, item.error) for item in results)

    await asyncio.gather(*(score_pending_groups() for _ in range(SCORING_CONCURRENCY)))
    return predictions
