"""Applies swappable LoRA adapters to the linear layers and the experts of one shared copy of a model."""

import functools
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from marl.errors import UserError
from marl.models.loader import get_decoder_layers
from marl.models.peft_format import ALL_LINEAR, EXPERT_PROJECTIONS, EXPERTS, AdapterSpec
from marl.models.structure import create_meta_model, get_expert_modules

GROUPED_MM_ALIGNMENT = 8
"""`grouped_mm` needs strides that are multiples of 16 bytes, so an expert adapter's rank is padded to this multiple."""

_Lora = tuple[Tensor, Tensor, Tensor | float]
"""The matrices A and B, and the scale."""


class LoraLayers:
    """Converts each `nn.Linear` and each expert of a model's decoder layers, in place, to y = W x + B (scale * A x)."""

    def __init__(self, model: Any) -> None:
        self._model_type = model.config.model_type
        self._layers = {
            f"{prefix}.{name}": layer
            for prefix, decoder_layer in get_decoder_layers(model).items()
            for name, layer in decoder_layer.named_modules()
            if type(layer) is nn.Linear
        }
        self._experts = {name: module for name, module in get_expert_modules(model).items() if _supports_lora(module)}
        for layer in self._layers.values():
            layer.__class__ = _LoraLinear
        for experts in self._experts.values():
            experts.__class__ = _create_lora_experts_class(type(experts))  # type: ignore[arg-type]
        self.set_adapter(None)

    def get_weight_shapes(self, rank: int, targets: Collection[str] = (ALL_LINEAR,)) -> dict[str, tuple[int, ...]]:
        """Return the shape of each weight of an adapter by name. Raise UserError if a target matches no module.

        A is [rank, inputs] and B is [outputs, rank]. For experts, both have a leading expert dimension.
        """
        module_names = {name for target in targets for name in self._match_target(target)}
        shapes: dict[str, tuple[int, ...]] = {}
        for name, layer in self._layers.items():
            if name in module_names:
                shapes[f"{name}.lora_A.weight"] = rank, layer.in_features
                shapes[f"{name}.lora_B.weight"] = layer.out_features, rank
        for name, experts in self._experts.items():
            if name in module_names:
                for projection in EXPERT_PROJECTIONS:
                    expert_count, output_size, input_size = get_expert_weight(experts, projection).shape
                    shapes[f"{name}.{projection}.lora_A.weight"] = expert_count, rank, input_size
                    shapes[f"{name}.{projection}.lora_B.weight"] = expert_count, output_size, rank
        return shapes

    def set_adapter(self, weights: Mapping[str, Tensor] | None, scale: Tensor | float = 1.0) -> None:
        """Activate the adapter `weights`, or the base model if it is None.

        `scale` is one adapter's scale, or a [tokens, total rank] tensor that selects each token's adapter from stacked
        weights. The adapter stays active until the next call, because checkpointed layers rerun during backward.
        """

        def get_lora(name: str) -> _Lora | None:
            if not weights or f"{name}.lora_A.weight" not in weights:
                return None
            return weights[f"{name}.lora_A.weight"], weights[f"{name}.lora_B.weight"], scale

        for name, layer in self._layers.items():
            vars(layer)["lora"] = get_lora(name)
        for name, experts in self._experts.items():
            vars(experts)["loras"] = {projection: get_lora(f"{name}.{projection}") for projection in EXPERT_PROJECTIONS}

    def _match_target(self, target: str) -> list[str]:
        """Return the names of the modules that end in `target`, or those of all linear layers for `ALL_LINEAR`."""
        all_names = [*self._layers, *self._experts]
        if not all_names:
            raise UserError(
                f"A model with model_type={self._model_type} has no linear layers for a LoRA adapter. "
                "Use full fine-tuning instead."
            )
        names = [name for name in all_names if name.endswith(f".{target}")]
        if target == ALL_LINEAR:
            names = list(self._layers)
        if not names:
            choices = dict.fromkeys([ALL_LINEAR, *(name.rpartition(".")[2] for name in all_names)])
            hint = f" The experts' projections are all adapted by `{EXPERTS}`." if self._experts else ""
            raise UserError(
                f"lora_targets has {target}, but a model with model_type={self._model_type} has no such module. "
                f"Choose from {', '.join(choices)}.{hint}"
            )
        return names


