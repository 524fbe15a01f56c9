"""Moves a rank's state to host memory while inference engines use its GPU."""

import itertools
import time
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from marl.models.pinned_memory import pin_memory

ALIGNMENT_BYTES = 512
FREE_MEMORY_TIMEOUT_SECONDS = 30


class HostOffload:
    """Frees the storages of tensors, and later restores their contents.

    Storages are resized in place, so every view of one stays valid: FSDP's flat shards, and the optimizer's references.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._host_copies: list[tuple[torch.UntypedStorage, Tensor]] = []

    def offload_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Copy `tensors` to the host and free their memory. They must not be used until `restore_tensors`."""
        if self._host_copies:
            return
        local_tensors = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
        # On a CPU, a storage that NumPy or a file mapping shares cannot be resized.
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in local_tensors)
        storages = dict.fromkeys(storage for storage in storages if storage.resizable() and storage.nbytes())
        sizes = [storage.nbytes() + -storage.nbytes() % ALIGNMENT_BYTES for storage in storages]
        self._reserve_buffer(sum(sizes))
        self._synchronize()
        for storage, offset in zip(storages, itertools.accumulate(sizes, initial=0), strict=False):
            host_copy = self._buffer[offset : offset + storage.nbytes()]
            host_copy.copy_(_view_bytes(storage), non_blocking=True)
            self._host_copies.append((storage, host_copy))
        self._synchronize()
        for storage in storages:
            storage.resize_(0)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def restore_tensors(self) -> None:
        """Undo `offload_tensors`, if it was called."""
        self._wait_for_free_memory(sum(len(host_copy) for _, host_copy in self._host_copies))
        for storage, host_copy in self._host_copies:
            storage.resize_(len(host_copy))
            _view_bytes(storage).copy_(host_copy, non_blocking=True)
        self._synchronize()
        self._host_copies = []

    def _reserve_buffer(self, byte_count: int) -> None:
        """Allocate the host buffer on first use. torch's own pinned allocator would round up to a power of two."""
        if byte_count <= len(self._buffer):
            return
        assert self._device.type == "cpu" or not len(self._buffer), "A pinned buffer must not be freed."
        self._buffer = torch.empty(byte_count, dtype=torch.uint8)
        if self._device.type == "cuda":
            pin_memory(self._buffer.numpy())

    def _wait_for_free_memory(self, byte_count: int) -> None:
        """Wait until the GPU has `byte_count` free bytes. A killed engine's subprocesses take seconds to exit."""
        deadline = time.monotonic() + FREE_MEMORY_TIMEOUT_SECONDS
        while self._device.type == "cuda" and torch.cuda.mem_get_info()[0] < byte_count and time.monotonic() < deadline:
            time.sleep(0.1)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()


def _view_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
