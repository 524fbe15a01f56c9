"""Returns a run to a checkpoint's step, and keeps the records of the later steps in another directory."""

import json
import re
import shutil
from pathlib import Path

from marl.records import Metrics
from marl.runs import storage
from marl.system.atomic_write import TEMPORARY_SUFFIX, remove_path, write_text_atomically

METRICS_FILE_NAME = "metrics.jsonl"
EPISODES_NAME_PATTERN = re.compile(r"(?:train|eval)-([0-9]{6,})\.parquet")
CHECKPOINT_EVALUATION_PATTERN = re.compile(r"step-([0-9]{6,})-.+")
"""The name of the directory that `marl eval` writes for a checkpoint."""


def roll_back(run_path: Path, metrics: list[Metrics], step: int, archive_directory: Path) -> None:
    """Move the `metrics`, episodes and evaluations after `step` to `archive_directory`, and delete temporary files."""
    if later_rows := [row for row in metrics if row["step"] > step]:
        archive_directory.mkdir(parents=True, exist_ok=True)
        lines = "".join(json.dumps(row) + "\n" for row in later_rows)
        write_text_atomically(archive_directory / METRICS_FILE_NAME, lines)
    storage.truncate_lines(run_path / METRICS_FILE_NAME, len(metrics) - len(later_rows))
    for name, pattern in (("episodes", EPISODES_NAME_PATTERN), ("evaluations", CHECKPOINT_EVALUATION_PATTERN)):
        for path, path_step in storage.list_paths_by_step(run_path / name, pattern).items():
            if path_step > step:
                (archive_directory / name).mkdir(parents=True, exist_ok=True)
                shutil.move(path, archive_directory / name / path.name)  # `episodes` may link to another disk.
    for path in run_path.glob(f"*/.*{TEMPORARY_SUFFIX}"):
        remove_path(path)
