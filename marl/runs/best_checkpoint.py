"""Maintains `checkpoints/best`, the link to the checkpoint with the best value of `checkpoint.keep_best`."""

from marl.config.training import CheckpointConfig
from marl.errors import UserError, suggest_name
from marl.runs.run_directory import RunDirectory
from marl.system.atomic_write import write_atomically

EVALUATION_PREFIX = "eval/"
MINIMIZED_SUFFIXES = ("loss", "kl")


def update_best_checkpoint(run: RunDirectory, config: CheckpointConfig) -> None:
    """Link the best evaluated checkpoint, the earliest on a tie, and delete the previous best unless it is kept.

    A best checkpoint from before the code last changed cannot be compared, so it is kept under another link.
    Raise UserError if the run's evaluations lack the metric. No save may be in progress.
    """
    assert config.keep_best
    metric = EVALUATION_PREFIX + config.keep_best.removeprefix(EVALUATION_PREFIX)
    rows = run.read_comparable_metrics()
    metric_names = {name for row in rows for name in row if name.startswith(EVALUATION_PREFIX)}
    if metric_names and metric not in metric_names:
        hint = suggest_name(metric, metric_names) or f" They have {', '.join(sorted(metric_names))}."
        raise UserError(f"checkpoint.keep_best is {metric}, which this run's evaluations do not report.{hint}")
    values_by_step = {row["step"]: row[metric] for row in rows if row.get(metric) is not None}
    candidates = [checkpoint for checkpoint in run.list_checkpoints() if checkpoint.step in values_by_step]
    if not candidates:
        return
    mode = config.best_mode or ("min" if metric.endswith(MINIMIZED_SUFFIXES) else "max")
    select_best = min if mode == "min" else max
    best_checkpoint = select_best(candidates, key=lambda checkpoint: values_by_step[checkpoint.step])
    run.validate_ownership()
    link = run.best_checkpoint_link
    change_step = run.read_code_history().last_change_step
    if any(old.step < change_step and old.path.resolve() == link.resolve() for old in run.list_checkpoints()):
        link.replace(link.with_name(f"{link.name}-before-{change_step:06}"))
    with write_atomically(link) as temporary_path:
        temporary_path.symlink_to(best_checkpoint.path.name)
    run.delete_old_checkpoints(config.keep, config.keep_every)
