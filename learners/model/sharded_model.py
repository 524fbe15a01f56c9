"""A causal language model that is sharded with FSDP2 and runs on packs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from learners.model.attention import (
    TILE_SIZE,
    FlashAttention,
    FlexAttention,
    PrefixTree,
    SdpaAttention,
    select_flash_kernel,
    supports_flash_attention,
)
from learners.model.cpu_layers import install_cpu_layers
from learners.model.lm_head import ChunkedLmHead
from learners.model.memory_estimate import (
    count_recomputed_layers,
    estimate_recurrent_bytes,
    should_keep_weights_gathered,
)
from learners.model.padded_lengths import PaddedLengthSelector
from learners.model.routing_replay import RoutingReplay
from learners.model.sequence_parallel import SequenceGroup, SequenceParallelAttention, SequenceParallelRecurrence
from learners.model.shard_loader import ShardLoader
from learners.model.tree_recurrence import TreeRecurrence
from learners.packing import Pack
from marl.models.delta_rule import scan_sequences, select_delta_rule_kernel
from marl.models.dimensions import ModelDimensions
from marl.models.loader import (
    AttentionFunction,
    get_decoder_layers,
    get_sliding_windows,
    prepare_model,
)
from marl.models.recurrent_layers import get_recurrent_layers, set_recurrence

RECOMPILE_LIMIT = 256
"""Covers shapes x windows x kernels x grad modes. Beyond the limit, PyTorch runs a layer eagerly, and FlexAttention
then materializes the full score matrix."""


@dataclass(frozen=True)
class DeviceContext:
    """A rank's device mesh, compute dtype and memory budget."""

    mesh: DeviceMesh
    device: torch.device
    dtype: torch.dtype
    memory_bytes: int
    """The total memory that this rank may use."""
    activation_budget_bytes: int
    """The part of `memory_bytes` that remains for activations."""
    pack_tokens: int
    """The capacity of a pack."""
    sequence_group: SequenceGroup = field(default_factory=SequenceGroup)

    @property
    def uses_compilation(self) -> bool:
        return self.device.type == "cuda"

    def shard_module(self, module: nn.Module, keep_gathered: bool) -> None:
        """Apply FSDP to `module`. With `keep_gathered`, its weights are not resharded between forward and backward."""
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        fully_shard(module, mesh=self.mesh, mp_policy=precision, reshard_after_forward=not keep_gathered)


