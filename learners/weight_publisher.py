"""Encodes a rank's weight shards as deltas against the weights that it last published."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from marl.inference.weight_transfer import BLOCK_SIZE, INTEGER_DTYPES, WeightDelta, compute_checksum

BUCKET_BLOCKS = 1024
"""The capacity of a bucket in blocks. Larger tensors are split, because a comparison needs about ten bytes per element
while the next step's activations are also in memory."""

_Payload = tuple[np.ndarray, ...]
"""The arrays of one `WeightDelta`: (values,) if it is dense, and (values, counts, offsets) if it is sparse."""


@dataclass(frozen=True, eq=False)
class ShardSlice:
    """A rank's shard of one tensor, or as much of the shard as fits in one bucket."""

    name: str
    weight: DTensor
    local_elements: slice
    """Its range in the rank's flattened shard."""
    span: tuple[int, int]
    """Its range in the full flattened tensor."""
    bucket_blocks: slice
    """The blocks that it occupies in its bucket."""

    @property
    def element_count(self) -> int:
        return self.span[1] - self.span[0]

    @property
    def bucket_elements(self) -> slice:
        """This slice's element range in its bucket, excluding the padding of its last block."""
        start = self.bucket_blocks.start * BLOCK_SIZE
        return slice(start, start + self.element_count)

    def get_values(self) -> Tensor:
        """Return a view of this slice's current master weights."""
        return self.weight.to_local().detach().flatten()[self.local_elements]


class WeightPublisher:
    """Produces weight updates for the inference engines from one rank's shards.

    Each rank publishes its own rows of each tensor, so there is no all-gather and no rank waits for another. Tensors
    are compared in buckets, because every read of a result synchronizes with the GPU.

    Deltas are small only because rounding hides most of an update. Engines in float32 therefore get the master weights
    themselves, and no copy is kept for a comparison.
    """

    def __init__(self, weights: Mapping[str, DTensor], dtype: str) -> None:
        self._dtype = getattr(torch, dtype)
        self._integer_dtype = getattr(torch, INTEGER_DTYPES[dtype])
        self._buckets: list[list[ShardSlice]] = []
        for name, weight in weights.items():
            mesh = weight.device_mesh
            local_size = weight.to_local().numel()
            rows_per_rank = math.ceil(len(weight) / mesh.size())
            offset = mesh.get_local_rank() * rows_per_rank * math.prod(weight.shape[1:])
            for start, end in itertools.pairwise([*range(0, local_size, BUCKET_BLOCKS * BLOCK_SIZE), local_size]):
                blocks = self._reserve_blocks(math.ceil((end - start) / BLOCK_SIZE))
                shard = ShardSlice(name, weight, slice(start, end), (offset + start, offset + end), blocks)
                self._buckets[-1].append(shard)
        self._is_rounded = self._dtype != torch.float32
        self._published_bits = [self._flatten_bucket(bucket) for bucket in self._buckets if self._is_rounded]

    @property
    def published_bits(self) -> list[Tensor]:
        """The copy of the weights that the next deltas are computed against."""
        return self._published_bits

    def iter_deltas(self) -> Iterator[list[WeightDelta]]:
        """Yield each bucket's changes since the previous call, or since construction.

        The weights must not change until the last bucket has been consumed.
        """
        if not self._is_rounded:
            yield from self.iter_full_weights()
            return
        for index, bucket in enumerate(self._buckets):
            bits = self._flatten_bucket(bucket)
            previous_bits = self._published_bits[index]
            self._published_bits[index] = bits
            payloads = _encode_sparse(bucket, bits, previous_bits) or _encode_dense(bucket, bits)
            yield _build_deltas(bucket, bits, payloads)

    def iter_full_weights(self) -> Iterator[list[WeightDelta]]:
        """Yield each bucket of the weights as dense deltas. They must not have changed since the last `iter_deltas`."""
        if not self._is_rounded:
            yield from ([_build_unrounded_delta(shard) for shard in bucket] for bucket in self._buckets)
            return
        for bucket, bits in zip(self._buckets, self._published_bits, strict=True):
            yield _build_deltas(bucket, bits, _encode_dense(bucket, bits))

    def _reserve_blocks(self, block_count: int) -> slice:
        """Return a range of `block_count` blocks in the last bucket, after appending a new bucket if it is too full."""
        used_count = self._buckets[-1][-1].bucket_blocks.stop if self._buckets else BUCKET_BLOCKS
        if used_count + block_count > BUCKET_BLOCKS:
            self._buckets.append([])
            used_count = 0
        return slice(used_count, used_count + block_count)

    def _flatten_bucket(self, bucket: list[ShardSlice]) -> Tensor:
        """Return the bucket's current weights, cast to the engines' dtype, as one zero-padded integer tensor."""
        element_count = bucket[-1].bucket_blocks.stop * BLOCK_SIZE
        flat = torch.empty(element_count, dtype=self._dtype, device=bucket[0].weight.device)
        for shard in bucket:
            flat[shard.bucket_elements] = shard.get_values()
            flat[shard.bucket_elements.stop : shard.bucket_blocks.stop * BLOCK_SIZE] = 0
        return flat.view(self._integer_dtype)


def _build_unrounded_delta(shard: ShardSlice) -> WeightDelta:
    """Return a dense delta of the master weights. On a CPU it shares their memory."""
    bits = shard.get_values().view(torch.int32).cpu().numpy()
    return WeightDelta(shard.name, shard.span, compute_checksum(bits), bits)


def _build_deltas(bucket: list[ShardSlice], bits: Tensor, payloads: list[_Payload]) -> list[WeightDelta]:
    """Return one delta for each slice of `bucket`, with its payload and the checksum of its part of `bits`."""
    block_checksums = bits.view(torch.int64).view(len(bits) // BLOCK_SIZE, -1).sum(1).cpu().numpy()
    return [
        WeightDelta(shard.name, shard.span, int(block_checksums[shard.bucket_blocks].sum()), *payload)
        for shard, payload in zip(bucket, payloads, strict=True)
    ]


def _encode_dense(bucket: list[ShardSlice], bits: Tensor) -> list[_Payload]:
    """Return all values of each slice of `bucket`."""
    values = bits.cpu().numpy()
    return [(values[shard.bucket_elements],) for shard in bucket]


def _encode_sparse(bucket: list[ShardSlice], bits: Tensor, previous_bits: Tensor) -> list[_Payload] | None:
    """Return each slice's changed values, per-block counts and offsets, or None if a dense encoding is as small."""
    is_changed = bits != previous_bits
    sparse_bytes = int(is_changed.count_nonzero()) * (2 + bits.itemsize)  # An offset takes two bytes.
    dense_bytes = sum(shard.element_count for shard in bucket) * bits.itemsize
    if sparse_bytes >= dense_bytes:
        return None
    changed_indices = is_changed.nonzero()[:, 0]
    block_starts = torch.arange(0, len(bits) + 1, BLOCK_SIZE, device=bits.device)
    block_bounds = torch.searchsorted(changed_indices, block_starts).cpu().numpy()
    values = bits[changed_indices].cpu().numpy()
    counts = np.diff(block_bounds).astype(np.int32)
    offsets = changed_indices.to(torch.int16).cpu().numpy().view(np.uint16)  # The cast keeps the low 16 bits.
    payloads: list[_Payload] = []
    for shard in bucket:
        changes = slice(block_bounds[shard.bucket_blocks.start], block_bounds[shard.bucket_blocks.stop])
        payloads.append((values[changes], counts[shard.bucket_blocks], offsets[changes]))
    return payloads
