"""Packs samples as prefix trees, so that the learner computes each distinct token once.

Sorting the sequences puts them in the depth-first order of their trie. Each sequence then adds only the tokens after
its common prefix with the previous one, and query q attends to key k exactly when k <= q < subtree_end[k].
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from marl.records import FloatArray, IntArray, Sample


@dataclass(frozen=True, eq=False)
class Pack:
    """The inputs of one forward pass."""

    # One element for each token:
    tokens: IntArray
    positions: IntArray
    subtree_end: IntArray
    """The index after the token's last descendant."""

    # One element for each distinct prediction. A token can make several, and several samples can share one:
    hidden_state_indices: IntArray
    """The token whose hidden state makes the prediction."""
    predicted_tokens: IntArray
    temperatures: FloatArray

    # One element for each target of each sample:
    prediction_indices: IntArray
    sample_indices: IntArray
    """The sample's index in the argument of `build_packs`, or -1."""
    role_indices: IntArray
    rollout_logprobs: FloatArray
    advantages: FloatArray
    loss_weights: FloatArray
    sequence_ratio_scales: FloatArray
    old_values: FloatArray | None
    returns: FloatArray | None
    """This and `old_values` are None unless the samples are a critic's."""

    routed_experts: np.ndarray | None = None
    """The engine's experts for each token, as [tokens, layers, experts per token], with -1 where it reported none."""

    @property
    def work_counts(self) -> tuple[int, int, int]:
        """The numbers of tokens, of attended query-key pairs, and of predictions."""
        attention_pair_count = int(self.positions.sum(dtype=np.int64)) + len(self.tokens)
        return len(self.tokens), attention_pair_count, len(self.hidden_state_indices)

    @property
    def has_branches(self) -> bool:
        """Whether the tree branches. If it does not, the pack is a concatenation of independent sequences."""
        return bool(((np.diff(self.positions) != 1) & (self.positions[1:] != 0)).any())


@dataclass(frozen=True)
class Subtree:
    """The sorted samples from `start` up to `end`, which fit into one pack."""

    start: int
    end: int
    token_count: int
    parent_id: int
    prefix_length: int
    """The number of tokens that it shares with the other subtrees of the same parent."""


def build_packs(
    samples: Sequence[Sample], roles: Sequence[str], capacity: int, rank_count: int = 1, share_prefixes: bool = True
) -> list[list[Pack]]:
    """Distribute `samples` over packs of at most `capacity` tokens, and return each rank's packs.

    All ranks get the same number of packs, so that their collectives match, and concurrent packs have similar sizes.
    A sample longer than `capacity` gets a longer pack. Without `share_prefixes`, every sample gets a separate pack.
    """
    if not samples:
        return [[] for _ in range(rank_count)]
    sort_order = np.array(sorted(range(len(samples)), key=lambda index: _get_input_tokens(samples[index]).tobytes()))
    if share_prefixes:
        sequences = [_get_input_tokens(samples[index]) for index in sort_order.tolist()]
        lengths = np.array([len(sequence) for sequence in sequences])
        bins = _assign_balanced_bins(lengths, np.array(_compute_prefix_lengths(sequences)), capacity, rank_count)
    else:
        bins = [[index] for index in range(len(samples))]
    packs = []
    for sorted_indices in bins:
        sample_indices = sort_order[sorted_indices]
        packs.append(build_pack([samples[index] for index in sample_indices], roles, sample_indices))
    packs.sort(key=lambda pack: -len(pack.tokens))
    padding_count = -len(packs) % rank_count
    packs += [build_padding_pack()] * padding_count
    return [packs[rank::rank_count] for rank in range(rank_count)]


