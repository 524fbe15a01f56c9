"""A model's dimensions and FLOP count, computed from its config without loading any weights."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from marl.models.structure import (
    create_meta_model,
    get_expert_modules,
    get_experts_per_token,
    get_layer_configs,
    get_text_parameters,
)

RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "conv")


@dataclass(frozen=True)
class ModelDimensions:
    """The sizes that determine a model's memory use and compute cost."""

    parameter_count: int
    layer_count: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    query_width: int
    """The number of attention heads times the head dimension, in the widest layer."""
    key_width: int
    """The number of key-value heads times the head dimension."""
    non_embedding_parameter_count: int
    """All parameters except the input embeddings and the LM head."""
    inactive_parameter_count: int = 0
    """Non-embedding parameters that a text token is not multiplied by: other experts, encoders and lookup tables."""
    attention_windows: tuple[int | None, ...] | None = None
    """The sliding window of each softmax attention layer, or None for a layer with full attention. By default every
    layer has full attention."""
    experts_per_token: int = 0
    """The number of routed experts that each token passes through in a layer, or 0 in a dense model."""
    expert_size: int = 0
    """The intermediate size of one routed expert."""
    per_layer_embedding_count: int = 0
    """The parameters of Gemma's per-layer embeddings, which are outside the layers and count as non-embedding."""

    @classmethod
    def from_pretrained(cls, model_directory: str) -> "ModelDimensions":
        """Return the dimensions of the model in `model_directory`."""
        model = create_meta_model(model_directory)
        config = model.config.get_text_config()
        parameter_count = model.num_parameters()
        # A set, so that tied embeddings count once.
        embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        non_embedding_parameter_count = parameter_count - sum(weight.numel() for weight in embeddings)
        query_widths, key_widths = zip(*map(_get_attention_widths, get_layer_configs(model)), strict=True)
        intermediate_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        per_layer_embeddings = getattr(model.get_decoder(), "embed_tokens_per_layer", None)
        return cls(
            parameter_count=parameter_count,
            layer_count=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=intermediate_size,
            vocab_size=config.vocab_size,
            query_width=max(query_widths),
            key_width=max(key_widths),
            non_embedding_parameter_count=non_embedding_parameter_count,
            inactive_parameter_count=non_embedding_parameter_count - _count_active_parameters(model),
            attention_windows=_get_attention_windows(config),
            experts_per_token=(get_experts_per_token(config) or 0) if get_expert_modules(model) else 0,
            expert_size=getattr(config, "moe_intermediate_size", None) or intermediate_size,
            per_layer_embedding_count=per_layer_embeddings.weight.numel() if per_layer_embeddings else 0,
        )

    def compute_training_flops(self, token_count: int, attention_pair_count: int, target_count: int) -> int:
        """Return the FLOPs of one forward and backward pass, excluding activation recomputation.

        `attention_pair_count` is the number of unmasked (query, key) pairs, and `target_count` is the number of tokens
        that pass through the LM head. The recurrence of a linear-attention layer is not counted.
        """
        linear_flops = 6 * (self.non_embedding_parameter_count - self.inactive_parameter_count) * token_count
        windows = (None,) * self.layer_count if self.attention_windows is None else self.attention_windows
        pair_counts = [
            min(attention_pair_count, window * token_count) if window else attention_pair_count for window in windows
        ]
        attention_flops = 12 * self.query_width * sum(pair_counts)
        lm_head_flops = 6 * self.hidden_size * self.vocab_size * target_count
        return linear_flops + attention_flops + lm_head_flops


def _count_active_parameters(model: Any) -> int:
    """Return the number of parameters that each text token is multiplied by, excluding the LM head."""
    lookup_tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    parameters = set(get_text_parameters(model).values()) - lookup_tables - {model.get_output_embeddings().weight}
    active_count = sum(parameter.numel() for parameter in parameters)
    for experts in get_expert_modules(model).values():
        for weight in experts.parameters(recurse=False):
            unused_expert_count = len(weight) - (get_experts_per_token(model.config) or len(weight))
            active_count -= unused_expert_count * weight[0].numel()
    return active_count


def _get_attention_widths(layer_config: Any) -> tuple[int, int]:
    """Return the width of a layer's queries and of its keys."""
    head_count = getattr(layer_config, "num_attention_heads", 0)
    head_dim = getattr(layer_config, "head_dim", None) or layer_config.hidden_size // max(head_count, 1)
    return head_count * head_dim, (getattr(layer_config, "num_key_value_heads", None) or head_count) * head_dim


def _get_attention_windows(config: Any) -> tuple[int | None, ...]:
    """Return the sliding window of each softmax attention layer, or None for one with full attention."""
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return (window,) * config.num_hidden_layers
    return tuple(
        window if layer_type == "sliding_attention" else None
        for layer_type in layer_types
        if layer_type not in RECURRENT_LAYER_TYPES
    )
