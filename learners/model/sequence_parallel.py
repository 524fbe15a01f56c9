"""Ulysses sequence parallelism (arXiv 2309.14509): S ranks share each pack.

Each rank computes every S-th token, which also spreads the targets evenly. Around each operation across tokens, an
all-to-all exchange gives a rank all T tokens of 1/S of the heads, so the operation itself runs unchanged on the tree.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd

from learners.model.tree_recurrence import TreeRecurrence
from marl.models.delta_rule import DeltaRuleInputs
from marl.models.loader import AttentionFunction, AttentionOptions, prepare_model
from marl.models.recurrent_layers import GatedDeltaLayer, ShortConvolutionLayer, get_recurrent_layers
from marl.models.structure import create_meta_model, get_layer_configs


@dataclass(frozen=True)
class SequenceGroup:
    """The `size` consecutive ranks that share each pack. The default is a rank that has whole packs to itself."""

    size: int = 1
    rank: int = 0
    """This rank's index within the group."""
    process_group: Any = None

    @classmethod
    def create(cls, size: int) -> Self:
        """Divide all ranks into groups of `size`, and return this rank's group. Every rank must call it."""
        if size == 1:
            return cls()
        process_group, _ = dist.new_subgroups(size)
        return cls(size, dist.get_rank(process_group), process_group)

    @property
    def local_tokens(self) -> slice:
        """This rank's tokens in a pack, whose length must be a multiple of `size`."""
        return slice(self.rank, None, self.size)

    def get_local_heads(self, head_count: int) -> slice:
        """Return the heads that `gather_tokens` gives this rank."""
        return slice(self.rank * head_count // self.size, (self.rank + 1) * head_count // self.size)

    def gather_tokens(self, tensor: Tensor) -> Tensor:
        """Exchange [T / S, heads, ...] for [T, heads / S, ...].

        Grouped key and value heads that S does not divide are first repeated, so a rank gets those of its queries.
        """
        repeats = self.size // math.gcd(self.size, tensor.shape[1])
        if repeats > 1:
            tensor = tensor.repeat_interleave(repeats, 1)
        return self._exchange(tensor.unflatten(1, (self.size, -1))).flatten(0, 1)

    def gather_heads(self, tensor: Tensor) -> Tensor:
        """Exchange [T, heads / S, ...] for [T / S, heads, ...], the inverse of `gather_tokens`."""
        return self._exchange(tensor.unflatten(0, (-1, self.size))).flatten(1, 2)

    def gather_rows(self, rows: Tensor, row_indices: Tensor, row_count: int) -> Tensor:
        """Return, on every rank, the tensor of `row_count` rows of which this rank has the `rows` at `row_indices`."""
        if self.size == 1:
            return rows
        padded_rows = rows.new_zeros(row_count, *rows.shape[1:]).index_copy(0, row_indices, rows)
        return _AllReduce.apply(padded_rows, self.process_group)

    def _exchange(self, tensor: Tensor) -> Tensor:
        """Send `tensor[:, r]` to each rank r, and return the tensor whose `[:, r]` came from rank r."""
        received = all_to_all_single_autograd(tensor.transpose(0, 1).contiguous(), None, None, self.process_group)
        return received.transpose(0, 1).clone(memory_format=torch.contiguous_format)


class SequenceParallelAttention:
    """An `AttentionFunction` for a rank's tokens, from one for the whole pack."""

    def __init__(self, attend: AttentionFunction, group: SequenceGroup) -> None:
        self._attend = attend
        self._group = group

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        group = self._group
        query, key, value = (
            group.gather_tokens(tensor[0].transpose(0, 1)).transpose(0, 1)[None] for tensor in (query, key, value)
        )
        window, scale, soft_cap, sinks = options
        if sinks is not None:
            sinks = sinks[group.get_local_heads(len(sinks))]
        output = self._attend(layer, query, key, value, AttentionOptions(window, scale, soft_cap, sinks))
        return group.gather_heads(output[0])[None]


class SequenceParallelRecurrence:
    """A `Recurrence` for a rank's tokens, from one for the whole pack. A convolution's channels count as heads."""

    def __init__(self, recurrence: TreeRecurrence, group: SequenceGroup) -> None:
        self._recurrence = recurrence
        self._group = group

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        group = self._group
        channels = group.get_local_heads(convolution.in_channels)
        return group.gather_heads(self._recurrence.convolve(convolution, group.gather_tokens(inputs), channels))

    def scan(self, layer: nn.Module, inputs: DeltaRuleInputs) -> Tensor:
        group = self._group
        inputs = DeltaRuleInputs(*(group.gather_tokens(tensor[0])[None] for tensor in inputs))
        return group.gather_heads(self._recurrence.scan(layer, inputs)[0])[None]


def find_incompatibility(model_directory: str, rank_count: int) -> str | None:
    """Return why `rank_count` ranks cannot share a pack of the model, and the fix. Return None if they can."""
    model = prepare_model(create_meta_model(model_directory))
    if not model.shares_prefixes:
        return "it has recurrent or sparse attention layers that need the whole sequence. Set it to 1"
    counts = [("attention heads", getattr(config, "num_attention_heads", 0)) for config in get_layer_configs(model)]
    for module in get_recurrent_layers(model):
        layer: Any = module  # Its sizes are attributes of transformers' class.
        if isinstance(module, GatedDeltaLayer):
            counts += [("linear attention value heads", layer.num_v_heads), ("convolution channels", layer.conv_dim)]
        elif isinstance(module, ShortConvolutionLayer):
            counts.append(("convolution channels", layer.conv.in_channels))
        else:
            return f"its {type(module).__bases__[-1].__name__} layers need the whole sequence. Set it to 1"
    for name, count in counts:
        if count % rank_count:
            common_divisor = math.gcd(*(count for _, count in counts))
            return f"its {count} {name} cannot be divided among {rank_count} ranks. Use a divisor of {common_divisor}"
    return None


class _AllReduce(torch.autograd.Function):
    """The sum over the ranks of a process group. Its gradient is the sum of the ranks' gradients."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, process_group: Any) -> Tensor:
        context.process_group = process_group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=process_group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, context.process_group), None
