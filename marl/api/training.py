"""Train a team."""

from dataclasses import replace
from typing import TYPE_CHECKING

from marl.api.initial_weights import InitialWeights, find_initial_weights, read_checkpoint_recipe
from marl.api.loading import add_workflow_rows, find_export, find_run, get_source_name
from marl.api.supervised import add_dataset, load_eval_tasks
from marl.api.tasks import load_tasks, restore_reader_version
from marl.api.training_result import Trained, summarize_run
from marl.config import Config, Overrides, Source, load_config
from marl.config.ineffective_settings import check_ineffective_settings
from marl.data.tasks.exclusion import describe_exclusions
from marl.data.tasks.split import describe_overlap
from marl.errors import UserError
from marl.reporting.console import Console
from marl.runs.code_fingerprint import compute_code_fingerprint, describe_code_change
from marl.runs.export_directory import verify_model_checksums
from marl.runs.fingerprint import compute_run_fingerprint
from marl.runs.lookup import select_run
from marl.runs.run_directory import RunDirectory
from marl.supervised.settings import load_supervised_config

if TYPE_CHECKING:
    from cluster.planning.plan import Plan

OVERLAP_REWARDS = ("strict_f1", "f1", "em")
"""A run with one of these rewards is summarized in F1."""


def train(recipe: Source, *overrides: Overrides, dry_run: bool = False, quiet: bool = False) -> Trained:
    """Train a team, or resume the run in `run.dir`. `recipe` is a recipe name, a YAML file, a mapping or a run.

    With a checkpoint as `recipe`, a new run in `run.dir` starts from its weights.
    The result's `regression` and `code_change` are printed to standard error, even with `quiet=True`.
    """
    return _report_warnings(run_training(recipe, *overrides, dry_run=dry_run, quiet=quiet))


def sft(
    recipe: Source, *overrides: Overrides, epochs: float | None = None, dry_run: bool = False, quiet: bool = False
) -> Trained:
    """Fine-tune a team on the conversations in `data.train`, or resume such a run. `epochs` replaces `train.steps`."""
    result = run_training(recipe, *overrides, dry_run=dry_run, quiet=quiet, supervised=True, epochs=epochs)
    return _report_warnings(result)


def _report_warnings(result: Trained) -> Trained:
    for warning in filter(None, (result.code_change, result.regression)):
        Console().info(warning)
    return result


def run_training(
    recipe: Source,
    *overrides: Overrides,
    dry_run: bool = False,
    quiet: bool = False,
    supervised: bool = False,
    epochs: float | None = None,
) -> Trained:
    """Train as `train` or, with `supervised`, as `sft` does. The caller reports the result's warnings."""
    source_run = _find_source_run(recipe)
    recipe, initial_weights = _load_training_source(recipe, source_run, overrides, supervised)
    config = initial_weights.planning_config
    verify_model_checksums(config)
    tasks = ([], load_eval_tasks(config, quiet)) if supervised else load_tasks(config, training=True, quiet=quiet)

    from cluster.planning.plan import make_plan
    from cluster.planning.summary import format_plan

    console = Console(quiet)
    if overlap_warning := describe_overlap(*tasks):
        console.info(overlap_warning)
    plan = make_plan(config, tasks, True, console)
    if supervised:
        plan = add_dataset(plan, config, epochs)
    else:
        plan = restore_reader_version(plan, config, get_source_name(recipe))
    digests = plan.compute_data_digests()
    run = _select_run(plan, initial_weights, get_source_name(recipe), digests)
    run_config = initial_weights.apply(plan.config, run.path)
    rows = [("weights", f"{name} starts from {source}") for name, source in initial_weights.policies.items()]
    rows += [("changed", str(change)) for change in run.validate_config(run_config, digests)]
    rows += [("note", f"{note}.") for note in check_ineffective_settings(run_config, run.has_progress())]
    if source_run:
        notes = _describe_source_run(source_run, run, config, bool(initial_weights.policies), supervised)
        rows += [("note", note) for note in notes]
    if config.checkpoint.keep_best and not plan.has_evaluation:
        raise UserError("checkpoint.keep_best needs held-out questions. Set data.eval, or raise data.eval_limit.")

    if config.data.exclude:
        rows.append(("excluded", describe_exclusions(plan.train_tasks, plan.eval_tasks, config.data.exclude)))

    start_step = run.get_checkpoint_step()
    needs_evaluation = plan.has_evaluation and start_step not in run.read_evaluations()
    is_finished = start_step >= plan.config.train.steps and not needs_evaluation
    if not is_finished and (code_change := run.compute_code_history(run_config).describe_last_change()):
        rows.append(("changed", code_change))
    resume_note = f", from step {start_step}" if start_step else ""
    rows.append(("run", f"{run.path}{resume_note}"))
    description = format_plan(plan, dry_run, rows)
    if dry_run:
        run.verify_weights()
        return Trained(run.path, description)
    console.info(description)
    if is_finished and (change := _describe_unrecorded_edit(run, run_config)):
        notice = (
            f"Since this run finished, {change} has changed, so its stored results are not shown. Score it with the "
            f"current code by `marl eval {run.path}`, raise train.steps to continue it, or set run.dir to train anew."
        )
        return Trained(run.path, description, run.read_metrics(), code_change=notice)
    if not is_finished:
        from cluster import commands

        with run.acquire(run_config, digests) as stored_config:
            try:
                if initial_weights.policies:
                    initial_weights.copy_to_run(run)
                    plan = replace(make_plan(stored_config, tasks, True, console), dataset=plan.dataset)
                commands.train_team(replace(plan, config=stored_config), run, console)
            except (KeyboardInterrupt, SystemExit):
                console.info(f"Stopped. The same command resumes from step {run.get_checkpoint_step()}.")
                raise
    uses_overlap = config.reward in OVERLAP_REWARDS and all(task.is_labeled for task in plan.eval_tasks)
    result = summarize_run(run, description, "f1" if uses_overlap else "reward")
    return replace(result, code_change=_describe_code_changes(run, run_config))


