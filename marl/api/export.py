"""Export a run's trained team."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from marl.api.loading import load_trained_config, replace_weight_paths
from marl.config import Overrides
from marl.errors import UserError
from marl.reporting.console import Console
from marl.runs import storage
from marl.runs.checksums import write_checksums
from marl.runs.export_directory import write_team_files
from marl.runs.run_directory import RunDirectory
from marl.system.atomic_write import write_atomically
from marl.system.reaper import Reaper


def export(
    run: str | Path,
    out: str | Path,
    dtype: Literal["bfloat16", "float32"] | None = None,
    merge: bool = False,
    weights_only: bool = False,
    overrides: Sequence[Overrides] = (),
) -> Path:
    """Write the policies of the run's latest checkpoint to `out`, by default in the dtype that the run sampled with.

    A model is written in the format of transformers, and an adapter in that of PEFT or, with `merge`, merged into its
    base model. If several policies were trained, each gets a subdirectory. Unless `weights_only`, the team's settings,
    code, search index and other models are included, so that `ask`, `eval` and `serve` accept `out` like a run.
    `overrides` give the new paths of files that have moved.
    """
    output_directory = Path(out).expanduser().resolve()
    checkpoint = RunDirectory(run).get_latest_checkpoint()
    config, _ = load_trained_config(checkpoint.path, (*overrides, {"dtype": dtype} if dtype else {}))
    checkpoint.verify()
    _prepare_output_directory(output_directory)

    from cluster.planning.plan import resolve_paths
    from learners.export import export_policy

    config = resolve_paths(config)
    models = {name: policy.model for name, policy in config.local_policies.items()}
    with (
        storage.translate_disk_full_error(output_directory),
        Reaper() as reaper,
        write_atomically(output_directory) as temporary_path,
        Console().show_progress("Indexing passages") as progress,
    ):
        policy_names = checkpoint.read_state()["policies"]
        weight_directories = {
            name: temporary_path / name if len(policy_names) > 1 else temporary_path for name in policy_names
        }
        reaper.add_directory(temporary_path)
        temporary_path.mkdir()
        if not weights_only:
            config = replace_weight_paths(config, weight_directories, merge)
            write_team_files(config, checkpoint.step, temporary_path, progress)
        for name, directory in weight_directories.items():
            export_policy(checkpoint, name, directory, dtype, merge, models.get(name))
        if not weights_only:
            write_checksums(temporary_path, "*.safetensors")
    return output_directory


def _prepare_output_directory(directory: Path) -> None:
    """Create the parent of `directory`, and raise UserError unless an export can atomically replace `directory`."""
    if directory.is_file() or any(directory.glob("*")):
        raise UserError(f"{directory} is not empty. Export to a new directory.")
    if os.path.ismount(directory):
        raise UserError(f"{directory} is a mount point, which an export cannot replace. Export to a subdirectory.")
    with storage.translate_write_error(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory.parent).close()
