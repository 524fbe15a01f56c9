"""Finds the parts of a transformers model: its text decoder's parameters and its experts."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES


def create_meta_model(model_directory: str | Path, **options: Any) -> Any:
    """Return the causal language model of `model_directory` on the meta device, which allocates no weights.

    `options` are arguments of transformers' `from_config`.
    """
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(_load_config(model_directory), **options)


def get_text_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Return the parameters that text passes through, by name: all except those of image and audio encoders."""
    modules = [model]
    if model.config.get_text_config() is not model.config:
        modules = [model.get_decoder(), model.get_output_embeddings()]
    text_parameters = {parameter for module in modules for parameter in module.parameters()}
    return {name: parameter for name, parameter in model.named_parameters() if parameter in text_parameters}


def omits_encoders(model: Any, config_directory: str | Path) -> bool:
    """Return whether `model` is only the decoder of the multimodal model in `config_directory`, as for Qwen3.5."""
    return type(model.config) is not type(_load_config(config_directory))


def get_layer_configs(model: Any) -> list[Any]:
    """Return the config of each decoder layer, or only the text config if all layers share it."""
    config = model.config.get_text_config()
    return list(config.per_layer_config) if config.is_heterogeneous else [config]


def get_expert_modules(model: nn.Module) -> dict[str, Any]:
    """Return the routed experts of each mixture-of-experts layer, by module name. Their weights are [experts, ...]."""
    return {
        name: module
        for name, module in model.named_modules()
        if name.rpartition(".")[2] == "experts" and any(weight.ndim == 3 for weight in module.parameters(recurse=False))
    }


def get_experts_per_token(config: Any) -> int | None:
    """Return the number of experts that each token is routed to, or None for a dense model."""
    text_config = config.get_text_config()
    return getattr(text_config, "num_experts_per_tok", None) or getattr(text_config, "top_k_experts", None)


def _load_config(model_directory: str | Path) -> Any:
    """Return the model's config as an instance of transformers' own class.

    In its processes, vLLM registers other classes for some model types, from which transformers cannot build a model.
    """
    config = AutoConfig.from_pretrained(model_directory)
    if type(config).__module__.startswith("vllm."):
        return getattr(transformers, CONFIG_MAPPING_NAMES[config.model_type]).from_pretrained(model_directory)
    return config
