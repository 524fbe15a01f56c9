"""Multi-LoRA batching for the transformers engine."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from marl.models.lora import LoraLayers
from marl.models.peft_format import AdapterSpec, load_adapter_weights

BASE_MODEL_ID = -1
"""The adapter id of the model without an adapter. Ids are negative because they are roots of the prefix cache trie."""


class MultiLoraWeights:
    """The weights of all adapters, concatenated along the rank dimension.

    A batch that mixes adapters then needs as many operations as a batch with one: a per-token scale vector zeroes the
    ranks of all other adapters.
    """

    def __init__(self, model: Any, specs: Mapping[str, AdapterSpec]) -> None:
        rank_offsets = list(itertools.accumulate((spec.rank for spec in specs.values()), initial=0))
        total_rank = rank_offsets[-1]
        self._adapter_ids = {name: BASE_MODEL_ID - index for index, name in enumerate([None, *specs])}
        self._lora_layers = LoraLayers(model) if specs else None
        tensor_options = {"dtype": model.dtype, "device": model.device}
        adapter_shapes = {
            name: self._lora_layers.get_weight_shapes(total_rank, spec.targets) if self._lora_layers else {}
            for name, spec in specs.items()
        }
        # B is stored transposed. The rank is then the outer dimension of A and B, so each adapter is contiguous.
        self._stacked_weights = {
            name: torch.zeros(shape, **tensor_options)
            if "lora_A" in name
            else torch.zeros((*shape[:-2], shape[-1], shape[-2]), **tensor_options).mT
            for shapes in adapter_shapes.values()
            for name, shape in shapes.items()
        }
        self._rank_scales = torch.zeros(len(self._adapter_ids), total_rank, **tensor_options)
        self._weights_and_scales: dict[int, tuple[dict[str, Tensor] | None, float]] = {BASE_MODEL_ID: (None, 1.0)}
        for (name, spec), (start, end) in zip(specs.items(), itertools.pairwise(rank_offsets), strict=True):
            adapter_id = self._adapter_ids[name]
            weights = {
                key: self._stacked_weights[key].narrow(-1 if "lora_B" in key else -2, start, end - start)
                for key in adapter_shapes[name]
            }
            self._weights_and_scales[adapter_id] = weights, spec.scale
            self._rank_scales[adapter_id, start:end] = spec.scale
            if spec.folder:
                load_adapter_weights(spec.folder, weights)

    def get_adapter_id(self, adapter: str | None) -> int:
        """Return the negative id of `adapter`, or `BASE_MODEL_ID` for None."""
        return self._adapter_ids[adapter]

    def get_weights(self, adapter: str) -> dict[str, Tensor]:
        """Return writable views of the weights of `adapter`, by PEFT name."""
        weights, _ = self._weights_and_scales[self._adapter_ids[adapter]]
        return weights or {}

    def select_adapters(self, adapter_ids: Sequence[int]) -> None:
        """Set the adapter of each token of the next forward pass."""
        if not self._lora_layers:
            return
        if len(set(adapter_ids)) == 1:
            self._lora_layers.set_adapter(*self._weights_and_scales[adapter_ids[0]])
        else:
            self._lora_layers.set_adapter(self._stacked_weights, self._rank_scales[list(adapter_ids)])
