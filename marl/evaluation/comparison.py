"""Paired comparison of two evaluations, or of two sets of them that differ in their seeds."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from marl.config.metadata import PathKind
from marl.config.paths import map_paths
from marl.errors import UserError
from marl.evaluation.episode_metrics import (
    PairingKey,
    Prediction,
    compute_question_means,
    get_pairing_key,
    get_score_names,
    select_scored_predictions,
)
from marl.evaluation.prediction_store import PREDICTIONS_FILE_NAME, EvaluationDirectory
from marl.evaluation.statistics import bootstrap_mean, estimate_difference_over_seeds
from marl.records import ROLE_REWARD_PREFIX, Metrics
from marl.rewards import exact_match, f1
from marl.rewards.scorer import NO_REWARD
from marl.rollout.scoring import WORKFLOW_REWARD_NAME
from marl.runs.code_fingerprint import GRADERS_KEY, CodeFingerprint
from marl.runs.rollback import CHECKPOINT_EVALUATION_PATTERN
from marl.runs.run_directory import RunDirectory
from marl.runs.storage import list_paths_by_step, read_settings

TRAINING_EVALUATION_PATTERN = re.compile(r"eval-([0-9]{6,})\.parquet")
"""The name of the episode file of an evaluation during training."""


@dataclass(frozen=True)
class EvaluationResult:
    """The stored predictions of one evaluation."""

    path: Path
    questions: dict[PairingKey, list[Prediction]]
    """The samples of each question, without failed episodes."""
    reward_definition: Any
    """The settings and the code that define the reward. Rewards are comparable only if these are equal."""
    role_reward_definition: Any
    """The same for the roles' own rewards."""
    grader_version: Any
    """`em` and `f1` are comparable only if this is equal."""


EvaluationSources = str | Path | Sequence[str | Path]
"""One side of a comparison: a path, a glob, several of them separated by commas, or a list of them."""


def read_evaluation_results(sources: EvaluationSources) -> list[EvaluationResult]:
    """Read the evaluations of one side of a comparison. One that is named twice is read once."""
    if isinstance(sources, str | Path):
        sources = [sources] if Path(sources).expanduser().exists() else str(sources).split(",")
    paths: list[str | Path] = []
    for source in filter(None, sources):
        path = Path(source).expanduser()
        matches = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
        paths += matches or [source]
    if not paths:
        raise UserError("Each side of a comparison needs at least one run or evaluation.")
    return list({result.path: result for result in map(_read_evaluation, paths)}.values())


def _read_evaluation(source: str | Path) -> EvaluationResult:
    """Read an evaluation directory, an `episodes/eval-N.parquet`, or a run's or checkpoint's latest evaluation."""
    from marl.runs.episode_store import read_episode_summaries

    path = Path(source).expanduser().resolve()
    if RunDirectory(path).exists():
        path = _find_latest_evaluation(RunDirectory(path))
    predictions: Iterable[Prediction]
    if EvaluationDirectory(path).exists():
        samples_by_question = EvaluationDirectory(path).read_predictions()
        predictions = (prediction for samples in samples_by_question.values() for prediction in samples.values())
        settings = read_settings(path)
        code = EvaluationDirectory(path).read_code_fingerprint()
    elif path.match("episodes/eval-*.parquet") and path.is_file():
        settings = read_settings(path.parent.parent)
        name_match = TRAINING_EVALUATION_PATTERN.fullmatch(path.name)  # The code of a renamed copy is unknown.
        history = RunDirectory(path.parent.parent).read_code_history()
        code = history.get_fingerprint(int(name_match[1])) if name_match else {}
        predictions = map(Prediction.from_episode, read_episode_summaries(path))
    else:
        raise UserError(f"{source} is not a run, an evaluation directory, or a run's episodes/eval-N.parquet.")
    questions = defaultdict(list)
    for prediction in select_scored_predictions(predictions):
        questions[get_pairing_key(prediction.task)].append(prediction)
    has_workflow_reward = any(WORKFLOW_REWARD_NAME in item.scores for items in questions.values() for item in items)
    definitions = _get_reward_definitions(settings, code, has_workflow_reward)
    return EvaluationResult(path, dict(questions), *definitions, code.get(GRADERS_KEY))


