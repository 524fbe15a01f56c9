"""Resolution of the data sources in a config to local files and tasks."""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from marl.config.data import DataConfig, Sources
from marl.config.datasets import HUB_DATASET_PATTERN, HUB_PREFIX
from marl.data.readers.hub import download_dataset, download_from_hub
from marl.data.readers.paths import expand_glob
from marl.data.synthetic import encyclopedia, word_problems
from marl.data.tasks.loader import read_tasks
from marl.data.tasks.split import get_question_key, split_holdout
from marl.data.tasks.table import ReadOptions
from marl.errors import UserError
from marl.records import Task
from marl.system.cache import ensure_cache_file


class SyntheticDataset(NamedTuple):
    generate: Callable[[int], str]
    """Return the dataset as JSON Lines, given a seed."""
    version: int


SYNTHETIC_DATASETS = {
    "encyclopedia": SyntheticDataset(encyclopedia.generate_encyclopedia, encyclopedia.VERSION),
    "twins": SyntheticDataset(encyclopedia.generate_twin_towns, encyclopedia.VERSION),
    "stories": SyntheticDataset(word_problems.generate_word_problems, word_problems.VERSION),
}
SYNTHETIC_DATASET_PATTERN = re.compile(rf"(?P<name>{'|'.join(SYNTHETIC_DATASETS)})(?::(?P<seed>\d{{1,18}}))?")

_logger = logging.getLogger("marl")


def make_source_absolute(source: str) -> str:
    """Return a local path as an absolute path, and a URI or the name of a synthetic dataset unchanged."""
    if SYNTHETIC_DATASET_PATTERN.fullmatch(source) or "://" in source:
        return source
    path = Path(source).expanduser()
    # The last component is not resolved, because a symbolic link's own suffix determines the format.
    return str(path.parent.resolve() / path.name)


def locate_source(source: str | Path) -> Path:
    """Return the local path or glob of `source`, after downloading or generating it if it is not cached."""
    if str(source).startswith(HUB_PREFIX):
        return download_from_hub(str(source))
    if "://" in str(source):
        # The message omits the URL, which may contain credentials.
        raise UserError(f"A data source is a URL, but only {HUB_PREFIX} URLs are supported. Download the file first.")
    if match := SYNTHETIC_DATASET_PATTERN.fullmatch(str(source)):
        dataset = SYNTHETIC_DATASETS[match["name"]]
        seed = int(match["seed"] or 0)
        return ensure_cache_file(f"{match['name']}-{seed}-v{dataset.version}.jsonl", lambda: dataset.generate(seed))
    return Path(source).expanduser()


def list_source_files(source: str | Path, is_eval: bool = False) -> list[Path]:
    """Return the local files of a dataset. `is_eval` selects the default split of a dataset on the hub."""
    if match := HUB_DATASET_PATTERN.fullmatch(str(source)):
        return download_dataset(match["id"], match["revision"], match["selection"], is_eval)
    return expand_glob(locate_source(source))


def load_tasks(
    config: DataConfig, training: bool, report: Callable[[str], None] = _logger.info
) -> tuple[list[Task], list[Task]]:
    """Return the training tasks and the evaluation tasks. Each task's `source` is the name of its dataset.

    Without `data.eval`, the evaluation tasks are held out from `data.train`. With it, `data.train` is read only if
    `training` is true. `report` receives a line for each dataset that says how it was read.
    """
    if config.train is None and (training or config.eval is None):
        raise UserError(f"Set {'data.train' if training else 'data.eval'} to a file of questions.")
    train_sets = read_task_sets(config, config.train if training or not config.eval else None, report)
    eval_sets = read_task_sets(config, config.eval, report, is_eval=True)
    if not eval_sets:
        # Also if `eval_limit` is 0: a later evaluation of the run would otherwise use its training questions.
        train_sets, eval_sets = _split_task_sets(train_sets, config.holdout)
    train_tasks = list(itertools.chain.from_iterable(train_sets.values()))
    if train_tasks and config.weights:
        _validate_weights(config.weights, train_tasks)
    eval_tasks = [task for tasks in eval_sets.values() for task in _limit_tasks(tasks, config.eval_limit)]
    return train_tasks, eval_tasks


def read_task_sets(
    config: DataConfig, sources: Sources, report: Callable[[str], None] = _logger.info, is_eval: bool = False
) -> dict[str, list[Task]]:
    """Return the tasks of each source by its name. A single unnamed source has the name ""."""
    if not sources:
        return {}
    named_sources = sources if isinstance(sources, dict) else {"": sources}
    return {name: _read_source(config, name, source, report, is_eval) for name, source in named_sources.items()}


def _read_source(
    config: DataConfig, name: str, source: str, report: Callable[[str], None], is_eval: bool
) -> list[Task]:
    options = ReadOptions(**config.get_dataset_settings(name), reader_version=config.reader_version)
    files = list_source_files(source, is_eval)
    return read_tasks(files, options, name, lambda layout: report(f"Read {name or source}: {layout}."))


def _split_task_sets(
    task_sets: dict[str, list[Task]], holdout_fraction: float
) -> tuple[dict[str, list[Task]], dict[str, list[Task]]]:
    """Return the training and held-out part of each set. A question held out in any set is trained on in none."""
    train_sets = {}
    eval_sets = {}
    for name, tasks in task_sets.items():
        train_sets[name], eval_sets[name] = split_holdout(tasks, holdout_fraction, name)
    eval_keys = {get_question_key(task) for tasks in eval_sets.values() for task in tasks}
    for name, tasks in train_sets.items():
        train_sets[name] = [task for task in tasks if get_question_key(task) not in eval_keys]
    return train_sets, eval_sets


def _validate_weights(weights: dict[str, float], tasks: list[Task]) -> None:
    """Raise UserError unless the keys of `weights` are exactly the sources of `tasks`."""
    source_names = dict.fromkeys(task.source for task in tasks)
    if "" in source_names:
        raise UserError("data.weights requires named sources, as in data.train={nq: nq.jsonl, math: math.jsonl}.")
    if source_names.keys() != weights.keys():
        raise UserError(
            f"data.weights has the keys {', '.join(weights)}; set a weight for each of {', '.join(source_names):.300}."
        )


def _limit_tasks(tasks: list[Task], limit: int | None) -> list[Task]:
    """Return the first `limit` tasks, round-robin over their sources, because verl's files concatenate datasets."""
    if limit is None or limit >= len(tasks):
        return tasks
    tasks_by_source = defaultdict(list)
    for task in tasks:
        tasks_by_source[task.source].append(task)
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*tasks_by_source.values()))
    return list(itertools.islice(filter(None, interleaved), limit))
