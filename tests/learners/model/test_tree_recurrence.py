"""Convolutions and recurrences on random trees, compared with loops over each token's ancestors."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid, normalize

from learners.model.attention import PrefixTree
from learners.model.memory_estimate import estimate_recurrent_bytes
from learners.model.tree_recurrence import TreeRecurrence
from marl.models.delta_rule import DeltaRuleInputs, scan_sequences, select_delta_rule_kernel
from marl.models.loader import load_model
from marl.models.recurrent_layers import get_recurrent_layers, set_recurrence
from tests.learners.trees import make_random_samples, pack_samples

CPU = torch.device("cpu")


def make_random_tree(seed, max_length=12):
    (pack,) = pack_samples(make_random_samples(seed, 8, max_length), 10_000)
    return PrefixTree(pack.positions, pack.subtree_end).pad_to_length(len(pack.tokens) + seed % 3)


def make_random_inputs(tree, head_dim=4):
    """Return inputs with two key heads and four value heads, and a slow decay."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, len(tree.positions), head_count, head_dim) for head_count in (2, 2, 4))
    gate_shape = value.shape[:3]
    return DeltaRuleInputs(query, key, value, logsigmoid(3 + torch.randn(gate_shape)), torch.rand(gate_shape))


def get_path(tree, index):
    return np.flatnonzero(tree.subtree_end[: index + 1] > index)


def apply_delta_rule(inputs, index, state):
    """Return the output and the next state for the token at `index`, by the formula."""
    query, key, value, log_decay, beta = (tensor[0, index] for tensor in inputs)
    query, key = (normalize(tensor, dim=-1).repeat_interleave(2, 0) for tensor in (query, key))
    state = state * log_decay.exp()[:, None, None]
    correction = beta[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
    state = state + torch.einsum("hk,hv->hkv", key, correction)
    return torch.einsum("hk,hkv->hv", query, state) / query.shape[-1] ** 0.5, state


def emulate_fla_kernel(
    q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu
):
    """Implement the documented behavior of `chunk_gated_delta_rule` in flash-linear-attention 0.6.2."""
    assert use_qk_l2norm_in_kernel
    assert (len(q), q.shape[1], cu_seqlens.dtype) == (1, cu_seqlens[-1], torch.int64)
    assert cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
    state_shape = (len(cu_seqlens) - 1, v.shape[2], k.shape[3], v.shape[3])
    states = torch.zeros(state_shape) if initial_state is None else initial_state.clone()
    assert states.shape == state_shape
    outputs = torch.empty_like(v)
    for sequence, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        for index in range(start, end):
            outputs[0, index], states[sequence] = apply_delta_rule((q, k, v, g, beta), index, states[sequence])
    return outputs, states if output_final_state else None


@pytest.mark.parametrize(("seed", "max_length"), [(0, 3), (1, 3), (2, 12), (3, 12), (4, 200)])
def test_delta_rule_continues_from_the_state_of_each_tokens_parent(seed, max_length):
    tree = make_random_tree(seed, max_length)
    inputs = make_random_inputs(tree)
    expected = torch.empty_like(inputs.value)
    states = {}
    for index, position in enumerate(tree.positions):
        state = states[get_path(tree, index)[-2]] if position else torch.zeros(4, 4, 4)
        expected[0, index], states[index] = apply_delta_rule(inputs, index, state)
    for kernel in (scan_sequences, emulate_fla_kernel):
        torch.testing.assert_close(TreeRecurrence(tree, CPU, kernel).scan(None, inputs), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_convolutions_and_pathwise_functions_read_only_ancestors(seed):
    tree = make_random_tree(seed)
    recurrence = TreeRecurrence(tree, CPU, scan_sequences)
    convolution = torch.nn.Conv1d(3, 3, 4, padding=3, groups=3)
    inputs = torch.randn(len(tree.positions), 3)
    paths = [inputs[get_path(tree, index)] for index in range(len(inputs))]
    expected = torch.stack([convolution(path.T)[:, len(path) - 1] for path in paths])
    torch.testing.assert_close(recurrence.convolve(convolution, inputs), expected)
    sums = recurrence.map_paths(lambda path: path.cumsum(1), inputs[None])
    torch.testing.assert_close(sums[0], torch.stack([path.sum(0) for path in paths]))


@pytest.mark.parametrize("architecture", ["qwen3.5-text", "convolution"])
def test_memory_estimate_is_close_to_what_a_recurrent_layer_stores(model, architecture):
    layers = get_recurrent_layers(load_model(model(architecture), torch.float32))[:1]
    tree = make_random_tree(4, max_length=500)
    recurrence = TreeRecurrence(tree, CPU, scan_sequences)
    set_recurrence(layers, recurrence)
    storage_bytes = {}

    def record_storage(tensor):
        storage_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        layers[0](torch.randn(1, len(tree.positions), 64, requires_grad=True))
    estimate = estimate_recurrent_bytes(layers, len(tree.positions), recurrence.segment_count, 4, is_fused=False)
    assert estimate == pytest.approx(sum(storage_bytes.values()), rel=0.25)


@pytest.mark.gpu
def test_flash_linear_attention_matches_the_pytorch_kernel_on_a_tree():
    pytest.importorskip("fla")
    gpu = torch.device("cuda")
    tree = make_random_tree(4, max_length=200)
    results = []
    for device, dtype in [(CPU, torch.float32), (gpu, torch.bfloat16)]:
        leaves = [tensor.requires_grad_() for tensor in make_random_inputs(tree, head_dim=128)]
        inputs = DeltaRuleInputs(*(leaf.to(device, dtype) for leaf in leaves))._replace(log_decay=leaves[3].to(device))
        outputs = TreeRecurrence(tree, device, select_delta_rule_kernel(device)).scan(None, inputs).float().cpu()
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), leaves)])
    assert select_delta_rule_kernel(gpu) is not scan_sequences
    for expected, actual in zip(*results, strict=True):
        assert torch.cosine_similarity(actual.flatten(), expected.flatten(), dim=0) > 0.99