def compare_evaluations(first: Sequence[EvaluationResult], second: Sequence[EvaluationResult]) -> Metrics:
    """Return the score differences `second - first` over the questions that every evaluation scored.

    Each side has one evaluation for each seed. If `second` has several datasets, the differences are also given for
    each of them.
    """
    results = [*first, *second]
    first_paths, second_paths = (", ".join(str(result.path) for result in side) for side in (first, second))
    shared_keys = [key for key in second[0].questions if all(key in result.questions for result in results)]
    if not shared_keys:
        raise UserError(
            f"{first_paths} and {second_paths} have scored no question in common. Evaluate both on the same data."
        )
    is_rescored = any(result.grader_version != first[0].grader_version for result in results)
    if is_rescored:
        first = list(map(_rescore_answers, first))
        second = list(map(_rescore_answers, second))
    if not is_rescored and all(result.reward_definition == first[0].reward_definition for result in results):
        names_by_result = [_get_shared_score_names(result, shared_keys) for result in results]
        score_names = [name for name in names_by_result[-1] if all(name in names for names in names_by_result)]
        if any(result.role_reward_definition != first[0].role_reward_definition for result in results):
            score_names = [name for name in score_names if not name.startswith(ROLE_REWARD_PREFIX)]
    else:
        score_names = ["f1", "em"]
    metrics: Metrics = {
        "first": first_paths,
        "second": second_paths,
        "rescored": is_rescored,
        "first_runs": len(first),
        "second_runs": len(second),
        "only_first": len({key for result in first for key in result.questions}) - len(shared_keys),
        "only_second": len({key for result in second for key in result.questions}) - len(shared_keys),
    }
    metrics |= _compute_differences(first, second, shared_keys, score_names)
    keys_by_source = defaultdict(list)
    for key in shared_keys:
        for source in dict.fromkeys(prediction.task.source for prediction in second[0].questions[key]):
            keys_by_source[source].append(key)
    if len(keys_by_source) > 1:
        for source, keys in keys_by_source.items():
            differences = _compute_differences(first, second, keys, score_names)
            metrics |= {f"sets/{source}/{name}": value for name, value in differences.items()}
    return metrics


def _rescore_answers(result: EvaluationResult) -> EvaluationResult:
    """Return `result` with the current definitions of `em` and `f1` applied to its stored answers."""

    def rescore(prediction: Prediction) -> Prediction:
        answer = prediction.answer
        task = prediction.task
        return replace(prediction, scores=prediction.scores | {"em": exact_match(answer, task), "f1": f1(answer, task)})

    return replace(result, questions={key: list(map(rescore, samples)) for key, samples in result.questions.items()})


def _get_shared_score_names(result: EvaluationResult, shared_keys: list[PairingKey]) -> list[str]:
    """Return the names of the scores that `result` has for the questions `shared_keys`."""
    return get_score_names(prediction for key in shared_keys for prediction in result.questions[key])


def _compute_differences(
    first: Sequence[EvaluationResult], second: Sequence[EvaluationResult], keys: list[PairingKey], names: list[str]
) -> Metrics:
    """Return, for each score over the questions `keys`, both means and their paired difference with its interval."""
    metrics: Metrics = {"questions": len(keys)}
    for name in names:
        means = [compute_question_means((result.questions[key] for key in keys), name) for result in (*first, *second)]
        paired_indices = sorted(set.intersection(*map(set, means)))
        if not paired_indices:
            continue
        scores = np.array([[result_means[index] for index in paired_indices] for result_means in means])
        first_scores, second_scores = np.split(scores, [len(first)])
        metrics[f"{name}/first"] = float(first_scores.mean())
        metrics[f"{name}/second"] = float(second_scores.mean())
        if len(scores) == 2:
            metrics |= bootstrap_mean((second_scores[0] - first_scores[0]).tolist()).to_metrics(name)
        else:
            metrics |= estimate_difference_over_seeds(first_scores, second_scores).to_metrics(name)
            metrics[f"{name}/first_runs"] = first_scores.mean(axis=1).tolist()
            metrics[f"{name}/second_runs"] = second_scores.mean(axis=1).tolist()
    return metrics


def _get_reward_definitions(
    settings: dict[str, Any], code: CodeFingerprint, has_workflow_reward: bool
) -> tuple[Any, Any]:
    """Return what defines the team's reward, including a judge's prompt and model, and what defines the roles'."""
    if code:  # The digests identify the files, wherever they are.
        settings = map_paths(settings, lambda path: Path(path.value).name, PathKind.FILE_IMPORT)
    judge = None
    if judge_role := settings["roles"].get(settings["judge"]["role"]):
        judge = judge_role["system"], settings["policies"].get(judge_role["policy"], {}).get("model")
    workflow_code = code.get("workflow") if has_workflow_reward or settings["reward"] == NO_REWARD else None
    role_rewards = {
        name: (role["reward"], code.get(f"roles.{name}.reward"))
        for name, role in settings["roles"].items()
        if role.get("reward")
    }
    return (settings["reward"], code.get("reward"), workflow_code, judge), role_rewards


def _find_latest_evaluation(run: RunDirectory) -> Path:
    """Return the most recently written evaluation of the run's pinned checkpoint, or else of the highest step."""
    steps_by_path = list_paths_by_step(run.path / "episodes", TRAINING_EVALUATION_PATTERN)
    steps_by_path |= list_paths_by_step(run.path / "evaluations", CHECKPOINT_EVALUATION_PATTERN)
    candidates = []
    for path, step in steps_by_path.items():
        if run.pinned_checkpoint and step != run.get_checkpoint_step():
            continue
        data_file = path / PREDICTIONS_FILE_NAME if path.is_dir() else path
        if data_file.exists() and data_file.stat().st_size:
            candidates.append((step, data_file.stat().st_mtime_ns, path))
    if not candidates:
        requested_path = (run.pinned_checkpoint or run).path
        raise UserError(f"{requested_path} has no evaluation yet. Run: marl eval {requested_path}")
    _, _, latest_path = max(candidates)
    return latest_path
