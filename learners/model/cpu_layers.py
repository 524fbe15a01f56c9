"""Uncompiled float32 RMSNorm, SwiGLU and LM head, with fewer temporaries and saved activations than autograd's."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

VOCABULARY_BLOCK_SIZE = 2048
"""The LM head computes the logits of this many tokens at a time, which then stay in the CPU's cache."""


def install_cpu_layers(model: Any) -> None:
    """Replace the forward of each module of `model` that computes Llama's RMSNorm or Llama's MLP."""
    for module in model.modules():
        if _has_forward_of(module, LlamaRMSNorm) and module.weight.ndim == 1:
            vars(module)["forward"] = functools.partial(_run_rms_norm, module)
        elif _has_forward_of(module, LlamaMLP) and isinstance(module.act_fn, nn.SiLU | SiLUActivation):
            vars(module)["forward"] = functools.partial(_run_mlp, module)


class RmsNorm(torch.autograd.Function):
    """y = w * x / sqrt(mean(x²) + epsilon) over the last dimension. It saves only x and one scale for each row."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scales = (norms.square() / len(weight) + epsilon).rsqrt()
        context.save_for_backward(inputs, weight, scales)
        return (inputs * scales).mul_(weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (gradient,) = gradients
        inputs, weight, scales = context.saved_tensors
        products = gradient * inputs
        weight_gradient = scales.flatten() @ products.flatten(0, -2)
        projections = (products @ weight)[..., None] * scales.square() / len(weight)
        input_gradient = (gradient * weight).addcmul_(inputs, projections, value=-1).mul_(scales)
        return input_gradient, weight_gradient, None


class SwiGluProjection(torch.autograd.Function):
    """y = W (silu(gate) * up). It saves only `gate` and `up`, which is half of what autograd saves."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(gate, up, weight)
        return functional.linear(functional.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (gradient,) = gradients
        gate, up, weight = context.saved_tensors
        activations = functional.silu(gate)
        weight_gradient = None
        if context.needs_input_grad[2]:
            weight_gradient = gradient.flatten(0, -2).T @ (activations * up).flatten(0, -2)
        product_gradient = gradient @ weight
        up_gradient = activations.mul_(product_gradient)
        return torch.ops.aten.silu_backward(product_gradient.mul_(up), gate), up_gradient, weight_gradient


class BlockwiseLmHead(torch.autograd.Function):
    """The log-probabilities [N] of `tokens` and the entropies [N] of softmax(h Wᵀ). Entropies have no gradient."""

    @staticmethod
    def forward(context: Any, hidden_states: Tensor, weight: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        token_logits = hidden_states.new_empty(len(tokens))
        statistics = []
        for _, logits, rows, columns in _iter_logit_blocks(hidden_states, weight, tokens):
            token_logits[rows] = logits[rows, columns]
            maxima = logits.amax(1)
            exponentials = logits.sub_(maxima[:, None]).exp()
            statistics.append((maxima, exponentials.sum(1), logits.mul_(exponentials).sum(1)))
        # Each is [blocks, N]: the block's largest logit m, and its sums of exp(z - m) and of (z - m) exp(z - m).
        block_maxima, block_sums, block_moments = map(torch.stack, zip(*statistics, strict=True))
        maxima = block_maxima.amax(0)
        shifts = block_maxima - maxima
        sums = (shifts.exp() * block_sums).sum(0)
        entropies = sums.log() - (shifts.exp() * (block_moments + shifts * block_sums)).sum(0) / sums
        context.save_for_backward(hidden_states, weight, tokens, maxima, sums)
        context.mark_non_differentiable(entropies)
        return token_logits - maxima - sums.log(), entropies

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        gradient, _ = gradients
        hidden_states, weight, tokens, maxima, sums = context.saved_tensors
        hidden_gradient = torch.zeros_like(hidden_states)
        weight_gradient = torch.empty_like(weight) if context.needs_input_grad[1] else None
        for block, logits, rows, columns in _iter_logit_blocks(hidden_states, weight, tokens):
            logit_gradient = logits.sub_(maxima[:, None]).exp_().mul_((-gradient / sums)[:, None])
            logit_gradient[rows, columns] += gradient[rows]
            hidden_gradient.addmm_(logit_gradient, weight[block])
            if weight_gradient is not None:
                torch.mm(logit_gradient.T, hidden_states, out=weight_gradient[block])
        return hidden_gradient, weight_gradient, None


def _iter_logit_blocks(
    hidden_states: Tensor, weight: Tensor, tokens: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield each block of the vocabulary, its logits [N, block size], and the rows and columns of `tokens` in them."""
    for start in range(0, len(weight), VOCABULARY_BLOCK_SIZE):
        block = slice(start, start + VOCABULARY_BLOCK_SIZE)
        rows = ((tokens >= block.start) & (tokens < block.stop)).nonzero()[:, 0]
        yield block, functional.linear(hidden_states, weight[block]), rows, tokens[rows] - start


def _run_rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    return RmsNorm.apply(hidden_states, norm.weight, norm.variance_epsilon)


def _run_mlp(mlp: Any, hidden_states: Tensor) -> Tensor:
    if type(mlp.down_proj) is not nn.Linear or mlp.down_proj.bias is not None:  # LoRA replaces the class later.
        return type(mlp).forward(mlp, hidden_states)
    return SwiGluProjection.apply(mlp.gate_proj(hidden_states), mlp.up_proj(hidden_states), mlp.down_proj.weight)


def _has_forward_of(module: nn.Module, reference_class: type[nn.Module]) -> bool:
    """Return whether both have the same code. transformers copies Llama's classes into each family that uses them."""
    code = getattr(type(module).forward, "__code__", None)
    reference_code = reference_class.forward.__code__
    fields = ("co_code", "co_names", "co_consts")
    return code is not None and all(getattr(code, field) == getattr(reference_code, field) for field in fields)
