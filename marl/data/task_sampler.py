"""Samples training tasks so that each is used exactly once in an epoch, even across restarts."""

import functools
import heapq
import itertools
import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from marl.data.tasks.exclusion import is_excluded
from marl.records import Task


class TaskSampler:
    """Assigns tasks to group ids. A group id is an index into the infinite sequence of shuffled epochs.

    A group is in flight from `sample_task` until `mark_completed`. `state` is a checkpoint's `state_dict()`. With
    `weights`, keyed by `Task.source`, the sources are interleaved in proportion, and each has its own epochs. The
    group ids of the tasks in `exclusions`, the value of `data.exclude`, are skipped.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        seed: int,
        state: dict[str, Any] | None = None,
        weights: Mapping[str, float] | None = None,
        exclusions: Collection[str] = (),
    ) -> None:
        if weights:
            source_names = sorted(weights)
            total_weight = sum(weights[name] for name in source_names)
            self._source_tasks = [[task for task in tasks if task.source == name] for name in source_names]
            self._source_fractions = [weights[name] / total_weight for name in source_names]
        else:
            self._source_tasks = [list(tasks)]
            self._source_fractions = [1.0]
        self._seed = seed
        self._exclusions = frozenset(exclusions)
        self._get_permutation = functools.lru_cache(4 * len(self._source_tasks))(self._compute_permutation)
        self._next_group_id: int = state["next"] if state else 0
        self._in_flight: set[int] = set(state["open"]) if state else set()
        self._retry_queue = deque(sorted(self._in_flight))

    def sample_task(self) -> tuple[int, Task]:
        """Return the next group id and its task. Groups that were in flight at the checkpoint come first."""
        while True:
            group_id, task = self._sample_any_task()
            if not is_excluded(task, self._exclusions):
                return group_id, task
            self.mark_completed([group_id])

    def _sample_any_task(self) -> tuple[int, Task]:
        if self._retry_queue:
            group_id = self._retry_queue.popleft()
        else:
            group_id = self._next_group_id
            self._next_group_id += 1
            self._in_flight.add(group_id)
        source_index, source_position = _select_source(self._source_fractions, group_id)
        tasks = self._source_tasks[source_index]
        epoch, index = divmod(source_position, len(tasks))
        return group_id, tasks[self._get_permutation(source_index, epoch)[index]]

    def mark_completed(self, group_ids: Iterable[int]) -> None:
        """Record that these groups were trained or dropped, so that a resumed run does not sample them again."""
        self._in_flight.difference_update(group_ids)

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable state that checkpoints store."""
        return {"next": self._next_group_id, "open": sorted(self._in_flight)}

    def _compute_permutation(self, source_index: int, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, epoch, source_index])
        return rng.permutation(len(self._source_tasks[source_index]))


def _select_source(fractions: list[float], group_id: int) -> tuple[int, int]:
    """Return the index of the source that supplies `group_id`, and how many tasks it has supplied before.

    A source supplies its task k at the virtual time (k + 1/2) / fraction, and group ids follow that time order. About
    t tasks precede time t, so the search starts shortly before `group_id` instead of at 0.
    """
    start_time = max(0, group_id - 2 * len(fractions))
    start_positions = [math.ceil(start_time * fraction - 0.5) for fraction in fractions]

    def iter_schedule(source_index: int) -> Iterator[tuple[float, int, int]]:
        for position in itertools.count(start_positions[source_index]):
            yield (position + 0.5) / fractions[source_index], source_index, position

    schedule = heapq.merge(*map(iter_schedule, range(len(fractions))))
    _, source_index, position = next(itertools.islice(schedule, group_id - sum(start_positions), None))
    return source_index, position
