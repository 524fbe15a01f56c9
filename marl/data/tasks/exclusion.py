"""Applies `data.exclude`, which skips rows without changing the data that identifies a run."""

from collections.abc import Collection, Sequence

from marl.data.tasks.split import compute_task_digest
from marl.errors import UserError
from marl.records import Task


def compute_row_key(task: Task) -> str:
    """Return the name of the content of `task` in `data.exclude`. Ids can repeat, and differ between datasets."""
    return f"row-{compute_task_digest([task])[:10]}"


def is_excluded(task: Task, exclusions: Collection[str]) -> bool:
    return bool(exclusions) and (task.id in exclusions or compute_row_key(task) in exclusions)


def remove_excluded(tasks: Sequence[Task], exclusions: Collection[str]) -> list[Task]:
    """Return the tasks that are not excluded. Raise UserError if all are."""
    remaining_tasks = [task for task in tasks if not is_excluded(task, exclusions)]
    if tasks and not remaining_tasks:
        raise UserError("data.exclude matches every row of a dataset. Remove some of its entries.")
    return remaining_tasks


def describe_exclusions(train_tasks: Sequence[Task], eval_tasks: Sequence[Task], exclusions: Collection[str]) -> str:
    """Return how many rows `exclusions` match. Raise UserError if one matches none."""
    matches = [[task for task in tasks if is_excluded(task, exclusions)] for tasks in (train_tasks, eval_tasks)]
    matched_names = {name for tasks in matches for task in tasks for name in (task.id, compute_row_key(task))}
    if unknown_names := set(exclusions) - matched_names:
        raise UserError(f"data.exclude has {min(unknown_names)}, which is not the id or the key of any row.")
    for tasks in (train_tasks, eval_tasks):
        remove_excluded(tasks, exclusions)
    return f"{len(matches[0])} training and {len(matches[1])} held-out rows"


def format_exclusion_hint(task: Task, exclusions: Collection[str]) -> str:
    """Return a sentence with the override that excludes `task` in addition to `exclusions`."""
    return (
        f"To skip this row, repeat the command with 'data.exclude=[{','.join([*exclusions, compute_row_key(task)])}]'."
    )