def build_pack(samples: Sequence[Sample], roles: Sequence[str], sample_indices: np.ndarray | int = -1) -> Pack:
    """Return one pack of `samples`. Only adjacent samples share a prefix, so sorted samples share the most."""
    sequences = [_get_input_tokens(sample) for sample in samples]
    prefix_lengths = _compute_prefix_lengths(sequences)
    token_count = sum(map(len, sequences)) - sum(prefix_lengths)
    tokens = np.empty(token_count, dtype=np.int32)
    positions = np.empty(token_count, dtype=np.int32)
    subtree_end = np.full(token_count, token_count, dtype=np.int32)
    path = np.empty(max(map(len, sequences)), dtype=np.int32)  # The pack index of each token of the latest sequence.
    path_length = 0
    start = 0
    sample_state_indices = []
    for sample, sequence, prefix_length in zip(samples, sequences, prefix_lengths, strict=True):
        subtree_end[path[prefix_length:path_length]] = start
        path_length = len(sequence)
        end = start + path_length - prefix_length
        path[prefix_length:path_length] = np.arange(start, end)
        tokens[start:end] = sequence[prefix_length:]
        positions[start:end] = np.arange(prefix_length, path_length)
        sample_state_indices.append(path[sample.targets - 1])
        start = end

    # Targets with the same hidden state, token and temperature share one prediction.
    state_indices = np.concatenate(sample_state_indices)
    target_tokens = np.concatenate([sample.tokens[sample.targets] for sample in samples])
    temperatures = np.concatenate([sample.temperatures for sample in samples])
    unique_temperatures, temperature_ids = np.unique(temperatures, return_inverse=True)
    key_shape = (token_count, target_tokens.max() + 1, len(unique_temperatures))
    keys = np.ravel_multi_index((state_indices, target_tokens, temperature_ids), key_shape)
    _, first_targets, prediction_indices = np.unique(keys, return_index=True, return_inverse=True)

    target_counts = [len(sample.targets) for sample in samples]
    ratio_scales = [sample.sequence_ratio_scale for sample in samples]
    return Pack(
        tokens=tokens,
        positions=positions,
        subtree_end=subtree_end,
        hidden_state_indices=state_indices[first_targets],
        predicted_tokens=target_tokens[first_targets],
        temperatures=temperatures[first_targets],
        prediction_indices=prediction_indices.astype(np.int32),
        sample_indices=np.repeat(np.broadcast_to(sample_indices, len(samples)), target_counts).astype(np.int32),
        role_indices=np.repeat([roles.index(sample.role) for sample in samples], target_counts).astype(np.int32),
        rollout_logprobs=np.concatenate([sample.logprobs for sample in samples]),
        advantages=np.concatenate([sample.advantages for sample in samples]),
        loss_weights=np.concatenate([sample.weights for sample in samples]),
        sequence_ratio_scales=np.repeat(ratio_scales, target_counts).astype(np.float32),
        old_values=_concatenate_optional([sample.old_values for sample in samples]),
        returns=_concatenate_optional([sample.returns for sample in samples]),
        routed_experts=_pack_routed_experts(samples, prefix_lengths, token_count),
    )


def build_sequence_pack(tokens: IntArray) -> Pack:
    """Return a pack that predicts each of `tokens` after the first, at temperature 1 and with loss weight 0."""
    zeros = np.zeros(len(tokens) - 1, dtype=np.float32)
    sample = Sample(
        role="",
        tokens=tokens,
        targets=np.arange(1, len(tokens), dtype=np.int32),
        logprobs=zeros,
        temperatures=np.ones_like(zeros),
        advantages=zeros,
        weights=zeros,
        old_values=zeros,  # Critics also receive padding packs.
        returns=zeros,
    )
    return build_pack([sample], [""])


def build_padding_pack() -> Pack:
    """Return a minimal pack with loss weight 0, which lets a rank without samples take part in the collectives."""
    return build_sequence_pack(np.zeros(2, dtype=np.int32))


def split_by_sample(packs: Sequence[Pack], pack_values: Sequence[FloatArray]) -> list[FloatArray]:
    """Regroup each pack's per-target values by sample, in the order in which `build_packs` received the samples."""
    sample_indices = np.concatenate([pack.sample_indices for pack in packs])
    sorted_values = np.concatenate(pack_values)[np.argsort(sample_indices, kind="stable")]
    # The first segment holds the padding packs' values (index -1), and the last one is empty.
    return np.split(sorted_values, np.cumsum(np.bincount(sample_indices + 1)))[1:-1]


def _pack_routed_experts(samples: Sequence[Sample], prefix_lengths: list[int], token_count: int) -> np.ndarray | None:
    """Return `Pack.routed_experts`. A shared token is computed once, so it takes the experts of its first sample."""
    first_chunk = next((chunk for sample in samples for chunk in sample.routed_experts), None)
    if first_chunk is None:
        return None
    routed_experts = np.full((token_count, *first_chunk.shape[1:]), -1, dtype=np.int16)
    start = 0
    for sample, prefix_length in zip(samples, prefix_lengths, strict=True):
        length = len(_get_input_tokens(sample))
        if sample.routed_experts:
            rows = np.concatenate(sample.routed_experts)[prefix_length:length]
            routed_experts[start : start + len(rows)] = rows
        start += length - prefix_length
    return routed_experts


