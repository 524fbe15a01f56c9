"""Attention over a pack's prefix tree: FlexAttention or flash-attn on a GPU, and blockwise SDPA on a CPU.

Each class here is an `AttentionFunction` for one pack.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from marl.models.block_attention import AttentionBlock, compute_block_attention
from marl.models.dimensions import ModelDimensions
from marl.models.loader import AttentionFunction, AttentionOptions
from marl.records import IntArray

TILE_SIZE = 128
"""FlexAttention's block size, and the maximum number of queries in one SDPA block."""
MAX_FLASH_HEAD_DIM = 256


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """A pack's tokens in depth-first order. Query q attends to key k if k <= q < subtree_end[k]."""

    positions: IntArray
    """[T] Each token's position in its sequence, which is its depth in the tree."""
    subtree_end: IntArray
    """[T] The index after each token's last descendant."""

    def pad_to_length(self, length: int) -> "PrefixTree":
        """Return the tree extended to `length` tokens.

        The padding consists of independent sequences of at most `TILE_SIZE` tokens, so it adds little attention cost
        and no branches.
        """
        token_count = len(self.positions)
        offsets = np.arange(length - token_count, dtype=np.int32)
        padding_ends = np.minimum(token_count + (offsets // TILE_SIZE + 1) * TILE_SIZE, length)
        return PrefixTree(
            np.concatenate([self.positions, offsets % TILE_SIZE]), np.concatenate([self.subtree_end, padding_ends])
        )


class SdpaAttention:
    """Blockwise SDPA, for uncompiled layers."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._blocks = []
        for start in range(0, len(tree.positions), TILE_SIZE):
            queries = np.arange(start, min(start + TILE_SIZE, len(tree.positions)))
            keys = np.flatnonzero(tree.subtree_end[: queries[-1] + 1] > start)
            mask = (keys <= queries[:, None]) & (queries[:, None] < tree.subtree_end[keys])
            key_indices = torch.from_numpy(keys).to(device)
            self._blocks.append(AttentionBlock(key_indices, mask, tree.positions[queries], tree.positions[keys]))

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return compute_block_attention(query, key[0].transpose(0, 1), value[0].transpose(0, 1), self._blocks, options)


class FlexAttention:
    """FlexAttention, for compiled layers. The tree's length must be a multiple of `TILE_SIZE`."""

    def __init__(self, tree: PrefixTree, device: torch.device, windows: Iterable[int | None]) -> None:
        self._masks = {window: build_block_mask(tree, window, device) for window in windows}

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        window, scale, soft_cap, sinks = options

        def apply_soft_cap(logit: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            assert soft_cap
            return soft_cap * torch.tanh(logit / soft_cap)

        attend: Any = functools.partial(
            flex_attention,
            score_mod=apply_soft_cap if soft_cap else None,
            block_mask=self._masks[window],
            scale=scale,
            enable_gqa=True,
        )
        if sinks is None:
            return attend(query, key, value).transpose(1, 2)
        output, auxiliary = attend(query, key, value, return_aux=AuxRequest(lse=True))
        # A sink adds exp(sink) to the softmax's denominator, which is exp(lse) without it.
        retained_weight = torch.sigmoid(auxiliary.lse - sinks[:, None])
        return (output * retained_weight[..., None]).to(query.dtype).transpose(1, 2)


class FlashAttention:
    """Variable-length FlashAttention, for a tree without branches. `kernel` is `flash_attn_varlen_func`."""

    def __init__(self, tree: PrefixTree, device: torch.device, kernel: Callable[..., Tensor]) -> None:
        cu_seqlens = np.append(np.flatnonzero(tree.positions == 0), len(tree.positions))
        self._cu_seqlens = torch.from_numpy(cu_seqlens).to(device, torch.int32)
        torch._dynamo.maybe_mark_dynamic(self._cu_seqlens, 0)
        self._kernel = kernel

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        max_seqlen = query.shape[2]  # This upper bound depends only on the pack's shape, which avoids recompilation.
        return self._kernel(
            *(tensor[0].transpose(0, 1) for tensor in (query, key, value)),
            self._cu_seqlens,
            self._cu_seqlens,
            max_seqlen,
            max_seqlen,
            softmax_scale=options.scale,
            softcap=options.soft_cap or 0.0,
            causal=True,
            window_size=(-1, -1) if options.window is None else (options.window - 1, 0),
        )[None]


def build_block_mask(tree: PrefixTree, window: int | None, device: torch.device) -> BlockMask:
    """Return FlexAttention's mask for `tree` and a sliding `window`.

    Tiles are classified from their minima and maxima, which takes milliseconds. PyTorch's `create_block_mask` would
    evaluate every pair of tokens.
    """
    tile_subtree_ends = tree.subtree_end.reshape(-1, TILE_SIZE)
    tile_positions = tree.positions.reshape(-1, TILE_SIZE)
    tile_starts = np.arange(len(tile_subtree_ends)) * TILE_SIZE
    query_starts = tile_starts[:, None]
    # Both arrays are indexed [query tile, key tile].
    any_visible = (tile_starts <= query_starts) & (tile_subtree_ends.max(1) > query_starts)
    all_visible = (tile_starts < query_starts) & (tile_subtree_ends.min(1) >= query_starts + TILE_SIZE)
    if window is not None:
        any_visible &= tile_positions.min(1)[:, None] - tile_positions.max(1) < window
        all_visible &= tile_positions.max(1)[:, None] - tile_positions.min(1) < window
    subtree_end = torch.from_numpy(tree.subtree_end).to(device)
    positions = torch.from_numpy(tree.positions).to(device)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (key <= query) & (query < subtree_end[key])
        return is_ancestor if window is None else is_ancestor & (positions[query] - positions[key] < window)

    return BlockMask.from_kv_blocks(
        *_to_kv_blocks(any_visible & ~all_visible, device),
        *_to_kv_blocks(all_visible, device),
        BLOCK_SIZE=TILE_SIZE,
        mask_mod=is_visible,
    )


def _to_kv_blocks(tile_mask: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """Convert a boolean [query tile, key tile] array to the `kv_num_blocks` and `kv_indices` of a `BlockMask`."""
    counts = torch.from_numpy(tile_mask.sum(1))
    indices = torch.from_numpy(np.argsort(~tile_mask, axis=1, kind="stable"))
    return counts[None, None].to(device, torch.int32), indices[None, None].to(device, torch.int32)


def supports_flash_attention(decoder: nn.Module) -> bool:
    """Return whether `decoder` has attention layers, and flash-attn can compute all of them."""
    layers = [module for module in decoder.modules() if hasattr(module, "is_causal")]
    return bool(layers) and all(
        getattr(layer, "sinks", None) is None and getattr(layer, "head_dim", 0) <= MAX_FLASH_HEAD_DIM
        for layer in layers
    )


@functools.cache
def select_flash_kernel(
    dimensions: ModelDimensions, head_count: int, device: torch.device
) -> Callable[..., Tensor] | None:
    """Return flash-attn's kernel if it is installed and is faster than FlexAttention for this GPU and model."""
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:  # Also raised by a build for another PyTorch, and by FlashAttention-4, which has the same name.
        return None
    from triton.testing import do_bench

    offsets = np.arange(8192, dtype=np.int32)
    tree = PrefixTree(offsets % 2048, (offsets // 2048 + 1) * 2048)  # Four sequences of 2,048 tokens.
    layer = nn.Identity()
    head_dim = dimensions.query_width // head_count
    inputs = [
        torch.randn(1, len(offsets), width // head_dim, head_dim, device=device, dtype=torch.bfloat16).transpose(1, 2)
        for width in (dimensions.query_width, dimensions.key_width, dimensions.key_width)
    ]

    def measure_milliseconds(attend: AttentionFunction) -> float:
        def run_forward_and_backward() -> None:
            query, key, value = (tensor.detach().requires_grad_() for tensor in inputs)
            attend(layer, query, key, value, AttentionOptions()).sum().backward()

        return do_bench(run_forward_and_backward)

    flash_milliseconds = measure_milliseconds(FlashAttention(tree, device, flash_attn_varlen_func))
    flex_milliseconds = measure_milliseconds(torch.compile(FlexAttention(tree, device, [None])))
    return flash_attn_varlen_func if flash_milliseconds < flex_milliseconds else None
