"""Saves and loads sharded learner state. Each rank writes its own shards, and any number of ranks can load them."""

import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from marl.errors import UserError


class AsyncSave:
    """A checkpoint write that runs in the background.

    The constructor returns once `states` has been copied. With `in_place` nothing is copied, and the tensors must not
    change until `wait_until_released` returns. Nothing else may use `process_group` until `wait` returns.
    """

    def __init__(
        self, states: Mapping[str, Any], directory: Path, process_group: Any = None, in_place: bool = False
    ) -> None:
        self._directory = directory
        self._in_place = in_place
        self._future: Any
        if in_place:
            executor = ThreadPoolExecutor(1)
            self._future = executor.submit(dcp.save, dict(states), checkpoint_id=directory, process_group=process_group)
            executor.shutdown(wait=False)
        else:
            self._future = dcp.async_save(dict(states), checkpoint_id=directory, process_group=process_group)

    def wait_until_released(self) -> None:
        """Block until the tensors of `states` may change. A failed write is reported only by `wait`."""
        if self._in_place:
            self._future.exception()

    def wait(self) -> None:
        """Block until the shards are written. Raise UserError if the write failed."""
        try:
            self._future.result()
        except dcp.CheckpointException as error:  # This is a BaseException, which would terminate the process.
            cause, _ = next(iter(error.failures.values()))
            raise UserError(
                "The checkpoint could not be written; earlier checkpoints are intact. Check whether the disk of "
                f"{self._directory.parent.parent} is full. Cause: {str(cause).splitlines()[0]}"
            ) from None


def load_checkpoint(states: Mapping[str, Any], directory: Path, no_dist: bool = False) -> None:
    """Load the shards in `directory` into the tensors of `states`, which may be any subset of the saved state.

    With `no_dist`, this process loads them without a process group.
    """
    try:
        # PyTorch warns when there is no process group.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dcp.load(dict(states), checkpoint_id=directory, no_dist=no_dist)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"The checkpoint {directory.parent} cannot be read: {cause!r}") from None
