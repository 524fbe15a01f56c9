"""Kernels of the gated delta rule, which is the linear attention of Qwen3.5 and Qwen3-Next.

For each value head, with q and k L2-normalized and a state S [key dim, value dim]:

    S' = exp(g_t) S,    S = S' + beta_t k_t (v_t - S'^T k_t)^T,    output_t = S^T q_t / sqrt(key dim)
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

CHUNK_SIZE = 64
NORM_EPSILON = 1e-6
MAX_CPU_CALL_TOKENS = 128
MAX_GPU_CALL_TOKENS = 1024
"""The backward pass of transformers' kernel is quadratic in its chunk count, so it gets long sequences in slices.
A GPU gets longer slices, because its time is dominated by kernel launches."""

DeltaRuleKernel = Callable[..., tuple[Tensor, Tensor]]
"""A function with the signature of flash-linear-attention's `chunk_gated_delta_rule`."""


class DeltaRuleInputs(NamedTuple):
    """The per-token inputs, in the order in which the kernels take them."""

    query: Tensor
    """[1, T, key heads, key dim]"""
    key: Tensor
    """[1, T, key heads, key dim]"""
    value: Tensor
    """[1, T, value heads, value dim]"""
    log_decay: Tensor
    """[1, T, value heads] g, in float32."""
    beta: Tensor
    """[1, T, value heads]"""

    def split_tokens(self, lengths: int | list[int]) -> list["DeltaRuleInputs"]:
        """Return the inputs of consecutive token ranges with the given `lengths`."""
        return [DeltaRuleInputs(*parts) for parts in zip(*(tensor.split(lengths, 1) for tensor in self), strict=True)]


def scan_sequence(inputs: DeltaRuleInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the outputs [1, T, value heads, value dim] of one sequence and its final state, with PyTorch operations.

    States have shape [1, value heads, key dim, value dim] and dtype float32. None is the zero state.
    """
    repeats = inputs.value.shape[2] // inputs.key.shape[2]
    if repeats > 1:
        inputs = inputs._replace(
            query=inputs.query.repeat_interleave(repeats, 2), key=inputs.key.repeat_interleave(repeats, 2)
        )
    if state is not None and inputs.value.shape[1] == 1:
        return _scan_token(inputs, state)
    outputs = []
    for part in inputs.split_tokens(MAX_GPU_CALL_TOKENS if inputs.value.is_cuda else MAX_CPU_CALL_TOKENS):
        output, state = _get_chunk_kernel()(
            *part,
            chunk_size=min(part.value.shape[1], CHUNK_SIZE),
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        outputs.append(output)
    assert state is not None
    return torch.cat(outputs, 1), state


def scan_sequences(
    *inputs: Tensor, initial_state: Tensor | None, cu_seqlens_cpu: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    """Implement `DeltaRuleKernel` for concatenated sequences, with `scan_sequence`."""
    sequences = DeltaRuleInputs(*inputs).split_tokens(cu_seqlens_cpu.diff().tolist())
    states = [None] * len(sequences) if initial_state is None else initial_state.split(1)
    outputs, final_states = zip(*map(scan_sequence, sequences, states), strict=True)
    return torch.cat(outputs, 1), torch.cat(final_states)


@functools.cache
def select_delta_rule_kernel(device: torch.device) -> DeltaRuleKernel:
    """Return flash-linear-attention's kernel on a GPU if it is installed, and `scan_sequences` otherwise."""
    if device.type != "cuda":
        return scan_sequences
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError:
        return scan_sequences
    return chunk_gated_delta_rule


def _scan_token(inputs: DeltaRuleInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Implement `scan_sequence` for one token. Decoding is bound by passes over the state, so it copies it once."""
    query, key, value, log_decay, beta = (tensor.float().reshape(state.shape[1], 1, -1) for tensor in inputs)
    query, key = (tensor * torch.rsqrt(tensor.square().sum(-1, keepdim=True) + NORM_EPSILON) for tensor in (query, key))
    decay = log_decay.exp()
    correction = beta * (value - decay * (key @ state[0]))
    new_state = (state[0] * decay).addcmul_(key.mT, correction)
    output = (query * query.shape[-1] ** -0.5) @ new_state
    return output.view_as(inputs.value).to(inputs.value.dtype), new_state[None]


@functools.cache
def _get_chunk_kernel() -> Callable[..., tuple[Tensor, Tensor]]:
    """Return transformers' PyTorch kernel. It is imported on first use, with the model's module."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    # In transformers 5.17, its decorator calls flash-linear-attention whenever that is installed, even on a CPU.
    return inspect.unwrap(torch_chunk_gated_delta_rule)