class ShardedModel(nn.Module):
    """A fully fine-tuned policy or a frozen base model.

    It computes in `device_context.dtype`. A trainable model keeps float32 master weights.
    """

    def __init__(
        self, model_directory: str, device_context: DeviceContext, trainable: bool, trains_entropy: bool = False
    ) -> None:
        super().__init__()
        storage_dtype = torch.float32 if trainable else device_context.dtype
        loader = ShardLoader(model_directory, device_context.dtype, storage_dtype)
        self.model = prepare_model(loader.model).requires_grad_(trainable)
        self.dimensions = ModelDimensions.from_pretrained(model_directory)
        self._device_context = device_context
        self.is_compiled = device_context.uses_compilation and self.model.shares_prefixes
        self._runs_compiled = False
        """Whether the current pack runs on the compiled layers. It stays set for the pack's backward pass."""
        self._padded_lengths = PaddedLengthSelector(
            device_context.pack_tokens,
            device_context.sequence_group.size,
            self.dimensions.compute_training_flops(token_count=1, attention_pair_count=0, target_count=0),
        )
        self._lm_head = ChunkedLmHead(self.model, self.is_compiled, trains_entropy)
        self._eager_lm_head = ChunkedLmHead(self.model, False, trains_entropy)
        self._sliding_windows = get_sliding_windows(self.model)
        self._recurrent_layers = get_recurrent_layers(self.model)
        self._routing_replay = RoutingReplay(self.model)
        if device_context.dtype == torch.float32 and not device_context.uses_compilation:
            install_cpu_layers(self.model)
        self._recomputed_layer_count = 0
        self._flash_kernel = None
        if (
            self.is_compiled
            and device_context.dtype == torch.bfloat16
            and supports_flash_attention(self.model.get_decoder())
        ):
            head_count = self.model.config.get_text_config().num_attention_heads
            self._flash_kernel = select_flash_kernel(self.dimensions, head_count, device_context.device)
        self._wrap_layers()
        if trainable or device_context.mesh.size() > 1:  # Otherwise FSDP would only copy every weight in every pass.
            self._shard_layers(trainable)
        loader.load_shards(device_context.device)
        self.to(device_context.device)  # This moves the buffers, and makes FSDP adopt and pad the new shards.

    def forward(self, get_pack: Callable[[], Pack], use_lm_head: bool) -> tuple[Tensor, ...]:
        """Implement `predict`. Call this only through `run_sharded_forward`."""
        pack = get_pack()
        group = self._device_context.sequence_group
        # A parity check or a padding pack is too small to be worth a compilation, or padding to a compiled length.
        self._runs_compiled = self.is_compiled and (len(pack.tokens) > TILE_SIZE or bool(pack.loss_weights.any()))
        hidden_states = self._run_decoder(pack)
        local_predictions = np.flatnonzero(pack.hidden_state_indices % group.size == group.rank)
        hidden_states = hidden_states[self._to_index_tensor(pack.hidden_state_indices[local_predictions] // group.size)]
        outputs: tuple[Tensor, ...] = (hidden_states,)
        if use_lm_head:
            tokens = self._to_index_tensor(pack.predicted_tokens[local_predictions])
            temperatures = torch.tensor(pack.temperatures[local_predictions], device=tokens.device)
            lm_head = self._lm_head if self._runs_compiled else self._eager_lm_head
            outputs = lm_head(hidden_states, tokens, temperatures)
        row_indices = self._to_index_tensor(local_predictions)
        prediction_indices = self._to_index_tensor(pack.prediction_indices)
        prediction_count = len(pack.predicted_tokens)
        return tuple(group.gather_rows(output, row_indices, prediction_count)[prediction_indices] for output in outputs)

    def predict(self, pack: Pack, use_lm_head: bool = True) -> tuple[Tensor, ...]:
        """Return (log-probabilities, entropies), each with one element per target token of `pack`.

        If `use_lm_head` is false, return (hidden states,): the LM head's input [targets, hidden size] for each target.
        """
        return run_sharded_forward(self, pack, use_lm_head)

    def _run_decoder(self, pack: Pack) -> Tensor:
        """Return the final hidden states of this rank's tokens of `pack`, followed by those of any padding."""
        context = self._device_context
        group = context.sequence_group
        length = group.size * math.ceil(len(pack.tokens) / group.size)
        if self._runs_compiled:
            torch._dynamo.config.recompile_limit = RECOMPILE_LIMIT  # Set here because the setting is thread-local.
            length = self._padded_lengths.select_length(length)
        tree = PrefixTree(pack.positions, pack.subtree_end).pad_to_length(length)
        self._routing_replay.set_routed_experts(pack.routed_experts, length, context.device, group.local_tokens)
        recurrent_bytes = self._prepare_recurrent_layers(tree) if self._recurrent_layers else 0
        self._recomputed_layer_count = count_recomputed_layers(
            self.dimensions,
            length // group.size,
            context.activation_budget_bytes,
            context.dtype.itemsize,
            self._runs_compiled,
            recurrent_bytes,
        )

        padded_tokens = np.pad(pack.tokens, (0, length - len(pack.tokens)))
        inputs: dict[str, Any] = {"input_ids": self._to_index_tensor(padded_tokens[group.local_tokens])[None]}
        if self.model.shares_prefixes:
            inputs["position_ids"] = self._to_index_tensor(tree.positions[group.local_tokens])[None]
            attend = self._create_attention(pack, tree)
            inputs["attend"] = SequenceParallelAttention(attend, group) if group.size > 1 else attend
        return self.model.base_model(**inputs, use_cache=False)[0][0]

    def _create_attention(self, pack: Pack, tree: PrefixTree) -> AttentionFunction:
        """Return the fastest attention implementation that supports `pack` on this device."""
        device = self._device_context.device
        if not self._runs_compiled:
            return SdpaAttention(tree, device)
        if self._flash_kernel and not pack.has_branches:
            return FlashAttention(tree, device, self._flash_kernel)
        return FlexAttention(tree, device, self._sliding_windows)

    def _prepare_recurrent_layers(self, tree: PrefixTree) -> int:
        """Set the recurrent layers up for `tree`, and return the bytes that they will store for the backward pass."""
        context = self._device_context
        kernel = select_delta_rule_kernel(context.device)
        recurrence = TreeRecurrence(tree, context.device, kernel)
        group = context.sequence_group
        local_recurrence = SequenceParallelRecurrence(recurrence, group) if group.size > 1 else recurrence
        set_recurrence(self._recurrent_layers, local_recurrence)
        is_fused = kernel is not scan_sequences
        group_bytes = estimate_recurrent_bytes(
            self._recurrent_layers, len(tree.positions), recurrence.segment_count, context.dtype.itemsize, is_fused
        )
        return group_bytes // group.size

    def _to_index_tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device_context.device)

    def _wrap_layers(self) -> None:
        """Make each decoder layer run through `_run_layer`."""
        for index, layer in enumerate(get_decoder_layers(self.model).values()):
            compiled_forward = torch.compile(layer.forward, dynamic=False) if self.is_compiled else None
            vars(layer)["forward"] = functools.partial(self._run_layer, index, layer.forward, compiled_forward)

    def _shard_layers(self, trainable: bool) -> None:
        """Shard each decoder layer, and then the remaining weights."""
        context = self._device_context
        is_gathering_cheap = context.mesh.size() == 1 and not context.uses_compilation  # One CPU rank only copies.
        keep_gathered = (
            trainable
            and not is_gathering_cheap
            and should_keep_weights_gathered(self.dimensions, context.memory_bytes, context.dtype.itemsize)
        )
        for layer in get_decoder_layers(self.model).values():
            context.shard_module(layer, keep_gathered)
        context.shard_module(self, keep_gathered=True)

    def _run_layer(self, index: int, eager_forward: Any, compiled_forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Run decoder layer `index`, with activation checkpointing if the current pack requires it."""
        forward = compiled_forward if self._runs_compiled else eager_forward
        if index < self._recomputed_layer_count and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)


def run_sharded_forward(root: nn.Module, pack: Pack, *args: Any) -> tuple[Tensor, ...]:
    """Call the FSDP root module `root` on `pack`, and reshard its weights if no backward pass will follow."""
    # The pack is wrapped in a function, because FSDP would traverse a dataclass argument in search of tensors.
    outputs = root(lambda: pack, *args)
    if not outputs[0].requires_grad:
        for module in root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
    return outputs
