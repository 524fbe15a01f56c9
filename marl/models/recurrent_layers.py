"""Runs the recurrent and convolutional layers of transformers models on a prefix tree.

The stock layers treat the previous row of their input as a token's predecessor. These subclasses keep their weights,
and delegate every operation across tokens to a `Recurrence`, which knows the true predecessors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from marl.models.delta_rule import DeltaRuleInputs


class Recurrence(Protocol):
    """The operations across the T tokens of one forward pass."""

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        """Apply a causal depthwise `convolution` to `inputs` [T, channels], and return the same shape."""

    def scan(self, layer: nn.Module, inputs: DeltaRuleInputs) -> Tensor:
        """Return the gated delta rule's outputs [1, T, value heads, value dim]."""


class RecurrentLayer(nn.Module):
    """The base class of the converted layers."""

    recurrence: Any
    """The `Recurrence` of the current forward pass."""


class GatedDeltaLayer(RecurrentLayer):
    """Qwen3.5's linear attention: projections, a short convolution, the gated delta rule and a gated norm."""

    def forward(self: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        token_count = hidden_states.shape[1]
        features, gate, beta_logits, decay_logits = self._project_inputs(hidden_states)
        features = ACT2FN[self.activation](self.recurrence.convolve(self.conv1d, features[0]))
        query, key, value = features.split([self.key_dim, self.key_dim, self.value_dim], -1)
        inputs = DeltaRuleInputs(
            query=query.reshape(1, token_count, -1, self.head_k_dim),
            key=key.reshape(1, token_count, -1, self.head_k_dim),
            value=value.reshape(1, token_count, -1, self.head_v_dim),
            log_decay=-self.A_log.float().exp() * softplus(decay_logits.float() + self.dt_bias),
            beta=beta_logits.sigmoid(),
        )
        outputs = self.recurrence.scan(self, inputs)
        outputs = self.norm(outputs.reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        return self.out_proj(outputs.reshape(1, token_count, -1))

    def _project_inputs(self: Any, hidden_states: Tensor) -> tuple[Tensor, ...]:
        """Return the concatenated query, key and value, the output gate, and the logits of beta and of the decay."""
        projections = (self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        return tuple(projection(hidden_states) for projection in projections)


class InterleavedGatedDeltaLayer(GatedDeltaLayer):
    """Qwen3-Next's linear attention, whose two fused projections are interleaved by key head."""

    def _project_inputs(self: Any, hidden_states: Tensor) -> tuple[Tensor, ...]:
        query, key, value, *gates = self.fix_query_key_value_ordering(
            self.in_proj_qkvz(hidden_states), self.in_proj_ba(hidden_states)
        )
        return torch.cat([tensor.flatten(2) for tensor in (query, key, value)], -1), *gates


class ShortConvolutionLayer(RecurrentLayer):
    """LFM2's gated short convolution."""

    def forward(self: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        input_gate, output_gate, values = self.in_proj(hidden_states).chunk(3, -1)
        return self.out_proj(output_gate * self.recurrence.convolve(self.conv, (input_gate * values)[0]))


class PathwiseLayer(RecurrentLayer):
    """Any other causal layer, such as Mamba's. Its stock forward runs once for each root-to-leaf path of the tree.

    It needs a recurrence with `map_paths`, which only the learner has.
    """

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return self.recurrence.map_paths(super().forward, hidden_states)


LAYER_CLASSES: dict[str, type[RecurrentLayer]] = {
    "Qwen3_5GatedDeltaNet": GatedDeltaLayer,
    "Qwen3_5MoeGatedDeltaNet": GatedDeltaLayer,
    "Qwen3NextGatedDeltaNet": InterleavedGatedDeltaLayer,
    "Lfm2ShortConv": ShortConvolutionLayer,
    "Lfm2MoeShortConv": ShortConvolutionLayer,
    "Lfm3ShortConv": ShortConvolutionLayer,
    "BambaMixer": PathwiseLayer,
    "FalconH1Mixer": PathwiseLayer,
    "FalconMambaMixer": PathwiseLayer,
    "GraniteMoeHybridMambaLayer": PathwiseLayer,
    "JambaMambaMixer": PathwiseLayer,
    "KimiLinearDeltaAttention": PathwiseLayer,
    "Mamba2Mixer": PathwiseLayer,
    "MambaMixer": PathwiseLayer,
    "NemotronHMamba2Mixer": PathwiseLayer,
    "OlmoHybridGatedDeltaNet": PathwiseLayer,
}
"""The implementation for each transformers class. The model's other layers must support a prefix tree too."""


def find_convertible_layers(model: nn.Module) -> dict[nn.Module, type[RecurrentLayer]]:
    """Return the stock layers of `model` that are in `LAYER_CLASSES`, each with its implementation."""
    names = {module: type(module).__name__ for module in model.modules()}
    return {module: LAYER_CLASSES[name] for module, name in names.items() if name in LAYER_CLASSES}


def convert_layers(model: nn.Module) -> None:
    """Make each convertible layer of `model` an instance of its implementation, in place."""
    for layer, implementation in find_convertible_layers(model).items():
        layer.__class__ = _create_subclass(implementation, type(layer))  # type: ignore[arg-type]


def get_recurrent_layers(model: nn.Module) -> list[RecurrentLayer]:
    """Return the converted layers of `model`."""
    return [module for module in model.modules() if isinstance(module, RecurrentLayer)]


def set_recurrence(layers: Sequence[RecurrentLayer], recurrence: Recurrence) -> None:
    """Set the recurrence of `layers`. It stays set until the next call, because checkpointed layers rerun in backward.

    It is not an argument of the model's forward, because not every decoder layer passes its keyword arguments on.
    """
    for layer in layers:
        vars(layer)["recurrence"] = recurrence


def apply_convolution(
    convolution: nn.Conv1d, get_inputs: Callable[[int], Tensor], channels: slice = slice(None)
) -> Tensor:
    """Return the output [T, channels] of a causal depthwise `convolution`, in float32.

    `get_inputs(distance)` returns the input [T, channels] of the token `distance` positions before each token.
    The inputs and the output cover only the convolution's `channels`.
    """
    *earlier_taps, last_tap = convolution.weight[channels, 0].float().T.contiguous().unbind()
    outputs = get_inputs(0) * last_tap
    for distance, tap in enumerate(reversed(earlier_taps), start=1):
        outputs = torch.addcmul(outputs, get_inputs(distance), tap)
    return outputs if convolution.bias is None else outputs + convolution.bias[channels]


@functools.cache
def _create_subclass(implementation: type[RecurrentLayer], stock_class: type[nn.Module]) -> type[nn.Module]:
    """Return one class for all layers of a kind, because `torch.compile` recompiles for each new class."""
    return type(f"Tree{stock_class.__name__}", (implementation, stock_class), {})
