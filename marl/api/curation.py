"""Create training data: filter questions by pass rate, and collect refined trajectories."""

import json
from collections import Counter
from pathlib import Path

from marl.api.loading import load_trained_config
from marl.api.prediction import Variant, generate_predictions
from marl.api.tasks import load_tasks, validate_tasks
from marl.config import Config, Overrides, Source
from marl.config.evaluation import MAX_SAMPLES
from marl.config.metadata import PathKind
from marl.config.paths import list_paths
from marl.data import sources
from marl.data.tasks.exclusion import remove_excluded
from marl.data.tasks.loader import format_task_row
from marl.data.tasks.split import get_question_key
from marl.errors import UserError
from marl.evaluation.episode_metrics import Prediction, count_passes
from marl.records import ORACLE_SCORE_PREFIX, Metrics, Task
from marl.reporting.console import Console
from marl.system.atomic_write import write_text_atomically
from marl.text.unicode import replace_surrogates
from marl.workflows.refine.trl_export import Row, build_training_rows

CATEGORIES = ("kept", "too_hard", "too_easy", "undecided")


def data_curate(
    source: Source,
    out: str | Path,
    *overrides: Overrides,
    samples: int = 16,
    least: int = 1,
    most: int | None = None,
    quiet: bool = False,
) -> Metrics:
    """Write the distinct questions of `data.train` that pass `least` to `most` of `samples` episodes, as JSON Lines.

    `most` defaults to three quarters of `samples`. Return the number of questions in each category.
    """
    if most is None:
        most = 3 * samples // 4
    if not 0 <= least <= most <= samples <= MAX_SAMPLES or samples == 0:
        raise UserError(
            f"The pass counts must satisfy 0 <= least ({least}) <= most ({most}) <= samples ({samples}), "
            f"with samples from 1 to {MAX_SAMPLES}."
        )
    config, run = load_trained_config(source, overrides)
    output_path = Path(out).expanduser().resolve()
    prediction_root = output_path.with_name(f"{output_path.name}.tries")
    _validate_curation(config, output_path, prediction_root, samples)

    task_sets = sources.read_task_sets(config.data, config.data.train, Console(quiet).info)
    all_tasks = remove_excluded([task for task_set in task_sets.values() for task in task_set], config.data.exclude)
    validate_tasks(config, all_tasks)
    tasks = _deduplicate_tasks(all_tasks)
    variant = Variant(config.refine, prediction_root.joinpath)
    [result] = generate_predictions(config, run, tasks, samples, None, [variant], store_episodes=False, quiet=quiet)

    category_counts = Counter[str]()
    lines = []
    for task, predictions in zip(tasks, result.predictions, strict=True):
        pass_count = count_passes(predictions, config.eval.pass_mark)
        category = _categorize_question(pass_count, _count_failures(predictions), least, most)
        category_counts[category] += 1
        if category == "kept":
            lines.append(json.dumps(format_task_row(task) | {"passes": pass_count}, default=str) + "\n")
    write_text_atomically(output_path, "".join(lines))
    return {
        "read": len(all_tasks),
        "duplicates": len(all_tasks) - len(tasks),
        **{category: category_counts[category] for category in CATEGORIES},
        "out": str(output_path),
        "dir": str(result.directory),
    }