def _find_source_run(recipe: Source) -> RunDirectory | None:
    """Return the run or checkpoint that `recipe` names, if it names one."""
    if find_export(recipe):
        raise UserError(
            f"{recipe} is an export. To train from its weights, set `model` or policies.NAME.adapter to it."
        )
    return find_run(recipe)


def _select_run(
    plan: "Plan", initial_weights: InitialWeights, source_name: str, digests: dict[str, str]
) -> RunDirectory:
    """Return the run to start or resume, and set `plan.config` to its directory and to the defaults that it had."""
    fingerprint = compute_run_fingerprint(plan.config, digests)
    fingerprint |= {f"weights of {name}": str(source) for name, source in initial_weights.policies.items()}
    run, former_defaults = select_run(initial_weights.planning_config, source_name, fingerprint)
    plan.config.reward = former_defaults.get("reward", plan.config.reward)
    plan.config.credit.balance = former_defaults.get("credit.balance", plan.config.credit.balance)
    plan.config.run.dir = str(run.path)
    return run


def _load_training_source(
    recipe: Source, source_run: RunDirectory | None, overrides: tuple[Overrides, ...], supervised: bool
) -> tuple[Source, InitialWeights]:
    """Return the recipe, or the settings of `source_run` if it names one, and the weights and config to start from."""
    if source_run and _is_supervised_run(source_run) and not (supervised or source_run.pinned_checkpoint):
        raise UserError(
            f"{source_run.path} is a supervised run. Resume it with `marl sft {source_run.path}`, or start RL from "
            f"its weights with `marl train CONFIG model={source_run.path}`."
        )
    if source_run:
        recipe = read_checkpoint_recipe(source_run) if source_run.pinned_checkpoint else source_run.read_settings()
        # A pinned checkpoint needs another run.dir. Its own path is the default, which `validate_config` rejects.
        overrides = ({"run.dir": (source_run.pinned_checkpoint or source_run).path}, *overrides)
    if supervised:
        config = load_supervised_config(recipe, overrides)
    else:
        config = add_workflow_rows(load_config(recipe, [*overrides, {"data.conversations": None}]))
    initial_weights = find_initial_weights(config)
    if source_run and source_run.pinned_checkpoint and not initial_weights.policies:
        raise UserError(
            f"The overrides replace every policy of {source_run.pinned_checkpoint.path}, so its weights would not be "
            f"used. To reuse only the settings, pass {source_run.path / 'config.yaml'}."
        )
    return recipe, initial_weights


def _is_supervised_run(run: RunDirectory) -> bool:
    return bool(run.read_settings()["data"].get("conversations"))


def _describe_source_run(
    source_run: RunDirectory, run: RunDirectory, config: Config, has_initial_weights: bool, supervised: bool
) -> list[str]:
    """Return the plan's notes on what `run` does and does not take from `source_run`."""
    notes = []
    if not (has_initial_weights or run.path == source_run.path or run.has_progress()):
        hint = f"To start from its weights, pass a checkpoint in {source_run.path / 'checkpoints'}."
        notes.append(f"This run has the settings of {source_run.path}, but not its trained weights. {hint}")
    if not supervised and _is_supervised_run(source_run):
        notes.append(f"Unless overridden, the supervised run's settings apply: train.lr is {config.train.lr:g}.")
    return notes


def _describe_unrecorded_edit(run: RunDirectory, config: Config) -> str | None:
    """Return what differs between the code of `config` and that of the latest checkpoint, or None if nothing does."""
    stored_fingerprint = run.read_code_history().get_fingerprint(run.get_checkpoint_step())
    return describe_code_change(stored_fingerprint, compute_code_fingerprint(config)) if stored_fingerprint else None


def _describe_code_changes(run: RunDirectory, config: Config) -> str | None:
    """Return a notice of the last edit before `run` last started, and of any since then, or None without either."""
    notices = [run.read_code_history().describe_last_change()]
    if change := _describe_unrecorded_edit(run, config):
        notices.append(
            f"While the run trained, {change} changed. Only workers that started after the edit used it, so the "
            f"results may mix both versions. Score the run with the current code by `marl eval {run.path}`."
        )
    return " ".join(filter(None, notices)) or None
