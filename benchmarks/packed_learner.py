"""A standard learner, as a baseline: FSDP2, packed sequences, and variable-length FlashAttention."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import cross_entropy
from transformers import AttentionInterface, AutoModelForCausalLM

from benchmarks.harness import DTYPE, GPU
from benchmarks.varlen_attention import compute_packed_attention
from marl.records import Sample
from marl.workflows.bin_packing import pack_first_fit_decreasing

DEVICE = "cuda" if GPU else "cpu"


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
    return compute_packed_attention(query, key, value, options["bounds"], max(options["lengths"]), options["scaling"])


AttentionInterface.register("packed", attend)


class PackedLearner:
    """Trains on packed sequences. By default it computes logits at every position and recomputes every layer.

    With `lean` it recomputes nothing and avoids full logits: by Liger's kernels on a GPU, and by computing logits only
    at trained positions on a CPU.
    """

    def __init__(self, directory: str, pack_tokens: int, lean: bool) -> None:
        self._pack_tokens = pack_tokens
        self._lean = lean
        self.model = AutoModelForCausalLM.from_pretrained(
            directory, dtype=torch.float32, attn_implementation="packed"
        ).train()
        if not lean:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        elif GPU:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(self.model)
        precision = MixedPrecisionPolicy(getattr(torch, DTYPE), reduce_dtype=torch.float32)
        mesh = init_device_mesh(DEVICE, (1,))
        for module in [*self.model.model.layers, self.model]:
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=False)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)

    def train_step(self, samples: Sequence[Sample]) -> None:
        for indices in pack_first_fit_decreasing([len(sample.tokens) for sample in samples], self._pack_tokens):
            self._compute_loss([samples[index] for index in indices]).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _compute_loss(self, samples: list[Sample]) -> Tensor:
        def concatenate(arrays: Any) -> Tensor:
            values = torch.from_numpy(np.concatenate(list(arrays))).to(DEVICE)
            return values if values.is_floating_point() else values.long()

        lengths = [len(sample.tokens) for sample in samples]
        starts = [0, *itertools.accumulate(lengths)]
        tokens = concatenate(sample.tokens for sample in samples)
        targets = concatenate(start + sample.targets for start, sample in zip(starts, samples, strict=False))
        inputs = {
            "input_ids": tokens[None],
            "position_ids": concatenate(map(np.arange, lengths))[None],
            "use_cache": False,
        }
        inputs |= {"lengths": lengths, "bounds": torch.tensor(starts, dtype=torch.int32, device=DEVICE)}
        if self._lean and GPU:  # Liger's fused loss has no weights, which makes it no slower
            return self.model(
                **inputs, labels=torch.full_like(tokens, -100).index_copy(0, targets, tokens[targets])[None]
            ).loss
        if self._lean:
            logits = self.model(**inputs, logits_to_keep=targets - 1).logits[0]
        else:
            logits = self.model(**inputs).logits[0, targets - 1]
        weights = concatenate(sample.weights * sample.advantages for sample in samples)
        return cross_entropy(logits.float(), tokens[targets], reduction="none") @ weights.float()
