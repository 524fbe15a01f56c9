"""The attention implementations. For the GPU kernels, a CPU can check the masks and the forward pass."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from learners.model.attention import (
    TILE_SIZE,
    FlashAttention,
    FlexAttention,
    PrefixTree,
    SdpaAttention,
    build_block_mask,
)
from learners.packing import build_packs, build_sequence_pack
from marl.models.loader import AttentionOptions, load_model
from tests.learners.trees import ROLES, make_random_samples

CPU = torch.device("cpu")
SCALE = 0.3


def make_random_tree(seed, max_length=200):
    ((pack,),) = build_packs(make_random_samples(seed, 8, max_length), ROLES, 10_000)
    return PrefixTree(pack.positions, pack.subtree_end).pad_to_length(TILE_SIZE * (len(pack.tokens) // TILE_SIZE + 2))


def make_random_inputs(tree):
    """Return a query with four heads, and a key and a value with two."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, head_count, len(tree.positions), 16, generator=generator) for head_count in (4, 2, 2)]


def build_dense_mask(tree, window):
    queries, keys = np.indices((len(tree.positions),) * 2)
    in_window = tree.positions[queries] - tree.positions[keys] < (window or 10**9)
    return torch.from_numpy((keys <= queries) & (queries < tree.subtree_end[keys]) & in_window)


def compute_dense_attention(tree, query, key, value, options):
    scores = options.scale * query @ key.repeat_interleave(2, 1).transpose(2, 3)
    if options.soft_cap:
        scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
    weights = scores.exp() * build_dense_mask(tree, options.window)
    sink_weights = 0 if options.sinks is None else options.sinks.exp()[:, None, None]
    probabilities = weights / (weights.sum(-1, keepdim=True) + sink_weights)
    return (probabilities @ value.repeat_interleave(2, 1)).transpose(1, 2)


def assert_matches_dense_attention(attention, tree, **options):
    inputs = make_random_inputs(tree)
    options = AttentionOptions(scale=SCALE, **options)
    torch.testing.assert_close(attention(None, *inputs, options), compute_dense_attention(tree, *inputs, options))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("seed", "window", "options"),
    [(0, None, {}), (1, 150, {}), (0, 150, {"sinks": torch.arange(4.0)}), (1, None, {"soft_cap": 1.5})],
)
def test_sdpa_and_flex_attend_only_to_ancestors(seed, window, options):
    tree = make_random_tree(seed)
    assert_matches_dense_attention(SdpaAttention(tree, CPU), tree, window=window, **options)
    assert_matches_dense_attention(FlexAttention(tree, CPU, [window]), tree, window=window, **options)


@pytest.mark.parametrize("window", [None, 150])
def test_bfloat16_matmul_path_matches_float32_sdpa(window):
    tree = make_random_tree(0)
    options = AttentionOptions(window, SCALE)
    inputs = [tensor.bfloat16() for tensor in make_random_inputs(tree)]
    expected = SdpaAttention(tree, CPU)(None, *(tensor.float() for tensor in inputs), options)
    torch.testing.assert_close(SdpaAttention(tree, CPU)(None, *inputs, options).float(), expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("window", [None, 3, 300])
@pytest.mark.parametrize("seed", range(10))
def test_block_mask_skips_only_empty_tiles_and_unmasks_only_full_tiles(seed, window):
    tree = make_random_tree(seed, max_length=500)
    mask = build_block_mask(tree, window, CPU)
    tile_count = len(tree.positions) // TILE_SIZE
    tiles = build_dense_mask(tree, window).view(tile_count, TILE_SIZE, tile_count, TILE_SIZE).transpose(1, 2).flatten(2)
    for row in range(tile_count):
        partial = set(mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist())
        full = set(mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist())
        any_visible = {int(index) for index in tiles[row].any(dim=1).nonzero()}
        all_visible = {int(index) for index in tiles[row].all(dim=1).nonzero()}
        assert full <= all_visible
        assert any_visible <= partial | full
        assert not partial & full
        if window is None:  # With a window, the classification is conservative and not exact.
            assert (full, partial) == (all_visible, any_visible - all_visible)


def emulate_flash_attn_varlen(
    query,
    key,
    value,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    softmax_scale,
    softcap,
    causal,
    window_size,
):
    """Implement the documented behavior of `flash_attn_varlen_func`: query i attends to keys i - left to i."""
    assert causal
    assert (cu_seqlens_q.dtype, cu_seqlens_q.tolist()) == (torch.int32, cu_seqlens_k.tolist())
    assert cu_seqlens_q.diff().max() <= max_seqlen_q == max_seqlen_k
    lengths = cu_seqlens_q.diff().tolist()
    left_window, _ = window_size
    outputs = []
    for length, *inputs in zip(lengths, query.split(lengths), key.split(lengths), value.split(lengths), strict=True):
        tree = PrefixTree(np.arange(length), np.full(length, length))
        options = AttentionOptions(left_window + 1, softmax_scale, softcap)
        outputs.append(compute_dense_attention(tree, *(tensor.transpose(0, 1)[None] for tensor in inputs), options))
    return torch.cat(outputs, dim=1)[0]


@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (20, 1.5)])
def test_flash_attention_does_not_attend_across_sequences(window, soft_cap):
    positions = np.r_[0:50, 0:1, 0:99].astype(np.int32)
    subtree_end = np.repeat([50, 51, 150], [50, 1, 99]).astype(np.int32)
    tree = PrefixTree(positions, subtree_end).pad_to_length(384)
    assert_matches_dense_attention(
        FlashAttention(tree, CPU, emulate_flash_attn_varlen), tree, window=window, soft_cap=soft_cap
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_layers_compile_without_graph_breaks_and_only_once_per_pack_shape(model):
    decoder = load_model(model("qwen3"), torch.float32).model
    counter = CompileCounter()
    for layer in decoder.layers:
        layer.forward = torch.compile(layer.forward, backend=counter, dynamic=False, fullgraph=True)
    frame_counts = []
    for length in (20, 90, 130):
        pack = build_sequence_pack(np.arange(length, dtype=np.int32))
        tree = PrefixTree(pack.positions, pack.subtree_end).pad_to_length(256)
        inputs = {"input_ids": torch.ones(1, 256, dtype=torch.long), "position_ids": torch.tensor(tree.positions)[None]}
        with torch.no_grad():
            decoder(**inputs, use_cache=False, attend=FlexAttention(tree, CPU, [None]))
        frame_counts.append(counter.frame_count)
    assert 0 < frame_counts[0] == frame_counts[-1]
