"""Modules that are trained on top of a frozen base model: LoRA policies and value models."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from learners.model.sharded_model import DeviceContext, ShardedModel, run_sharded_forward
from learners.packing import Pack
from marl.models.lora import LoraLayers
from marl.models.peft_format import AdapterSpec, load_adapter_weights

VALUE_HEAD_WIDTH = 256


class FrozenBaseModel:
    """One frozen copy of a model: the backbone of all of its adapters and critics, and the KL reference model."""

    def __init__(self, sharded_model: ShardedModel) -> None:
        self.sharded_model = sharded_model
        self._has_lora_layers = False

    @functools.cached_property
    def lora_layers(self) -> LoraLayers:
        """The model's LoRA layers, which are installed on first access."""
        self._has_lora_layers = True
        return LoraLayers(self.sharded_model.model)

    def predict(
        self, pack: Pack, lora_weights: dict[str, Tensor] | None = None, scale: float = 1.0, use_lm_head: bool = True
    ) -> tuple[Tensor, ...]:
        """Run `ShardedModel.predict` with the adapter `lora_weights`, or with no adapter if that is None."""
        if self._has_lora_layers:
            self.lora_layers.set_adapter(lora_weights, scale)
        return self.sharded_model.predict(pack, use_lm_head)


class _TrainableWeights(nn.Module):
    """Named weights in a separate FSDP unit, so that one learner's gradients and optimizer never affect another's."""

    def __init__(self, weights: Mapping[str, Tensor], device_context: DeviceContext) -> None:
        super().__init__()
        self._names = list(weights)
        self._weights = nn.ParameterList(weight.to(device_context.device) for weight in weights.values())
        device_context.shard_module(self, keep_gathered=True)

    def get_weights(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self._weights, strict=True))


class LoraPolicy(_TrainableWeights):
    """A policy that consists of a LoRA adapter on a frozen base model."""

    def __init__(
        self, base_model: FrozenBaseModel, lora: AdapterSpec, device_context: DeviceContext, seed: int
    ) -> None:
        weights = _initialize_weights(base_model.lora_layers.get_weight_shapes(lora.rank, lora.targets), seed)
        reference_weights = None
        if lora.folder:
            load_adapter_weights(lora.folder, weights)
            reference_weights = {
                name: weight.to(device_context.device, device_context.dtype, copy=True)
                for name, weight in weights.items()
            }
        super().__init__(weights, device_context)
        self._base_model = base_model
        self._scale = lora.scale
        self._reference_weights = reference_weights

    def forward(self, get_pack: Callable[[], Pack]) -> tuple[Tensor, ...]:
        return self._base_model.predict(get_pack(), self.get_weights(), self._scale)

    def predict(self, pack: Pack) -> tuple[Tensor, ...]:
        """Return the log-probability and the entropy of each target."""
        return run_sharded_forward(self, pack)

    def predict_reference(self, pack: Pack) -> tuple[Tensor, ...]:
        """Return `predict(pack)` for the adapter that the run started from, or for the base model if there is none."""
        return self._base_model.predict(pack, self._reference_weights, self._scale)


class ValueModel(_TrainableWeights):
    """A critic: a two-layer value head on a frozen base model, with an optional LoRA adapter."""

    def __init__(
        self, base_model: FrozenBaseModel, lora: AdapterSpec | None, device_context: DeviceContext, seed: int
    ) -> None:
        shapes = base_model.lora_layers.get_weight_shapes(lora.rank) if lora else {}
        hidden_size = base_model.sharded_model.dimensions.hidden_size
        # The last column of each matrix is its bias.
        shapes |= {"value_A": (VALUE_HEAD_WIDTH, hidden_size + 1), "value_B": (1, VALUE_HEAD_WIDTH + 1)}
        super().__init__(_initialize_weights(shapes, seed), device_context)
        self._base_model = base_model
        self._lora = lora

    def forward(self, get_pack: Callable[[], Pack]) -> tuple[Tensor, ...]:
        weights = self.get_weights()
        lora_weights = weights if self._lora else None
        scale = self._lora.scale if self._lora else 1.0
        hidden_states = self._base_model.predict(get_pack(), lora_weights, scale, use_lm_head=False)[0]
        hidden_states = functional.layer_norm(hidden_states.float(), hidden_states.shape[-1:])
        features = functional.gelu(_apply_affine(hidden_states, weights["value_A"]))
        return (_apply_affine(features, weights["value_B"]).sum(1),)

    def predict(self, pack: Pack) -> tuple[Tensor, ...]:
        """Return a tuple of one tensor: the value of the context before each target."""
        return run_sharded_forward(self, pack)


def _initialize_weights(shapes: Mapping[str, tuple[int, ...]], seed: int) -> dict[str, Tensor]:
    """Return random A matrices and zero B matrices, so that a new policy equals its base model and values are 0."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in shapes.items():
        bound = 0.0 if "_B" in name else shape[-1] ** -0.5
        weights[name] = torch.empty(shape).uniform_(-bound, bound, generator=generator)
    return weights


def _apply_affine(inputs: Tensor, weight: Tensor) -> Tensor:
    """Apply a float32 linear layer whose bias is the last column of `weight`."""
    return functional.linear(inputs, weight[:, :-1].float(), weight[:, -1].float())
