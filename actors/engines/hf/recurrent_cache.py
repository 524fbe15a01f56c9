"""A prefix cache for hybrid models, whose recurrent layers resume from snapshots of their state."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from actors.engines.hf.multi_lora import MultiLoraWeights
from actors.engines.hf.prefix_cache import CachedSequence, ForwardBatch, PrefixCache
from marl.models.delta_rule import DeltaRuleInputs, scan_sequence
from marl.models.recurrent_layers import apply_convolution, get_recurrent_layers, set_recurrence

MAX_SNAPSHOT_BYTES = 1 << 30
"""The limit for snapshots other than those of the latest forward pass. One of Qwen3.5-0.8B takes about 20 MB."""


@dataclass(eq=False)
class Snapshot:
    """The state of all recurrent layers after one token."""

    is_branch_point: bool = False
    """Whether other sequences are likely to resume here. If not, it is freed once a sequence has continued from it."""
    states: dict[nn.Module, Tensor] = field(default_factory=dict)
    """The state of each linear-attention layer, and the latest inputs of each convolution."""


class ScanRange(NamedTuple):
    """Consecutive rows of a batch, with the snapshots before and after them."""

    length: int
    source: Snapshot
    destination: Snapshot


class SnapshotRecurrence:
    """Implements `Recurrence` for one batch. A range may start from the destination of an earlier one."""

    def __init__(self, ranges: Sequence[ScanRange]) -> None:
        self._ranges = ranges
        self._lengths = [scan_range.length for scan_range in ranges]

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        history_length = convolution.kernel_size[0] - 1
        empty_history = inputs.new_zeros(history_length, inputs.shape[1])
        windows = []
        for (length, source, destination), rows in zip(self._ranges, inputs.split(self._lengths), strict=True):
            windows.append(torch.cat([source.states.get(convolution, empty_history), rows]))
            destination.states[convolution] = windows[-1][length:].clone()
        all_windows = torch.cat(windows)
        range_numbers = torch.arange(1, len(windows) + 1).repeat_interleave(torch.tensor(self._lengths))
        indices = (torch.arange(len(inputs)) + history_length * range_numbers).to(inputs.device)
        outputs = apply_convolution(convolution, lambda distance: all_windows.index_select(0, indices - distance))
        return outputs.to(inputs.dtype)

    def scan(self, layer: nn.Module, inputs: DeltaRuleInputs) -> Tensor:
        outputs = []
        for (_, source, destination), rows in zip(self._ranges, inputs.split_tokens(self._lengths), strict=True):
            output, destination.states[layer] = scan_sequence(rows, source.states.get(layer))
            outputs.append(output)
        return torch.cat(outputs, 1)


class RecurrentPrefixCache(PrefixCache):
    """A `PrefixCache` in which a sequence resumes from the last snapshot of its cached prefix.

    A snapshot is too large to keep for every token. One is taken after the last token of each sequence, before the
    last token of a prompt, which a repeated prompt recomputes, and where a prompt leaves the cached prefix.
    """

    supports_drafts = False

    def __init__(self, model: Any, capacity: int, adapters: MultiLoraWeights) -> None:
        super().__init__(model, capacity, adapters)
        self._layers = get_recurrent_layers(model)
        self._snapshots: OrderedDict[int, Snapshot] = OrderedDict()
        """By the slot of the token that each one follows, least recently used first."""
        self._ranges: list[ScanRange] = []
        self._source_slots: set[int] = set()
        self._destination_slots: set[int] = set()
        """This and the previous two attributes describe the batch that is being scheduled."""

    def clear(self) -> None:
        super().clear()
        self._snapshots.clear()
        self._reset_batch()

    def match_prefix(self, sequence: CachedSequence) -> int:
        super().match_prefix(sequence)
        return len(sequence.tokens) - self._find_resume_position(sequence, sequence.cached_length)

    def compute_logits(self, batch: ForwardBatch, rows: Sequence[int]) -> Tensor:
        set_recurrence(self._layers, SnapshotRecurrence(self._ranges))
        logits = super().compute_logits(batch, rows)
        self._evict_snapshots()
        self._reset_batch()
        return logits

    def _add_rows(self, sequence: CachedSequence, cached_length: int, batch: ForwardBatch) -> None:
        start = self._find_resume_position(sequence, cached_length)
        super()._add_rows(sequence, start, batch)
        source = Snapshot()
        if start:
            slot = int(sequence.slots[start - 1])
            source = self._snapshots[slot]
            self._snapshots.move_to_end(slot)
            self._source_slots.add(slot)
        length = len(sequence.tokens)
        for end in sorted({cached_length, length - 1, length}):
            if end > start:
                slot = int(sequence.slots[end - 1])
                destination = self._snapshots.setdefault(slot, Snapshot())
                destination.is_branch_point |= end < length
                self._snapshots.move_to_end(slot)
                self._destination_slots.add(slot)
                self._ranges.append(ScanRange(end - start, source, destination))
                start = end
                source = destination

    def _find_resume_position(self, sequence: CachedSequence, cached_length: int) -> int:
        """Return the length of the longest prefix that has a snapshot, and that excludes the last token."""
        position = min(cached_length, len(sequence.tokens) - 1)
        while position and int(sequence.slots[position - 1]) not in self._snapshots:
            position -= 1
        return position

    def _evict_snapshots(self) -> None:
        """Free the snapshots that this batch has superseded, and then the least recently used beyond the limit."""
        for slot in self._source_slots - self._destination_slots:
            if not self._snapshots[slot].is_branch_point:
                del self._snapshots[slot]
        snapshot_bytes = sum(state.nbytes for state in self._ranges[0].destination.states.values())
        max_count = len(self._source_slots | self._destination_slots) + MAX_SNAPSHOT_BYTES // snapshot_bytes
        while len(self._snapshots) > max_count:
            self._snapshots.popitem(last=False)

    def _reset_batch(self) -> None:
        self._ranges = []
        self._source_slots.clear()
        self._destination_slots.clear()
