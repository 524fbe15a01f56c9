"""What a trainer's process is asked to do, and the file in which it reports each step."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from marl.data.task_sampler import TaskSampler
from marl.records import Task

GROUP_SIZE = 8


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    prompts: list[str]
    batch_size: int
    """The prompts of one step."""
    max_tokens: int
    max_context: int
    mean_reply: int | None = None
    """The mean of the geometric distribution of reply lengths, or None if replies reach `max_tokens`."""


@dataclass(frozen=True)
class Job:
    workload: Workload
    settings: dict[str, Any]
    first_step: int
    """The index of the first batch. A trainer with a shorter warm-up starts later, to time the same batches."""
    gpu_count: int
    directory: str

    @property
    def metrics_path(self) -> Path:
        return Path(self.directory, "metrics.jsonl")

    def list_prompts(self) -> list[str]:
        """Return the prompts from `first_step` on, in the order in which marl samples them."""
        task_sampler = TaskSampler([Task("", prompt) for prompt in self.workload.prompts], seed=0)
        prompts = [task_sampler.sample_task()[1].question for _ in self.workload.prompts]
        return prompts[self.first_step * self.workload.batch_size :]

    def list_conversations(self) -> list[list[dict[str, str]]]:
        return [[{"role": "user", "content": prompt}] for prompt in self.list_prompts()]

    def append_metrics(self, **metrics: float) -> None:
        with self.metrics_path.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the complete lines of `metrics_path`, whose writer may have been killed."""
        text = self.metrics_path.read_text() if self.metrics_path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load_from_command_line(cls) -> Self:
        """Load the job from the file that the process's first argument names."""
        fields = json.loads(Path(sys.argv[1]).read_text())
        return cls(**fields | {"workload": Workload(**fields["workload"])})