def data_refine(
    source: Source, out: str | Path, *overrides: Overrides, limit: int | None = None, quiet: bool = False
) -> Metrics:
    """Run MARINE on the training questions, or on the first `limit`, and write training data in `out`.

    `conversations.jsonl` has each role's conversations in the best attempts, for `marl sft`. `sft.jsonl` and
    `dpo.jsonl` have the final reasoning steps, for TRL. An attempt or a final answer is included if its reward reaches
    `eval.pass_mark`. `verdicts.jsonl` has the operator's choices between a best answer and a worse one, for `marl sft`.
    Return the numbers of questions and of rows.
    """
    config, run = load_trained_config(source, overrides)
    output_directory = Path(out).expanduser().resolve()
    prediction_root = output_directory / "tries"
    if output_directory.is_file() or (any(output_directory.glob("*")) and not prediction_root.is_dir()):
        raise UserError(f"{output_directory} contains files that this command did not write. Choose another directory.")
    if not config.data.train:
        raise UserError("Set data.train to the questions to refine.")
    if limit is not None and limit < 1:
        raise UserError(f"limit must be at least 1, not {limit}.")

    train_tasks, _ = load_tasks(config, training=True, quiet=quiet)
    tasks = _deduplicate_tasks(remove_excluded(train_tasks, config.data.exclude))[:limit]
    refine_config = config.refine.model_copy(update={"method": "marine"})
    variant = Variant(refine_config, prediction_root.joinpath, oracle=True, note_conversations=True)
    [result] = generate_predictions(
        config, run, tasks, config.eval.samples, config.eval.temperature, [variant], store_episodes=False, quiet=quiet
    )

    predictions = [prediction for task_predictions in result.predictions for prediction in task_predictions]
    sft_rows: list[Row] = []
    dpo_rows: list[Row] = []
    conversation_rows: list[Row] = []
    verdict_rows: list[Row] = []
    for prediction in predictions:
        verdict_rows += [row for note in prediction.notes for row in note.get("verdicts", ())]
        if prediction.error is None and prediction.scores[ORACLE_SCORE_PREFIX + "reward"] >= config.eval.pass_mark:
            conversation_rows += [row for note in prediction.notes for row in note.get("conversations", ())]
        if count_passes([prediction], config.eval.pass_mark):
            sft, dpo = build_training_rows(prediction.task.question, prediction.scores["reward"], prediction.notes)
            sft_rows += sft
            dpo_rows += dpo
    return {
        "questions": len(tasks),
        "failed": _count_failures(predictions),
        "conversations": _write_distinct_rows(output_directory / "conversations.jsonl", conversation_rows),
        "verdicts": _write_distinct_rows(output_directory / "verdicts.jsonl", verdict_rows),
        "sft": _write_distinct_rows(output_directory / "sft.jsonl", sft_rows),
        "dpo": _write_distinct_rows(output_directory / "dpo.jsonl", dpo_rows),
        "out": str(output_directory),
    }


def _validate_curation(config: Config, output_path: Path, prediction_root: Path, sample_count: int) -> None:
    """Raise UserError if curation would overwrite a file of the user's, or cannot measure pass rates."""
    if output_path.suffix != ".jsonl":
        raise UserError(f"The curated questions are written as JSON Lines, so {output_path.name} must end in .jsonl.")
    if output_path.exists() and (not prediction_root.is_dir() or _is_input_file(output_path, config)):
        raise UserError(
            f"{output_path} exists, and is an input or was not written by this command. Choose another path."
        )
    temperatures = [role.temperature for name, role in config.roles.items() if name != config.judge.role]
    if sample_count > 1 and not any(temperatures):
        raise UserError(
            "Every role has temperature 0, so all samples would be identical. Raise roles.NAME.temperature."
        )
    if not config.data.train:
        raise UserError("Set data.train to the questions to curate.")


def _is_input_file(path: Path, config: Config) -> bool:
    """Return whether `path` occurs in the path or glob of a dataset or of the corpus."""
    inputs = list_paths(config.model_dump(), PathKind.DATA)
    return any(str(path) in sources.make_source_absolute(source.value) for source in inputs)


def _deduplicate_tasks(tasks: list[Task]) -> list[Task]:
    """Return the first task with each question and history, ignoring case, whitespace and final punctuation."""
    tasks_by_question: dict[tuple[str, str], Task] = {}
    for task in tasks:
        tasks_by_question.setdefault((get_question_key(task), repr(task.messages[:-1])), task)
    return list(tasks_by_question.values())


def _count_failures(predictions: list[Prediction]) -> int:
    return sum(prediction.error is not None for prediction in predictions)


def _categorize_question(pass_count: int, failure_count: int, min_passes: int, max_passes: int) -> str:
    """Return one of `CATEGORIES`. It is `undecided` if it depends on whether the failed episodes would have passed."""
    max_possible_passes = pass_count + failure_count
    if max_possible_passes < min_passes:
        return "too_hard"
    if pass_count > max_passes:
        return "too_easy"
    return "kept" if min_passes <= pass_count and max_possible_passes <= max_passes else "undecided"


def _write_distinct_rows(path: Path, rows: list[Row]) -> int:
    """Write `rows` as JSON Lines without duplicates, and return the number of lines."""
    lines = dict.fromkeys(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    # A model's JSON can encode a lone surrogate, which would make the whole file unreadable to Arrow.
    write_text_atomically(path, replace_surrogates("".join(lines)))
    return len(lines)
