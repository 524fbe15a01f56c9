"""The data of supervised training: groups of tokenized conversations."""

import asyncio
import time
from typing import Any

import numpy as np

from cluster.training.learner_group import LearnerGroup
from learners.packer import PackedBatch
from marl.config import Config
from marl.records import Metrics
from marl.supervised.dataset import SupervisedDataset, build_samples

RL_METRIC_NAMES = ("logprob_gap", "clip_fraction", "capped_fraction", "kl", "moved")
"""The learner's metrics that have no meaning without a sampler."""


class ConversationSource:
    """The `BatchSource` of `marl sft`. A batch depends only on the seed and the step, so it has no state."""

    def __init__(self, dataset: SupervisedDataset, config: Config, learner_group: LearnerGroup) -> None:
        self._groups = dataset.groups
        self._config = config
        self._learner_group = learner_group
        self._next_batch: asyncio.Task[PackedBatch] | None = None
        self._epoch = -1
        self._permutation = np.zeros(0, np.int64)

    def schedule_steps(self, engine_step: int) -> None:
        pass

    def has_started(self, step: int) -> bool:
        return True

    async def wait_for_data(self, step: int) -> None:
        pass

    async def get_packed_batch(self, step: int) -> PackedBatch:
        """Return the packs of `step`, and start a thread on those of the next step."""
        batch = await (self._next_batch or asyncio.to_thread(self._pack_batch, step))
        self._next_batch = None
        if step < self._config.train.steps:
            self._next_batch = asyncio.create_task(asyncio.to_thread(self._pack_batch, step + 1))
        return batch

    async def complete_metrics(self, step: int, learner_metrics: Metrics) -> Metrics:
        """Return the learner's metrics, with `loss` and `ROLE/loss` as means over the step's trained tokens."""
        metrics = {
            name: value for name, value in learner_metrics.items() if name.rpartition("/")[2] not in RL_METRIC_NAMES
        }
        losses = []
        target_counts = []
        for role in self._config.trained_roles:
            metrics[f"{role}/loss"] = metrics.pop(f"{role}/cross_entropy")
            if metrics[f"{role}/targets"]:
                losses.append(metrics[f"{role}/loss"])
                target_counts.append(metrics[f"{role}/targets"])
        loss = None if None in losses else float(np.average(losses, weights=target_counts))
        return {"loss": loss, "epoch": step * self._config.train.questions / len(self._groups)} | metrics

    def mark_completed(self, step: int) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    async def close(self) -> None:
        if self._next_batch:  # Its thread cannot be canceled.
            await asyncio.gather(self._next_batch, return_exceptions=True)

    def _pack_batch(self, step: int) -> PackedBatch:
        """Pack the next `train.questions` groups in the endless sequence of shuffled epochs, as one minibatch."""
        batch_size = self._config.train.questions
        conversations = []
        for position in range((step - 1) * batch_size, step * batch_size):
            epoch, index = divmod(position, len(self._groups))
            if epoch != self._epoch:
                self._epoch = epoch
                self._permutation = np.random.default_rng([self._config.seed, epoch]).permutation(len(self._groups))
            conversations += self._groups[self._permutation[index]]
        minibatches = {name: [samples] for name, samples in build_samples(conversations, self._config).items()}
        return self._learner_group.packer.pack_minibatches(minibatches)


async def evaluate_loss(dataset: SupervisedDataset, config: Config, learner_group: LearnerGroup) -> Metrics:
    """Return the mean cross-entropy over the trained tokens of the evaluation conversations, overall and by role."""
    start_time = time.perf_counter()
    logprobs_by_name: dict[str, list[np.ndarray]] = {"eval/loss": []}
    for policy_name, samples in build_samples(dataset.eval_conversations, config).items():
        for sample, logprobs in zip(samples, await learner_group.compute_logprobs(policy_name, samples), strict=True):
            logprobs_by_name["eval/loss"].append(logprobs)
            logprobs_by_name.setdefault(f"eval/{sample.role}/loss", []).append(logprobs)
    losses = {name: -float(np.concatenate(arrays).mean()) for name, arrays in logprobs_by_name.items()}
    metrics: Metrics = {name: loss if np.isfinite(loss) else None for name, loss in losses.items()}
    return metrics | {"eval/count": len(dataset.eval_conversations), "eval/seconds": time.perf_counter() - start_time}