def compute_adapter_shapes(model_directory: str | Path, spec: AdapterSpec) -> dict[str, tuple[int, ...]]:
    """Return `LoraLayers.get_weight_shapes` for the model in `model_directory`, without loading its weights."""
    return LoraLayers(create_meta_model(model_directory)).get_weight_shapes(spec.rank, spec.targets)


def count_adapter_parameters(model_directory: str, spec: AdapterSpec) -> int:
    """Return the number of parameters of the adapter `spec` on the model in `model_directory`."""
    return sum(map(math.prod, compute_adapter_shapes(model_directory, spec).values()))


def get_expert_weight(experts: Any, projection: str) -> Tensor:
    """Return a view of the weight of `projection` as [experts, outputs, inputs]. gpt-oss stores it transposed."""
    weight = getattr(experts, projection)
    return weight.mT if experts.is_transposed else weight


class _LoraLinear(nn.Linear):
    """A linear layer with an optional LoRA term.

    This is a subclass because `torch.compile` recompiles a decoder layer for every per-instance `forward`.
    """

    lora: _Lora | None

    def forward(self, input: Tensor) -> Tensor:
        output = functional.linear(input, self.weight, self.bias)
        if not self.lora:
            return output
        lora_a, lora_b, scale = self.lora
        return output + functional.linear(functional.linear(input, lora_a) * scale, lora_b)


class _LoraExperts(nn.Module):
    """Precedes one of transformers' experts classes among the bases, and adds an optional LoRA term to each expert.

    Adding B A to the weights instead, as PEFT does, would keep a second copy of every expert for the backward pass.
    """

    loras: dict[str, _Lora | None]
    down_proj: Tensor
    has_bias: bool
    _apply_gate: Any

    def forward(self, hidden_states: Tensor, expert_indices: Tensor, expert_weights: Tensor) -> Tensor:
        """Map `hidden_states` [tokens, hidden] through each token's experts [tokens, k], and sum with their weights."""
        if not self.loras["down_proj"]:
            return super().forward(hidden_states, expert_indices, expert_weights)
        sorted_experts, order = expert_indices.flatten().sort()
        token_indices = order // expert_indices.shape[1]
        expert_range = torch.arange(len(self.down_proj), device=order.device)
        group_ends = torch.searchsorted(sorted_experts, expert_range, right=True, out_int32=True)

        def project(projection: str, inputs: Tensor) -> Tensor:
            lora = self.loras[projection]
            assert lora
            lora_a, lora_b, scale = lora
            padding = -lora_a.shape[1] % GROUPED_MM_ALIGNMENT
            if isinstance(scale, Tensor):
                scale = functional.pad(scale[token_indices], (0, padding))
            lora_a = functional.pad(lora_a, (0, 0, 0, padding)).contiguous()
            lora_b = functional.pad(lora_b, (0, padding)).contiguous()
            low_rank_states = functional.grouped_mm(inputs, lora_a.mT, offs=group_ends) * scale
            outputs = functional.grouped_mm(inputs, get_expert_weight(self, projection).mT, offs=group_ends)
            outputs = outputs + functional.grouped_mm(low_rank_states, lora_b.mT, offs=group_ends)
            return outputs + getattr(self, f"{projection}_bias")[sorted_experts] if self.has_bias else outputs

        outputs = project("down_proj", self._apply_gate(project("gate_up_proj", hidden_states[token_indices])))
        outputs = outputs[order.argsort()].unflatten(0, expert_indices.shape)
        return (outputs * expert_weights[..., None]).sum(1).to(hidden_states.dtype)


@functools.cache
def _create_lora_experts_class(experts_class: type) -> type:
    return type(f"Lora{experts_class.__name__}", (_LoraExperts, experts_class), {})


def _supports_lora(experts: nn.Module) -> bool:
    """Return whether `experts` computes down_proj(gate(gate_up_proj(x))), in transformers' standard interface."""
    return getattr(experts, "has_gate", False) and not getattr(experts, "has_post_expert_norm", False)
