"""Weight transfer: learners send deltas, each node applies them to one buffer, and the node's engines mmap it."""

import itertools
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from marl.records import Version
from marl.system.memfd import create_memfd

if TYPE_CHECKING:
    import torch

BLOCK_SIZE = 1 << 16
"""A delta addresses changed elements by 16-bit offsets within blocks of this many elements."""
INTEGER_DTYPES = {"bfloat16": "int16", "float32": "int32"}
"""Weights are transferred as integers of the same width: NumPy has no bfloat16, and integers compare bit for bit."""
APPLY_THREAD_COUNT = min(8, os.cpu_count() or 1)
APPLY_BATCH_SIZE = 2 * APPLY_THREAD_COUNT
"""The number of deltas that are fetched before they are applied. Each pins up to 128 MiB of the object store."""


@dataclass(frozen=True, eq=False)
class WeightDelta:
    """New values for one rank's part of one tensor, either dense (all elements) or sparse (changed elements)."""

    name: str
    span: tuple[int, int]
    """The start and end of the part in the flattened tensor."""
    checksum: int
    """The sum of the span's 64-bit words after the update, which is cheap on both the GPU and the CPU."""
    values: NDArray[np.integer]
    counts: NDArray[np.int32] | None = None
    """The number of changed elements in each block, or None for a dense delta."""
    offsets: NDArray[np.uint16] | None = None
    """The offset of each changed element within its block, or None for a dense delta."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.values, self.counts, self.offsets) if array is not None)


@dataclass(frozen=True)
class WeightFile:
    """A file of concatenated tensors in the engines' dtype. `Engine.load` reads it as `tensors(map())`."""

    path: str
    dtype: str
    shapes: dict[str, tuple[int, ...]]

    def compute_offsets(self) -> tuple[dict[str, int], int]:
        """Return the element offset of each tensor by name, and the total element count."""
        offsets = np.cumsum([0, *(np.prod(shape, dtype=np.int64) for shape in self.shapes.values())]).tolist()
        return dict(zip(self.shapes, offsets, strict=False)), offsets[-1]

    def map(self) -> NDArray[np.integer]:
        """Memory-map the file as a flat, writable integer array."""
        with Path(self.path).open("r+b") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype=INTEGER_DTYPES[self.dtype])

    def tensors(self, mapped: NDArray[np.integer]) -> Iterator[tuple[str, "torch.Tensor"]]:
        """Yield (name, tensor) views into `mapped`. The next update overwrites them, even while they are read."""
        import torch

        flat = torch.from_numpy(mapped).view(getattr(torch, self.dtype))
        offsets, _ = self.compute_offsets()
        for name, offset in offsets.items():
            shape = torch.Size(self.shapes[name])
            yield name, flat[offset : offset + shape.numel()].view(shape)


class SharedWeightBuffer:
    """A node's copy of the current weights, in an anonymous file that is released when the process exits."""

    def __init__(self, dtype: str, shapes: dict[str, tuple[int, ...]]) -> None:
        if sys.platform == "linux":  # A memfd is in memory, and the size of /dev/shm does not limit it.
            descriptor = create_memfd("marl-weights")
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        else:
            self._temporary_file = tempfile.NamedTemporaryFile(prefix="marl-weights-")  # noqa: SIM115
            descriptor = self._temporary_file.fileno()
            path = self._temporary_file.name
        self.file = WeightFile(path, dtype, shapes)
        self._offsets, element_count = self.file.compute_offsets()
        os.ftruncate(descriptor, element_count * np.dtype(INTEGER_DTYPES[dtype]).itemsize)
        self._bits = self.file.map()
        self.version: Version | None = None
        """The version in the buffer, or None if it is empty or an update has failed."""

    def apply_deltas(self, version: Version, base_version: Version | None, deltas: Iterable[WeightDelta]) -> WeightFile:
        """Update the buffer to `version` and return its file. Raise RuntimeError on a version or checksum mismatch.

        `base_version` is the version that `deltas` were computed against, or None if they hold the full weights.
        """
        if base_version is not None and base_version != self.version:
            raise RuntimeError(
                f"The weight deltas for {version} were computed against {base_version}, "
                f"but this node's buffer holds {self.version}."
            )
        self.version = None
        with ThreadPoolExecutor(APPLY_THREAD_COUNT) as executor:  # The spans are disjoint, and NumPy releases the GIL.
            for batch in itertools.batched(deltas, APPLY_BATCH_SIZE):
                for delta, checksum in zip(batch, executor.map(self._apply_delta, batch), strict=True):
                    if checksum != delta.checksum:
                        raise RuntimeError(
                            f"Tensor {delta.name} does not match its checksum after the update to {version}."
                        )
        self.version = version
        return self.file

    def _apply_delta(self, delta: WeightDelta) -> int:
        """Write `delta` to the buffer, and return the checksum of its span."""
        offset = self._offsets[delta.name]
        bits = self._bits[offset + delta.span[0] : offset + delta.span[1]]
        if delta.counts is None or delta.offsets is None:
            bits[:] = delta.values
        else:
            indices = np.repeat(np.arange(len(delta.counts)) * BLOCK_SIZE, delta.counts)
            indices += delta.offsets
            bits[indices] = delta.values
        return compute_checksum(bits)


def compute_checksum(bits: NDArray[np.integer]) -> int:
    """Return the wrapping sum of `bits` viewed as 64-bit words, with the last word zero-padded."""
    aligned_length = len(bits) - len(bits) % (8 // bits.itemsize)
    last_word = np.frombuffer(bits[aligned_length:].tobytes().ljust(8, b"\0"), dtype=np.int64)
    return int((bits[:aligned_length].view(np.int64).sum(keepdims=True) + last_word)[0])
