"""One checkpoint of a run. docs/formats.md describes the format."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.errors import UserError
from marl.runs.checksums import describe_damage
from marl.runs.storage import list_paths_by_step

CHECKPOINT_NAME_PATTERN = re.compile(r"step-([0-9]{6,})")


@dataclass(frozen=True)
class Checkpoint:
    """The directory of one checkpoint."""

    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.rpartition("-")[2])

    @property
    def shard_directory(self) -> Path:
        """The directory of the weights and the optimizer state of every trained policy and critic."""
        return self.path / "shards"

    def get_model_directory(self, policy: str) -> Path:
        """Return the directory that holds the model config and the tokenizer of `policy`."""
        return self.path / "models" / policy

    def read_state(self) -> dict[str, Any]:
        """Return the driver state that was saved with the checkpoint."""
        state_path = self.path / "state.json"
        try:
            return json.loads(state_path.read_bytes())
        except (OSError, ValueError):
            raise self.build_damage_error(f"{state_path} is missing or damaged.") from None

    def verify(self) -> None:
        """Raise UserError if a file does not match its checksum. This reads the whole checkpoint."""
        if damage := describe_damage(self.path):
            raise self.build_damage_error(damage)

    def build_damage_error(self, damage: str) -> UserError:
        """Return an error that adds to the sentence `damage` how to fall back to an earlier checkpoint."""
        if not self.path.exists():
            return UserError(f"{self.path} was deleted while it was read. Run the command again.")
        steps = list(list_paths_by_step(self.path.parent, CHECKPOINT_NAME_PATTERN).values())
        if len(steps) < 2:
            return UserError(f"{damage} The run has no other checkpoint. Restore the file, or train in a new run.dir.")
        if self.step != steps[-1]:
            return UserError(f"{damage} Restore the file, or use another checkpoint in {self.path.parent}.")
        command = shlex.join(["mv", str(self.path), f"{self.path}.damaged"])
        return UserError(f"{damage} Restore the file, or fall back to the checkpoint of step {steps[-2]}: {command}")