def _concatenate_optional(arrays: Sequence[FloatArray | None]) -> FloatArray | None:
    """Return the concatenation of `arrays`, or None if any of them is None."""
    present_arrays = [array for array in arrays if array is not None]
    return np.concatenate(present_arrays) if len(present_arrays) == len(arrays) else None


def _get_input_tokens(sample: Sample) -> IntArray:
    """Return the tokens before the sample's last target. The model does not need to read any others."""
    return sample.tokens[: sample.targets[-1]]


def _compute_prefix_lengths(sequences: Sequence[IntArray]) -> list[int]:
    """Return the length of each sequence's common prefix with the previous sequence, and 0 for the first."""
    prefix_lengths = [0]
    for previous, current in itertools.pairwise(sequences):
        length = min(len(previous), len(current))
        mismatches = previous[:length] != current[:length]
        prefix_lengths.append(int(mismatches.argmax()) if mismatches.any() else length)
    return prefix_lengths


def _assign_balanced_bins(
    lengths: np.ndarray, prefix_lengths: np.ndarray, capacity: int, rank_count: int
) -> list[list[int]]:
    """Assign sorted sequences to bins, with as few bins per rank as `capacity` allows.

    To balance the ranks, a binary search finds approximately the smallest capacity that needs no more bins per rank.
    """
    bins = _assign_bins(lengths, prefix_lengths, capacity)
    if rank_count == 1:
        return bins
    max_bin_count = rank_count * math.ceil(len(bins) / rank_count)
    low = int((lengths - prefix_lengths).sum()) // max_bin_count
    high = capacity
    while high - low > max(1, high // 32):
        middle = (low + high) // 2
        candidate_bins = _assign_bins(lengths, prefix_lengths, middle)
        if len(candidate_bins) <= max_bin_count:
            bins = candidate_bins
            high = middle
        else:
            low = middle
    return bins


def _assign_bins(lengths: np.ndarray, prefix_lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Assign sorted sequences to bins by First Fit Decreasing over subtrees. A bin counts a shared prefix once."""
    subtrees = sorted(_iter_subtrees(lengths, prefix_lengths, capacity), key=lambda subtree: -subtree.token_count)
    remaining_tokens = np.full(len(subtrees), capacity)
    bins: list[list[int]] = []
    prefix_masks: dict[int, np.ndarray] = {}  # For each parent, the bins that already contain its prefix.
    for subtree in subtrees:
        if subtree.parent_id not in prefix_masks:
            prefix_masks[subtree.parent_id] = np.zeros(len(subtrees), dtype=bool)
        has_prefix = prefix_masks[subtree.parent_id]
        added_tokens = subtree.token_count - subtree.prefix_length * has_prefix[: len(bins) + 1]
        fits = added_tokens <= remaining_tokens[: len(bins) + 1]
        bin_index = int(fits.argmax()) if fits.any() else len(bins)
        if bin_index == len(bins):
            bins.append([])
        bins[bin_index] += range(subtree.start, subtree.end)
        remaining_tokens[bin_index] -= added_tokens[bin_index]
        has_prefix[bin_index] = True
    return [sorted(indices) for indices in bins]


def _iter_subtrees(lengths: np.ndarray, prefix_lengths: np.ndarray, capacity: int) -> Iterator[Subtree]:
    """Split the trie at its shallowest branches until each subtree fits `capacity` or is a single path."""
    cumulative_tokens = np.concatenate([[0], np.cumsum(lengths - prefix_lengths)])
    parent_ids = itertools.count(1)
    stack = [(0, len(lengths), 0, 0)]
    while stack:
        start, end, parent_id, prefix_length = stack.pop()
        token_count = int(cumulative_tokens[end] - cumulative_tokens[start] + prefix_lengths[start])
        if token_count <= max(capacity, lengths[start:end].max()):
            yield Subtree(start, end, token_count, parent_id, prefix_length)
            continue
        inner_prefix_lengths = prefix_lengths[start + 1 : end]
        branch_depth = int(inner_prefix_lengths.min())
        branch_id = next(parent_ids)
        boundaries = [start, *(start + 1 + np.flatnonzero(inner_prefix_lengths == branch_depth)).tolist(), end]
        stack += [(left, right, branch_id, branch_depth) for left, right in itertools.pairwise(boundaries)]
