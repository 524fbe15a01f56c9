"""Chooses the lengths to which packs are padded for compiled layers. Each new length costs a compilation."""

import math
from collections import Counter

from learners.model.attention import TILE_SIZE

PADDED_SHAPE_COUNT = 4
"""Packs are padded to a multiple of capacity / PADDED_SHAPE_COUNT, so few shapes are compiled."""
COMPILATION_FLOPS = 4e15
"""The assumed cost of compiling one length: 10 s of a GPU that sustains 400 TFLOP/s."""


class PaddedLengthSelector:
    """Pads a pack to a length that is in use, until the extra padding has cost as much as compiling its own length.

    At first only the length of a full pack is in use. The choice depends on the token counts alone, so the
    `rank_count` ranks that share each pack agree on it.
    """

    def __init__(self, capacity: int, rank_count: int, flops_per_token: int) -> None:
        self._capacity = capacity
        self._rank_count = rank_count
        self._max_extra_tokens = COMPILATION_FLOPS * rank_count / flops_per_token
        self._used_lengths = {compute_padded_length(capacity, capacity, rank_count)}
        self._extra_tokens: Counter[int] = Counter()
        """For each length that is not in use, the padding that it would have saved so far."""

    def select_length(self, token_count: int) -> int:
        """Return the padded length for the next pack, which has `token_count` tokens."""
        length = compute_padded_length(token_count, self._capacity, self._rank_count)
        used_length = min((used for used in self._used_lengths if used >= length), default=length)
        self._extra_tokens[length] += used_length - length
        if self._extra_tokens[length] > self._max_extra_tokens:
            used_length = length
        self._used_lengths.add(used_length)
        return used_length


def compute_padded_length(token_count: int, capacity: int, rank_count: int = 1) -> int:
    """Round `token_count` up to one of a small set of lengths, all multiples of `TILE_SIZE` and `rank_count`.

    A long sample can exceed the pack `capacity`. In that range, each doubling adds `PADDED_SHAPE_COUNT` lengths.
    """
    alignment = math.lcm(TILE_SIZE, rank_count)
    step = alignment * math.ceil(capacity / PADDED_SHAPE_COUNT / alignment)
    while token_count > 2 * PADDED_SHAPE_COUNT * step:
        step *= 2
    return step * math.ceil(token_count / step)
