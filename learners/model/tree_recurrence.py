"""Convolutions and recurrences over a pack's prefix tree.

The tree is cut at its branches into segments, which are contiguous in depth-first order. A segment starts from the
final state of its parent segment, so autograd sums the gradients of all continuations into a shared prefix.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from learners.model.attention import PrefixTree
from marl.models.delta_rule import DeltaRuleInputs, DeltaRuleKernel
from marl.models.recurrent_layers import apply_convolution


@dataclass(frozen=True, eq=False)
class SegmentLevel:
    """The N segments that have the same number of ancestor segments. One kernel call computes them."""

    token_count: int
    cu_seqlens: Tensor
    """[N + 1] The segments' offsets within the level, on the model's device."""
    cu_seqlens_cpu: Tensor
    parent_indices: Tensor
    """[N] The index of each segment's parent in the previous level."""


class TreeRecurrence:
    """Implements `Recurrence` for one pack."""

    def __init__(self, tree: PrefixTree, device: torch.device, kernel: DeltaRuleKernel) -> None:
        self._tree = tree
        self._device = device
        self._kernel = kernel
        parents = compute_parents(tree)
        token_count = len(parents)
        # Index T is a row of zeros that precedes every root, and itself.
        self._predecessors = self._to_tensor(np.append(np.where(parents < 0, token_count, parents), token_count))

        is_only_child = (parents == np.arange(token_count) - 1) & (tree.subtree_end == tree.subtree_end[parents])
        is_start = (parents < 0) | ~is_only_child
        starts = np.flatnonzero(is_start)
        lengths = np.diff(starts, append=token_count)
        segment_ids = is_start.cumsum() - 1
        parent_segments = np.where(parents[starts] < 0, -1, segment_ids[parents[starts]])
        depths = np.zeros(len(starts), dtype=np.int64)
        for segment in np.flatnonzero(parent_segments >= 0):
            depths[segment] = depths[parent_segments[segment]] + 1
        self.segment_count = len(starts)

        level_order = np.argsort(depths[segment_ids], kind="stable")
        self._level_order = self._to_tensor(level_order)
        self._pack_order = self._to_tensor(np.argsort(level_order))
        self._levels = []
        previous_segments = np.empty(0, dtype=np.int64)
        for depth in range(depths.max() + 1):
            segments = np.flatnonzero(depths == depth)
            cu_seqlens = torch.from_numpy(np.append(0, lengths[segments].cumsum()))
            parent_indices = self._to_tensor(np.searchsorted(previous_segments, parent_segments[segments]))
            self._levels.append(SegmentLevel(int(cu_seqlens[-1]), cu_seqlens.to(device), cu_seqlens, parent_indices))
            previous_segments = segments

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor, channels: slice = slice(None)) -> Tensor:
        padded_inputs = pad(inputs.float(), (0, 0, 0, 1))

        def gather_inputs(distance: int) -> Tensor:
            if distance == 0:
                return padded_inputs[:-1]
            indices = self._predecessors[:-1]
            for _ in range(distance - 1):
                indices = self._predecessors[indices]
            return padded_inputs.index_select(0, indices)

        return apply_convolution(convolution, gather_inputs, channels).to(inputs.dtype)

    @torch.compiler.disable  # The levels differ in every pack.
    def scan(self, layer: nn.Module, inputs: DeltaRuleInputs) -> Tensor:
        inputs = DeltaRuleInputs(*(tensor.index_select(1, self._level_order) for tensor in inputs))
        level_inputs = inputs.split_tokens([level.token_count for level in self._levels])
        outputs = []
        states = None
        for level, tensors in zip(self._levels, level_inputs, strict=True):
            output, states = self._kernel(
                *tensors,
                initial_state=None if states is None else states.index_select(0, level.parent_indices),
                output_final_state=level is not self._levels[-1],
                use_qk_l2norm_in_kernel=True,
                cu_seqlens=level.cu_seqlens,
                cu_seqlens_cpu=level.cu_seqlens_cpu,
            )
            outputs.append(output)
        return torch.cat(outputs, 1).index_select(1, self._pack_order)

    @torch.compiler.disable  # The paths differ in every pack.
    def map_paths(self, forward: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
        """Apply the causal function `forward` to each root-to-leaf path of `hidden_states` [1, T, hidden size].

        Each path is recomputed during backward, because together the paths can be many times as long as the pack.
        """

        def compute_new_outputs(hidden_states: Tensor, path: Tensor, prefix_length: int) -> Tensor:
            return forward(hidden_states.index_select(1, path))[:, prefix_length:]

        outputs = [checkpoint(compute_new_outputs, hidden_states, *path, use_reentrant=False) for path in self._paths]
        return torch.cat(outputs, 1)

    @functools.cached_property
    def _paths(self) -> list[tuple[Tensor, int]]:
        """The token indices of each root-to-leaf path, and the length of its common prefix with the previous path."""
        positions = self._tree.positions
        subtree_end = self._tree.subtree_end
        ends = subtree_end[subtree_end == np.arange(len(positions)) + 1]
        return [
            (self._to_tensor(np.flatnonzero(subtree_end[:end] >= end)), int(positions[start]))
            for start, end in zip([0, *ends[:-1]], ends, strict=True)
        ]

    def _to_tensor(self, indices: np.ndarray) -> Tensor:
        return torch.tensor(indices, dtype=torch.int64, device=self._device)


def compute_parents(tree: PrefixTree) -> np.ndarray:
    """Return the index of each token's parent, or -1 for a root.

    In depth-first order, the parent is the last earlier token whose position is lower by one.
    """
    token_count = len(tree.positions)
    keys = tree.positions.astype(np.int64) * token_count + np.arange(token_count)
    order = np.argsort(keys)
    return np.where(tree.positions > 0, order[np.searchsorted(keys[order], keys - token_count) - 1], -1)
