"""Counts the learner's peak memory under each GPU recipe on fake tensors, against its fraction of the GPU.

It runs the real learner (FSDP2, compiled layers, FlexAttention, activation recomputation) without computing anything.
"""

import contextlib
import functools
import gc
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves
from transformers import Qwen3Config

from benchmarks import workloads
from benchmarks.harness import Row, create_temporary_directory, parse_arguments, print_report
from cluster.planning.placement import GpuMemory, compute_placement
from learners.learner import Learner
from learners.messages import DEFAULT_PACK_TOKENS, LearnerSpec
from learners.model.shard_loader import ShardLoader
from learners.model.sharded_model import DeviceContext, ShardedModel
from learners.packing import build_packs
from learners.rank_context import estimate_required_bytes
from marl.config import load_config
from marl.models.dimensions import ModelDimensions
from marl.models.lora import count_adapter_parameters
from marl.models.peft_format import AdapterSpec

GIB = 2**30
H100_BYTES = 81559 << 20
RTX_4090_BYTES = 24564 << 20
MIN_TRACKED_BYTES = 1 << 20


@dataclass(frozen=True)
class Case:
    """A recipe on GPUs of one size."""

    recipe: str
    shape: dict[str, int]
    gpu_bytes: int
    is_time_shared: bool


CASES = [
    Case("mars-qwen3-0.6b", workloads.QWEN3_0_6B, RTX_4090_BYTES, is_time_shared=True),
    Case("mars-qwen3-4b-lora", workloads.QWEN3_4B, RTX_4090_BYTES, is_time_shared=True),
    Case("mars-qwen3-1.7b", workloads.QWEN3_1_7B, H100_BYTES, is_time_shared=True),
    Case("mars-qwen3-1.7b", workloads.QWEN3_1_7B, H100_BYTES, is_time_shared=False),
    Case("mars-qwen3-8b", workloads.QWEN3_8B, H100_BYTES, is_time_shared=True),
    Case("mars-qwen3-8b", workloads.QWEN3_8B, H100_BYTES, is_time_shared=False),
]


class MemoryTracker:
    """Records the peak total size of the live storages. FSDP frees a storage by resizing it, which is seen too."""

    def __init__(self) -> None:
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        # Not a subclass: FlexAttention registers its fake implementation for exactly FakeTensorMode.
        self.mode.dispatch = self._dispatch
        self.peak_bytes = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def _dispatch(self, *arguments: Any, **keywords: Any) -> Any:
        result = FakeTensorMode.dispatch(self.mode, *arguments, **keywords)
        for leaf in tree_leaves(result):
            if isinstance(leaf, FakeTensor) and leaf.untyped_storage().nbytes() >= MIN_TRACKED_BYTES:
                self._storages.add(leaf.untyped_storage())
                self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._storages))
        return result


@contextlib.contextmanager
def simulate_gpu_rank(spec: LearnerSpec, rank_count: int, memory: int) -> Iterator[None]:
    """Make `Learner` take its GPU code path, as rank 0 of `rank_count`, on weights that are never loaded."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=rank_count)
    activation_budget = memory - estimate_required_bytes([spec], memory, rank_count)
    mesh = init_device_mesh("cpu", (rank_count,))
    device_context = DeviceContext(
        mesh, torch.device("cpu"), torch.bfloat16, memory, activation_budget, spec.pack_tokens
    )
    try:
        with (
            mock.patch("learners.rank_context._create_device_context", return_value=device_context),
            mock.patch("learners.model.sharded_model.select_flash_kernel", return_value=None),
            mock.patch.object(DeviceContext, "uses_compilation", True),
            mock.patch.object(
                ModelDimensions, "from_pretrained", return_value=ModelDimensions.from_pretrained(spec.model)
            ),
            mock.patch.object(ShardLoader, "_read_checkpoint"),
            # One rank leaves a frozen model unsharded, and `Module.to` fails on plain fake parameters.
            mock.patch.object(ShardedModel, "to") if spec.adapter else contextlib.nullcontext(),
            mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),
            # This backend saves the activations that Inductor would, and generates no kernels.
            mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager_decomp_partition")),
        ):
            yield
    finally:
        dist.destroy_process_group()


def measure_case(case: Case, shape: dict[str, int], directory: Path) -> Row:
    """Accumulate gradients over two of the recipe's largest packs, with every sample's reply at its cap."""
    config = load_config(case.recipe)
    gpu_memory = GpuMemory(case.gpu_bytes)
    ranks = compute_placement(config, config.cluster.gpus or 1, True, True, gpu_memory, case.is_time_shared).ranks
    allowed_bytes = int(ranks[0].memory_fraction * case.gpu_bytes)
    Qwen3Config(**shape, head_dim=128, tie_word_embeddings=shape != workloads.QWEN3_8B).save_pretrained(directory)
    lora_rank = config.get_policy("system2").lora
    adapter = AdapterSpec(lora_rank, 2 * lora_rank) if lora_rank else None
    spec = LearnerSpec(
        str(directory),
        "bfloat16",
        config.train,
        ("agent",),
        DEFAULT_PACK_TOKENS[True],
        ranks[0].memory_fraction,
        adapter,
    )
    role = config.roles["system2"]
    pack_tokens = max(spec.pack_tokens, 3 * role.max_context // 2)
    sample_count = max(2, pack_tokens // role.max_context + 1)
    reply_tokens = pack_tokens // sample_count * role.max_tokens // role.max_context
    prompt_tokens = pack_tokens // sample_count - reply_tokens
    samples = workloads.generate_samples(sample_count, (prompt_tokens,) * 2, (reply_tokens,) * 2)
    ((pack,),) = build_packs(samples, spec.roles, pack_tokens)
    if adapter:
        trained_count = count_adapter_parameters(spec.model, adapter)
    else:
        trained_count = ModelDimensions.from_pretrained(spec.model).parameter_count
    published_bytes = trained_count * torch.bfloat16.itemsize / len(ranks)
    tracker = MemoryTracker()
    with simulate_gpu_rank(spec, len(ranks), allowed_bytes), tracker.mode:
        learner = Learner(spec)
        gc.collect()
        tracker.peak_bytes = 0
        for _ in range(2):
            learner.accumulate_gradients(pack)
    return {
        "recipe": case.recipe,
        "GPU_GiB": round(case.gpu_bytes / GIB),
        "mode": "time-shared" if case.is_time_shared else "split",
        "ranks": len(ranks),
        "pack_tokens": len(pack.tokens),
        "recomputed_layers": learner.sharded_model._recomputed_layer_count,
        "peak_GiB": (tracker.peak_bytes + published_bytes) / GIB,
        "allowed_GiB": allowed_bytes / GIB,
    }


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=1, only="a regular expression for the recipes to run")
    with create_temporary_directory() as directory:
        rows = [
            measure_case(case, workloads.TINY if arguments.smoke else case.shape, directory / case.recipe)
            for case in CASES
            if re.search(arguments.only or "", case.recipe)
        ]
    print_report("Peak memory of one learner rank, on fake tensors", rows, arguments.json, speedup=None)


if __name__ == "__main__":
    main()
