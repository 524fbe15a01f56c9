"""A KV cache organized as a token trie, so that each distinct prefix is computed once across all requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from actors.engines.hf.multi_lora import BASE_MODEL_ID, MultiLoraWeights
from marl.models.block_attention import AttentionBlock, compute_block_attention
from marl.models.loader import AttentionOptions

MAX_BLOCK_QUERIES = 128
MAX_BLOCK_SEGMENTS = 8
"""A block's queries are scored against the keys of all of its sequences, so only a few sequences share one block."""


@dataclass(eq=False)
class CachedSequence:
    """A token sequence, and the cache slots that hold the keys and values of its first `cached_length` tokens."""

    tokens: list[int]
    slots: np.ndarray
    adapter_id: int = BASE_MODEL_ID
    """Also the sequence's root in the trie, so that different adapters never share a node."""
    cached_length: int = 0
    cache_generation: int = -1
    """The cache generation in which `slots` and `cached_length` are valid."""


class QuerySegment(NamedTuple):
    """The positions `start` to `end` (exclusive) of a sequence, which one forward pass computes."""

    sequence: CachedSequence
    start: int
    end: int


@dataclass(eq=False)
class ForwardBatch:
    """The input of one forward pass, with one row per token."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    rows_by_slot: dict[int, int] = field(default_factory=dict)
    """A row that computes each cache slot."""
    segments: list[QuerySegment] = field(default_factory=list)


class PrefixCache:
    """Runs the model and caches its keys and values, with one slot per token.

    Slots are allocated sequentially and freed all at once. There is no eviction policy, because during training a
    weight update invalidates the cache every few seconds.
    """

    supports_drafts = True
    """Whether a sequence can resume from any cached token, as it must after a draft is rejected."""

    def __init__(self, model: Any, capacity: int, adapters: MultiLoraWeights) -> None:
        self.model = model
        self.capacity = capacity
        self._adapters = adapters
        self._child_slots: dict[tuple[int, int], int] = {}
        """The trie's edges, from (parent slot or adapter id, token) to the token's slot."""
        self._generation = 0
        self._slot_positions = np.zeros(capacity, dtype=np.int32)
        self._layer_caches: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @property
    def used_slot_count(self) -> int:
        return len(self._child_slots)

    def clear(self) -> None:
        """Free all slots. Running sequences are recomputed when they are next scheduled."""
        self._child_slots.clear()
        self._generation += 1

    def release_memory(self) -> None:
        """Clear the cache and free its tensors. The next forward pass allocates them again."""
        self.clear()
        self._layer_caches.clear()

    def match_prefix(self, sequence: CachedSequence) -> int:
        """Record the longest cached prefix in `sequence`, and return the number of tokens that are not cached."""
        if sequence.cache_generation != self._generation:
            sequence.cached_length = 0
            sequence.cache_generation = self._generation
        start = sequence.cached_length
        slot = int(sequence.slots[start - 1]) if start else sequence.adapter_id
        matched_slots = []
        for token in sequence.tokens[start:]:
            slot = self._child_slots.get((slot, token), -1)
            if slot < 0:
                break
            matched_slots.append(slot)
        sequence.cached_length += len(matched_slots)
        sequence.slots[start : sequence.cached_length] = matched_slots
        return len(sequence.tokens) - sequence.cached_length

    def schedule_sequence(self, sequence: CachedSequence, batch: ForwardBatch) -> int:
        """Add the uncached tokens of `sequence` to `batch`, and return the row that predicts its next token.

        Call `match_prefix` first.
        """
        start = sequence.cached_length
        slot = self._allocate_slots(sequence)
        if slot not in batch.rows_by_slot:
            self._add_rows(sequence, start, batch)
        return batch.rows_by_slot[slot]

    def schedule_draft(self, sequence: CachedSequence, draft: list[int], batch: ForwardBatch) -> list[int]:
        """Add `draft`, a guess at the next tokens of a scheduled `sequence`, to `batch`, and return each token's row.

        The draft is a branch of the trie, so `match_prefix` later finds the part of it that was actually sampled.
        """
        extended = replace(sequence, tokens=sequence.tokens + draft, slots=sequence.slots.copy())
        self.match_prefix(extended)
        self._allocate_slots(extended)
        slots = extended.slots[len(sequence.tokens) : len(extended.tokens)].tolist()
        if not all(slot in batch.rows_by_slot for slot in slots):
            self._add_rows(extended, len(sequence.tokens), batch)
        return [batch.rows_by_slot[slot] for slot in slots]

    def compute_logits(self, batch: ForwardBatch, rows: Sequence[int]) -> Tensor:
        """Run the model on `batch`, cache its keys and values, and return the logits [len(rows), vocab size]."""
        device = self.model.device
        slots = torch.tensor(batch.slots, device=device)
        blocks = [self._build_block(segments) for segments in _group_segments(batch.segments)]

        def compute_attention(
            layer: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            if layer not in self._layer_caches:
                self._layer_caches[layer] = (
                    key.new_empty(self.capacity, key.shape[1], key.shape[3]),
                    value.new_empty(self.capacity, value.shape[1], value.shape[3]),
                )
            key_cache, value_cache = self._layer_caches[layer]
            key_cache.index_copy_(0, slots, key[0].transpose(0, 1))
            value_cache.index_copy_(0, slots, value[0].transpose(0, 1))
            return compute_block_attention(query, key_cache, value_cache, blocks, options)

        self._adapters.select_adapters(
            [sequence.adapter_id for sequence, start, end in batch.segments for _ in range(start, end)]
        )
        return self.model(
            input_ids=torch.tensor([batch.tokens], device=device),
            position_ids=torch.tensor([batch.positions], device=device),
            logits_to_keep=torch.tensor(rows, device=device),
            use_cache=False,
            attend=compute_attention,
        ).logits[0]

    def _allocate_slots(self, sequence: CachedSequence) -> int:
        """Add the uncached tokens of `sequence` to the trie, and return the slot of its last token."""
        start, end = sequence.cached_length, len(sequence.tokens)
        slot = int(sequence.slots[start - 1]) if start else sequence.adapter_id
        for position in range(start, end):
            parent_slot = slot
            slot = self.used_slot_count
            self._child_slots[parent_slot, sequence.tokens[position]] = slot
            sequence.slots[position] = slot
        sequence.cached_length = end
        return slot

    def _add_rows(self, sequence: CachedSequence, cached_length: int, batch: ForwardBatch) -> None:
        """Add a row to `batch` for each token of `sequence` after the first `cached_length`."""
        end = len(sequence.tokens)
        start = min(cached_length, end - 1)  # Logits are not cached, so the last token is always computed.
        slots = sequence.slots[start:end].tolist()
        self._slot_positions[slots] = np.arange(start, end)
        first_row = len(batch.tokens)
        batch.rows_by_slot.update(zip(slots, range(first_row, first_row + end - start), strict=True))
        batch.slots += slots
        batch.tokens += sequence.tokens[start:end]
        batch.positions += range(start, end)
        batch.segments += [
            QuerySegment(sequence, segment_start, min(segment_start + MAX_BLOCK_QUERIES, end))
            for segment_start in range(start, end, MAX_BLOCK_QUERIES)
        ]

    def _build_block(self, segments: list[QuerySegment]) -> AttentionBlock:
        """Return the attention block in which each query of `segments` attends causally to its own sequence."""
        key_slots = np.unique(np.concatenate([sequence.slots[:end] for sequence, _, end in segments]))
        key_positions = self._slot_positions[key_slots]
        query_positions = [np.arange(start, end) for _, start, end in segments]
        masks = []
        for (sequence, _, end), positions in zip(segments, query_positions, strict=True):
            is_in_sequence = sequence.slots[np.minimum(key_positions, end - 1)] == key_slots
            masks.append(is_in_sequence & (key_positions <= positions[:, None]))
        key_indices = torch.from_numpy(key_slots).to(self.model.device)
        return AttentionBlock(key_indices, np.concatenate(masks), np.concatenate(query_positions), key_positions)


def _group_segments(segments: list[QuerySegment]) -> list[list[QuerySegment]]:
    """Split `segments` into consecutive groups that each fit in one attention block."""
    groups: list[list[QuerySegment]] = []
    query_count = 0
    for segment in segments:
        length = segment.end - segment.start
        if not groups or query_count + length > MAX_BLOCK_QUERIES or len(groups[-1]) == MAX_BLOCK_SEGMENTS:
            groups.append([])
            query_count = 0
        groups[-1].append(segment)
        query_count += length
    return groups
