"""The fallback for models that cannot decode on a prefix tree: each sequence has its own transformers cache."""

import inspect
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actors.engines.hf.multi_lora import MultiLoraWeights
from actors.engines.hf.prefix_cache import CachedSequence, ForwardBatch, PrefixCache, QuerySegment

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""The names under which models return their cache and take it back, in order of preference."""


class SequenceCache(PrefixCache):
    """Runs one forward pass for each sequence."""

    supports_drafts = False

    def __init__(self, model: Any, capacity: int, adapters: MultiLoraWeights) -> None:
        super().__init__(model, capacity, adapters)
        self._cache_arguments: weakref.WeakKeyDictionary[CachedSequence, dict[str, Any]] = weakref.WeakKeyDictionary()
        """The keyword argument that passes each running sequence's cache to the model."""
        self._parameter_names = inspect.signature(model.forward).parameters.keys()

    def clear(self) -> None:
        self._cache_arguments.clear()

    def match_prefix(self, sequence: CachedSequence) -> int:
        if sequence not in self._cache_arguments:
            sequence.cached_length = 0
        return len(sequence.tokens) - sequence.cached_length

    def schedule_sequence(self, sequence: CachedSequence, batch: ForwardBatch) -> int:
        start = sequence.cached_length
        sequence.cached_length = len(sequence.tokens)
        batch.segments.append(QuerySegment(sequence, start, len(sequence.tokens)))
        batch.tokens += sequence.tokens[start:]
        return len(batch.tokens) - 1

    def compute_logits(self, batch: ForwardBatch, rows: Sequence[int]) -> Tensor:
        logits = []
        first_row = 0
        for segment in batch.segments:
            end_row = first_row + segment.end - segment.start
            logits.append(self._run_segment(segment, [row - first_row for row in rows if first_row <= row < end_row]))
            first_row = end_row
        return torch.cat(logits)

    def _run_segment(self, segment: QuerySegment, rows: list[int]) -> Tensor:
        """Extend the cache of the segment's sequence, and return the logits at the segment's `rows`."""
        sequence, start, end = segment
        device = self.model.device
        optional_arguments = {
            "position_ids": torch.arange(start, end, device=device)[None],
            "logits_to_keep": torch.tensor(rows, device=device),
        }
        arguments = {name: value for name, value in optional_arguments.items() if name in self._parameter_names}
        arguments |= self._cache_arguments.get(sequence, {})
        self._adapters.select_adapters([sequence.adapter_id])
        output = self.model(torch.tensor([sequence.tokens[start:end]], device=device), use_cache=True, **arguments)
        if cache_name := next((name for name in CACHE_NAMES if name in output), None):
            self._cache_arguments[sequence] = {cache_name: output[cache_name]}
        return output.logits[0] if "logits_to_keep" in arguments else output.logits[0, rows]
