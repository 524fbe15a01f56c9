"""The float32 layers of a CPU learner, against autograd on transformers' layers."""

import copy

import pytest
import torch
from transformers import Gemma2Config, Qwen3Config
from transformers.models.gemma2.modeling_gemma2 import Gemma2MLP, Gemma2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm

from learners.model.cpu_layers import BlockwiseLmHead, install_cpu_layers

SIZES = {"hidden_size": 16, "intermediate_size": 24}


def run_forward_and_backward(layer, inputs):
    """Return the layer's output followed by its gradients, and the number of activations that it saved."""
    saved_tensors = {}

    def record_tensor(tensor):
        if tensor.untyped_storage().data_ptr() not in {weight.data_ptr() for weight in layer.parameters()}:
            saved_tensors[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        outputs = layer(inputs)
    gradients = torch.autograd.grad(outputs.sin().sum(), [inputs, *layer.parameters()])
    return (outputs, *gradients), sum(tensor.numel() for tensor in saved_tensors.values())


@pytest.mark.parametrize(
    ("create_layer", "is_replaced"),
    [
        (lambda: Qwen3RMSNorm(16, eps=0.1), True),
        (lambda: Qwen3MLP(Qwen3Config(**SIZES)), True),
        (lambda: Qwen3MLP(Qwen3Config(**SIZES, hidden_act="gelu")), False),
        (lambda: Gemma2RMSNorm(16), False),
        (lambda: Gemma2MLP(Gemma2Config(**SIZES)), False),
    ],
)
def test_replaced_layers_have_the_same_gradients_and_save_fewer_activations(create_layer, is_replaced):
    torch.manual_seed(0)
    reference_layer = create_layer()
    for weight in reference_layer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    layer = copy.deepcopy(reference_layer)
    install_cpu_layers(layer)
    inputs = torch.randn(1, 5, 3, 16, requires_grad=True)
    expected, reference_saved_count = run_forward_and_backward(reference_layer, inputs)
    actual, saved_count = run_forward_and_backward(layer, inputs)
    torch.testing.assert_close(actual, expected)
    assert (saved_count < 0.6 * reference_saved_count) == is_replaced


@pytest.mark.parametrize("row_count", [0, 30])
def test_blockwise_lm_head_matches_log_softmax(row_count, monkeypatch):
    monkeypatch.setattr("learners.model.cpu_layers.VOCABULARY_BLOCK_SIZE", 7)
    torch.manual_seed(0)
    hidden_states = (torch.randn(row_count, 8) * torch.arange(row_count)[:, None]).double().requires_grad_()
    weight = torch.randn(30, 8, dtype=torch.float64, requires_grad=True)
    tokens = torch.randperm(row_count)
    all_logprobs = (hidden_states @ weight.T).log_softmax(-1)
    expected_logprobs = all_logprobs[torch.arange(row_count), tokens]
    logprobs, entropies = BlockwiseLmHead.apply(hidden_states, weight, tokens)
    torch.testing.assert_close(logprobs, expected_logprobs)
    torch.testing.assert_close(entropies, -(all_logprobs.exp() * all_logprobs).sum(-1))
    gradient = torch.randn_like(logprobs)
    torch.testing.assert_close(
        torch.autograd.grad(logprobs, [hidden_states, weight], gradient),
        torch.autograd.grad(expected_logprobs, [hidden_states, weight], gradient),
    )
