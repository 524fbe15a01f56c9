"""Estimates a learner rank's memory use, from which the amount of activation checkpointing is derived.

`itemsize` is always the size in bytes of one element of the compute dtype.
"""

import math
from collections.abc import Iterable
from typing import Any

from marl.models.delta_rule import CHUNK_SIZE
from marl.models.dimensions import ModelDimensions
from marl.models.recurrent_layers import GatedDeltaLayer, RecurrentLayer, ShortConvolutionLayer

TRAINING_BYTES_PER_PARAMETER = 16
"""The float32 master weight, its gradient and Adam's two moments."""
WORKSPACE_BYTES = 4 << 30
"""Reserved for one chunk of the LM head, one layer's backward pass, and allocator fragmentation."""


def estimate_resident_bytes(
    models: Iterable[tuple[ModelDimensions, bool]], memory_bytes: int, rank_count: int, itemsize: int
) -> int:
    """Return the bytes that one rank needs, excluding activations, for (dimensions, is trainable) pairs.

    Sharded state and published copies are summed over the models. Gathered weights count for the largest model only,
    because one model runs at a time. LoRA adapters are not included.
    """
    sharded_bytes = 0
    max_gathered_bytes = 0
    for dimensions, trainable in models:
        embedding_count = dimensions.parameter_count - dimensions.non_embedding_parameter_count
        embedding_count += dimensions.per_layer_embedding_count
        bytes_per_parameter = itemsize
        gathered_bytes = itemsize * embedding_count
        if trainable:
            bytes_per_parameter += TRAINING_BYTES_PER_PARAMETER
            if should_keep_weights_gathered(dimensions, memory_bytes, itemsize):
                gathered_bytes = itemsize * dimensions.parameter_count
            gathered_bytes += embedding_count * (itemsize + 4)  # The embeddings' gradient, and its float32 copy.
        sharded_bytes += dimensions.parameter_count * bytes_per_parameter // rank_count
        max_gathered_bytes = max(max_gathered_bytes, gathered_bytes)
    return sharded_bytes + max_gathered_bytes + WORKSPACE_BYTES


def should_keep_weights_gathered(dimensions: ModelDimensions, memory_bytes: int, itemsize: int) -> bool:
    """Return whether to skip resharding after forward, which saves an all-gather and costs one copy of the model."""
    return dimensions.parameter_count * itemsize < memory_bytes // 10


def count_recomputed_layers(
    dimensions: ModelDimensions,
    token_count: int,
    budget_bytes: int,
    itemsize: int,
    compiled: bool,
    recurrent_bytes: int = 0,
) -> int:
    """Return how many layers need activation checkpointing for `token_count` tokens to fit in `budget_bytes`.

    A checkpointed layer stores only its input. An eager layer stores about twice as much as a compiled one.
    `recurrent_bytes` is the result of `estimate_recurrent_bytes`.
    """
    attention_width = 2 * (dimensions.query_width + 2 * dimensions.key_width)
    # Each routed expert stores its own copy of the token's input and output.
    expert_width = dimensions.experts_per_token * (2 * dimensions.hidden_size + 3 * dimensions.expert_size)
    mlp_width = max(3 * dimensions.intermediate_size, expert_width)
    activation_width = 4 * dimensions.hidden_size + attention_width + mlp_width
    bytes_per_layer = token_count * itemsize * activation_width * (1 if compiled else 2)
    bytes_per_layer += recurrent_bytes // dimensions.layer_count
    saved_bytes_per_layer = bytes_per_layer - token_count * itemsize * dimensions.hidden_size
    excess_bytes = dimensions.layer_count * bytes_per_layer - budget_bytes
    return min(dimensions.layer_count, max(0, math.ceil(excess_bytes / saved_bytes_per_layer)))


def estimate_recurrent_bytes(
    layers: Iterable[RecurrentLayer], token_count: int, segment_count: int, itemsize: int, is_fused: bool
) -> int:
    """Return the bytes that recurrent `layers` store for the backward pass of a tree with `segment_count` segments.

    `is_fused` is whether flash-linear-attention computes the delta rule. It stores its inputs and each segment's
    initial state. The PyTorch kernel also stores float32 intermediates, and a state for each chunk. A
    `PathwiseLayer` stores nothing, because it is always recomputed.
    """
    total_bytes = 0
    for module in layers:
        layer: Any = module  # Its sizes are attributes of transformers' class.
        if isinstance(module, GatedDeltaLayer):
            state_bytes = 4 * layer.value_dim * layer.head_k_dim
            if is_fused:
                token_bytes = (2 * itemsize + 4) * layer.conv_dim + 4 * itemsize * layer.value_dim
                total_bytes += token_count * token_bytes + segment_count * state_bytes
            else:
                head_width = 11 * layer.head_k_dim + 10 * layer.head_v_dim + 5 * CHUNK_SIZE
                token_bytes = 4 * ((layer.conv_kernel_size + 1) * layer.conv_dim + layer.num_v_heads * head_width)
                total_bytes += token_count * token_bytes + (segment_count + token_count // CHUNK_SIZE) * state_bytes
        elif isinstance(module, ShortConvolutionLayer):
            total_bytes += token_count * layer.conv.in_channels * (5 * itemsize + 4 * layer.conv.kernel_size[0])
    return total_bytes


def estimate_min_activation_bytes(dimensions: ModelDimensions, token_count: int, itemsize: int) -> int:
    """Return the activation memory of `token_count` tokens when every layer is checkpointed."""
    return dimensions.layer_count * token_count * itemsize * dimensions.hidden_size
