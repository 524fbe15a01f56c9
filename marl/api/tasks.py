"""Load the tasks of a command, and check that its workflow and reward can use them."""

from dataclasses import replace
from typing import TYPE_CHECKING

from marl.config import Config
from marl.data import sources
from marl.data.columns import ANSWER, QUESTION
from marl.errors import UserError
from marl.plugins.workflows import get_built_in_spec
from marl.records import Task
from marl.reporting.console import Console
from marl.retrieval.factory import ensure_index
from marl.rewards.scorer import REWARDS, get_reward_weights, get_role_reward_configs
from marl.runs.fingerprint import compute_run_fingerprint
from marl.runs.lookup import list_candidate_runs, select_run
from marl.runs.run_directory import RunDirectory
from marl.workflows.registry import WORKFLOWS

if TYPE_CHECKING:
    from cluster.planning.plan import Plan


def load_tasks(config: Config, training: bool, quiet: bool) -> tuple[list[Task], list[Task]]:
    """Return the training and the evaluation tasks, and print how each dataset was read unless `quiet` is set."""
    train_tasks, eval_tasks = sources.load_tasks(config.data, training, Console(quiet).info)
    validate_tasks(config, [*train_tasks, *eval_tasks])
    return train_tasks, eval_tasks


def validate_tasks(config: Config, tasks: list[Task]) -> None:
    """Raise UserError if a task lacks a question or an answer, and no code of the user's can do without it."""
    if config.workflow not in WORKFLOWS or get_built_in_spec(config.workflow).adds_rewards:
        return
    reward_configs = (config, *get_role_reward_configs(config).values())
    reward_names = {name for reward_config in reward_configs for name in get_reward_weights(reward_config)}
    requires_answers = reward_names <= REWARDS.keys() and reward_names - {"none"}
    for task in tasks:
        if not task.question and not task.messages:
            raise UserError(
                f"workflow={config.workflow} needs a question, but task {task.id} has no question column "
                f"{QUESTION.format_hint(task.metadata)}, or set data.mapper."
            )
        if requires_answers and not task.is_labeled:
            raise UserError(
                f"The built-in rewards need a gold answer as text, but task {task.id} has no such answer column "
                f"{ANSWER.format_hint(task.metadata)}, or set data.mapper or your own reward."
            )


def restore_reader_version(plan: "Plan", config: Config, recipe_name: str) -> "Plan":
    """Return `plan` with the tasks of `data.reader_version=1` if it then resumes a stored run, and else unchanged.

    A run's directory and fingerprint depend on its tasks, so the command that started it must read them as it did.
    `config` is the plan's config as it was loaded.
    """
    if "reader_version" in config.data.model_fields_set:
        return plan
    released_paths = [run.path for run in list_candidate_runs(config, recipe_name) if _uses_reader_version_1(run)]
    if not released_paths:
        return plan
    data = plan.config.data.model_copy(update={"reader_version": 1})
    search = plan.config.search.model_copy(update={"html_text": "main"})
    try:
        train_tasks, eval_tasks = sources.load_tasks(data, training=True)
    except UserError:  # No stored run has this data.
        return plan
    stored_plan = replace(
        plan,
        config=plan.config.model_copy(update={"data": data, "search": search}),
        train_tasks=train_tasks,
        eval_tasks=eval_tasks,
        index_directory=ensure_index(search) if search.corpus else None,
    )
    fingerprint = compute_run_fingerprint(stored_plan.config, stored_plan.compute_data_digests())
    run, _ = select_run(config, recipe_name, fingerprint)
    return stored_plan if run.path in released_paths else plan


def _uses_reader_version_1(run: RunDirectory) -> bool:
    try:
        return run.read_settings()["data"]["reader_version"] == 1 and run.has_progress()
    except UserError:  # Another run's damage must not stop this one.
        return False
