"""Variable-length causal attention for the baselines, on machines that have no flash-attn."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def compute_varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None,
) -> Tensor:
    """Compute flash-attn's causal `flash_attn_varlen_func`, on tensors of shape [tokens, heads, head_dim].

    If a sequence has fewer queries than keys, they are its last positions. A GPU runs torch's copy of FlashAttention-2.
    """
    if query.is_cuda:
        bounds = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        flash_attention = torch.ops.aten._flash_attention_forward
        return flash_attention(query, key, value, *bounds, 0.0, True, False, scale=softmax_scale)[0]
    query_lengths, key_lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    sequences = zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True)
    return torch.cat([_attend_causally(*sequence, softmax_scale) for sequence in sequences])


def compute_packed_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, max_length: int, scale: float | None
) -> tuple[Tensor, None]:
    """Attend within each sequence of one packed row, in the tensor layouts of a transformers attention function."""
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return compute_varlen_attention(query, key, value, bounds, bounds, max_length, max_length, scale)[None], None


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    prefix_length = len(key) - len(query)
    mask = torch.ones(len(query), len(key), dtype=torch.bool).tril(prefix_length) if prefix_length else None
    batch = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = scaled_dot_product_attention(*batch, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)
