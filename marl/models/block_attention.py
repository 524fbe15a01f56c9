"""Attention over a prefix tree with SDPA. Queries are split into blocks, and a block reads only its visible keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from marl.models.loader import AttentionOptions

MATMUL_MIN_QUERIES = 64
MATMUL_MAX_KEYS = 1024
"""Within these two limits, two bfloat16 matmuls are faster than SDPA on a CPU and the score matrix is still small."""


@dataclass(frozen=True, eq=False)
class AttentionBlock:
    """Q consecutive queries, and the K keys that at least one of them attends to."""

    key_indices: Tensor
    """[K] Indices into the key and value tensors."""
    mask: NDArray[np.bool_]
    """[Q, K] True where the query attends to the key."""
    query_positions: NDArray[np.integer]
    key_positions: NDArray[np.integer]
    _window_cache: dict[tuple[int | None, int], tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def query_count(self) -> int:
        return len(self.mask)

    def get_keys_and_bias(self, window: int | None, repeats: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices [W] of the keys within `window`, and their additive mask [repeats * Q, W].

        The mask has the dtype and device of `like`. The result is cached, so all layers share it. `window` is a
        sliding window in sequence positions, not in indices of the flattened tree.
        """
        if (window, repeats) not in self._window_cache:
            key_indices = self.key_indices
            mask = self.mask
            if window is not None:
                mask = mask & (self.query_positions[:, None] - self.key_positions < window)
                columns = np.flatnonzero(mask.any(0))
                key_indices = key_indices[torch.from_numpy(columns)]
                mask = mask.take(columns, axis=1)
            bias = np.where(mask, np.float32(0), np.float32(-np.inf))
            self._window_cache[window, repeats] = key_indices, torch.from_numpy(bias).to(like).repeat(repeats, 1)
        return self._window_cache[window, repeats]


def compute_block_attention(
    queries: Tensor, keys: Tensor, values: Tensor, blocks: Sequence[AttentionBlock], options: AttentionOptions
) -> Tensor:
    """Return the attention output [1, T, heads, d] for queries [1, heads, T, d] and keys and values [N, kv heads, d].

    `blocks` cover the T queries in order.
    """
    outputs = []
    scale = options.scale or queries.shape[-1] ** -0.5
    block_queries = queries[0].split([block.query_count for block in blocks], dim=1)
    for block, query in zip(blocks, block_queries, strict=True):
        key_indices, bias = block.get_keys_and_bias(options.window, len(query) // keys.shape[1], query)
        key = keys.index_select(0, key_indices).transpose(0, 1)
        value = values.index_select(0, key_indices).transpose(0, 1)
        # The query heads that share a key head are stacked as rows, which gives fewer and larger matmuls.
        rows = query.reshape(len(key), -1, query.shape[-1])
        if options.soft_cap or options.sinks is not None:
            # SDPA has neither option. The weights are recomputed in backward, because they are quadratic in size.
            arguments = (rows * scale, key, value, bias, options.soft_cap, options.sinks)
            output = checkpoint(_compute_unfused_attention, *arguments, use_reentrant=False, preserve_rng_state=False)
        elif (
            query.dtype == torch.bfloat16
            and block.query_count >= MATMUL_MIN_QUERIES
            and len(key_indices) <= MATMUL_MAX_KEYS
        ):
            output = torch.baddbmm(bias, rows, key.mT, alpha=scale).softmax(-1) @ value
        else:
            output = scaled_dot_product_attention(rows[None], key[None], value[None], bias, scale=scale)
        outputs.append(output.reshape(*query.shape[:2], -1).transpose(0, 1))
    return torch.cat(outputs)[None]


def _compute_unfused_attention(
    rows: Tensor, key: Tensor, value: Tensor, bias: Tensor, soft_cap: float | None, sinks: Tensor | None
) -> Tensor:
    """Return the attention output of scaled queries `rows` [kv heads, repeats * Q, d], in the same shape."""
    logits = (rows @ key.mT).float()
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    logits = logits + bias
    if sinks is not None:
        sink_logits = sinks.float().view(len(key), -1)
        sink_logits = sink_logits.repeat_interleave(rows.shape[1] // sink_logits.shape[1], dim=1)
        logits = torch.cat([logits, sink_logits[..., None]], dim=-1)
    return logits.softmax(-1)[..., : key.shape[1]].to(value.dtype) @ value
