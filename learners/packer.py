"""Packs samples for all learner ranks, and puts each rank's packs into Ray's object store."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from learners.packing import Pack, build_packs, split_by_sample
from marl.records import FloatArray, Sample

RankScores = Sequence[list[FloatArray]]
"""For each rank and each of its packs, one score for each target."""


@dataclass(frozen=True)
class PackedBatch:
    """The learner's input for one training step. The object store frees the packs when this record is dropped."""

    rank_references: list[Any]
    """For each rank, an object reference to the `minibatches` argument of `LearnerActor.train_step`."""
    work_counts: dict[str, tuple[int, int, int]]
    """For each policy and critic, the sum of `Pack.work_counts` over all ranks."""
    unshared_token_count: int
    """The number of tokens that the learner would compute without prefix sharing."""


@dataclass(frozen=True)
class Packer:
    """The learner's packing parameters. It needs no torch, so any process can pack."""

    roles: tuple[str, ...]
    pack_tokens: int
    is_capacity_fixed: bool
    """Whether `learner.pack_tokens` is set. Otherwise `pack_tokens` is a minimum."""
    rank_count: int
    """In this module, the ranks that share each pack under `learner.sequence_parallel` count as one rank."""
    shares_prefixes: Mapping[str, bool]
    """By policy, critic or teacher name."""

    def pack_minibatches(self, minibatches: Mapping[str, Sequence[Sequence[Sample]]]) -> PackedBatch:
        """Pack the non-empty `minibatches` of each policy and critic."""
        rank_minibatches: list[dict[str, list[list[Pack]]]] = [{} for _ in range(self.rank_count)]
        work_counts = {}
        unshared_token_count = 0
        for name, sample_lists in minibatches.items():
            learner_packs = []
            for samples in sample_lists:
                unshared_token_count += sum(int(sample.targets[-1]) for sample in samples)
                for packed, packs in zip(rank_minibatches, self.pack_samples(name, samples), strict=True):
                    packed.setdefault(name, []).append(packs)
                    learner_packs += packs
            work_counts[name] = _sum_work_counts(learner_packs)
        return PackedBatch(list(map(ray.put, rank_minibatches)), work_counts, unshared_token_count)

    def pack_samples(self, name: str, samples: Sequence[Sample]) -> list[list[Pack]]:
        """Return each rank's packs of `samples` for the policy, critic or teacher `name`."""
        capacity = self.pack_tokens
        if not self.is_capacity_fixed:
            # A sample that fills a pack cannot share its prefix, so the default capacity grows with the longest one.
            capacity = max(capacity, 3 * max(len(sample.tokens) for sample in samples) // 2)
        return build_packs(samples, self.roles, capacity, self.rank_count, self.shares_prefixes[name])


def split_rank_scores(rank_packs: Sequence[list[Pack]], rank_scores: RankScores) -> list[FloatArray]:
    """Regroup the scores of the packs that `Packer.pack_samples` returned by sample."""
    all_packs = [pack for packs in rank_packs for pack in packs]
    return split_by_sample(all_packs, [scores for pack_scores in rank_scores for scores in pack_scores])


def _sum_work_counts(packs: Iterable[Pack]) -> tuple[int, int, int]:
    """Return the sum of `Pack.work_counts`, without the padding packs."""
    work_counts = [pack.work_counts for pack in packs if pack.loss_weights.any()]
    token_count, attention_pair_count, prediction_count = np.sum([(0, 0, 0), *work_counts], axis=0).tolist()
    return token_count, attention_pair_count, prediction_count
