"""The interface between the training loop and its data: rollouts in RL, and conversations in supervised training."""

from typing import Any, Protocol

from learners.packer import PackedBatch
from marl.records import Metrics


class BatchSource(Protocol):
    """Provides the packs of each training step. For one step, the loop calls the methods in the order below."""

    def schedule_steps(self, engine_step: int) -> None:
        """Start the work that is allowed now that every engine holds the weights of `engine_step`."""

    def has_started(self, step: int) -> bool:
        """Return whether the data of `step` can become available without a further call to `schedule_steps`."""

    async def wait_for_data(self, step: int) -> None:
        """Wait until the data of `step` is available. Unlike the following methods, this one may be canceled."""

    async def get_packed_batch(self, step: int) -> PackedBatch:
        """Return the learner's input for `step`, which may have been packed during the previous step."""

    async def complete_metrics(self, step: int, learner_metrics: Metrics) -> Metrics:
        """Return the learner's metrics together with those of the step's data, once that data is stored."""

    def mark_completed(self, step: int) -> None:
        """Record that `step` was trained, so that a resumed run does not repeat its data."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the dataset, which checkpoints store."""

    async def close(self) -> None:
        """Cancel the work for later steps."""
