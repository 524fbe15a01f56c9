"""Loads a transformers model whose attention function the caller supplies on each forward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.utils import logging

from marl.models.recurrent_layers import PathwiseLayer, convert_layers, find_convertible_layers

ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}


class AttentionOptions(NamedTuple):
    """How a layer turns its queries and keys into attention weights."""

    window: int | None = None
    """The sliding window in sequence positions, or None for full attention."""
    scale: float | None = None
    """The factor of the logits. None is 1 / sqrt(head dimension)."""
    soft_cap: float | None = None
    """Logits x become soft_cap * tanh(x / soft_cap)."""
    sinks: Tensor | None = None
    """[heads] An extra logit in each softmax, which has no value."""


AttentionFunction = Callable[[nn.Module, Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""Maps (layer, queries [1, heads, T, d], keys and values [1, kv heads, T, d], options) to [1, T, heads, d].

Pass it to the model's forward as `attend`.
"""


def load_model(model_directory: str, dtype: torch.dtype | str, for_decoding: bool = False) -> Any:
    """Load a causal language model whole, and apply `prepare_model` to it."""
    logging.disable_progress_bar()
    return prepare_model(AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype), for_decoding)


def prepare_model(model: Any, for_decoding: bool = False) -> Any:
    """Put `model` in eval mode, which disables dropout, convert its layers in place, and return it.

    The model gets the attribute `shares_prefixes`. If it is true, the model can process a prefix tree: its forward
    requires the `attend` argument, and its recurrent layers require `set_recurrence`. Otherwise the model keeps
    transformers' layers, as it does `for_decoding` if a layer cannot resume from a cached state.
    """
    model.eval()
    config = model.config.get_text_config()
    model.shares_prefixes = _supports_prefix_sharing(model, config, for_decoding)
    if not model.shares_prefixes:
        if getattr(config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # transformers' SDPA implementation omits the soft cap.
        return model
    model.set_attn_implementation("marl")
    convert_layers(model.get_decoder())
    layer_types = getattr(config, "layer_types", None)
    for module in model.get_decoder().modules():
        layer_index = getattr(module, "layer_idx", None)
        if isinstance(layer_index, int):
            is_sliding = layer_types is None or layer_types[layer_index] == "sliding_attention"
            module.window = getattr(config, "sliding_window", None) if is_sliding else None
    return model


def get_decoder_layers(model: Any) -> dict[str, nn.Module]:
    """Return the text decoder's layers by module name. The layers of vision and audio encoders are excluded."""
    layer_class_names = set(model._no_split_modules)
    decoder_modules = set(model.get_decoder().modules())
    layers = {
        name: module
        for name, module in model.named_modules()
        # FSDP replaces a sharded layer's class by a subclass, so base classes are checked too.
        if module in decoder_modules and layer_class_names & {base.__name__ for base in type(module).__mro__}
    }
    # Mamba lists both its blocks and the mixers inside them.
    return {name: layer for name, layer in layers.items() if name.rpartition(".")[0] not in layers}


def get_persistent_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters (tied ones once) and the persistent buffers, such as an MoE router's bias, by name."""
    persistent_names = model.state_dict().keys()
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor.detach() for name, tensor in tensors if name in persistent_names}


def get_sliding_windows(model: nn.Module) -> set[int | None]:
    """Return the distinct sliding windows of the attention layers. None stands for full attention."""
    return {vars(module)["window"] for module in model.modules() if "window" in vars(module)}


def _supports_prefix_sharing(model: Any, config: Any, for_decoding: bool) -> bool:
    """Return whether tokens interact only through dense softmax attention and convertible recurrent layers.

    Any other recurrent or convolutional layer would carry state from one branch of a prefix tree to the next, and the
    indexer of sparse attention would select keys from other branches.
    """
    decoder = model.get_decoder()
    convertible_layers = find_convertible_layers(decoder)
    if for_decoding and PathwiseLayer in convertible_layers.values():
        return False
    other_modules = set(decoder.modules()).difference(*(layer.modules() for layer in convertible_layers))
    if any(isinstance(module, nn.Conv1d) or type(module).__name__.endswith("Indexer") for module in other_modules):
        return False
    if convertible_layers:
        return True
    return model.is_backend_compatible() and set(getattr(config, "layer_types", None) or ()) <= ATTENTION_LAYER_TYPES


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    attend: AttentionFunction,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface by calling the `attend` argument of the forward pass."""
    options = AttentionOptions(module.window, kwargs.get("scaling"), kwargs.get("softcap"), kwargs.get("s_aux"))
    return attend(module, query, key, value, options), None


AttentionInterface.register("marl", _dispatch_attention)
