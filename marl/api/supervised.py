"""The steps in which `marl sft` differs from `marl train` before the run starts."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from marl.api.tasks import load_tasks
from marl.config import Config
from marl.errors import UserError
from marl.records import Task
from marl.supervised.dataset import load_dataset
from marl.supervised.rows import has_conversations
from marl.supervised.settings import count_steps

if TYPE_CHECKING:
    from cluster.planning.plan import Plan


def load_eval_tasks(config: Config, quiet: bool) -> list[Task]:
    """Return the tasks of `data.eval`, or [] unless it holds questions."""
    if not config.data.eval or config.data.eval_limit == 0 or has_conversations(config.data.eval):
        return []
    return load_tasks(config, training=False, quiet=quiet)[1]


def add_dataset(plan: "Plan", config: Config, epochs: float | None) -> "Plan":
    """Return `plan` with its tokenized conversations and its number of steps. `config` must be as it was loaded."""
    if epochs is not None and not 0 < epochs < math.inf:
        raise UserError(f"epochs must be a positive number, not {epochs}.")
    dataset = load_dataset(plan.config, plan.chat_tokenizers, None if plan.eval_tasks else plan.config.data.eval)
    plan.config.train.steps = count_steps(config.train, len(dataset.groups), epochs)
    return replace(plan, dataset=dataset)
