"""The state that all learners on one FSDP rank share."""

from collections.abc import Sequence

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from learners.messages import LearnerSpec
from learners.model.adapter import FrozenBaseModel
from learners.model.memory_estimate import TRAINING_BYTES_PER_PARAMETER, estimate_resident_bytes
from learners.model.sequence_parallel import SequenceGroup
from learners.model.sharded_model import DeviceContext, ShardedModel
from learners.peak_flops import get_peak_flops
from marl.errors import UserError
from marl.models.dimensions import ModelDimensions
from marl.models.lora import count_adapter_parameters

CPU_MEMORY_FRACTION = 0.7
"""The fraction of the node's RAM that all ranks together plan for when they train on CPUs."""


class RankContext:
    """A rank's device, its memory budget, and one frozen copy of each base model.

    The default process group must be initialized first.
    """

    def __init__(self, specs: Sequence[LearnerSpec]) -> None:
        self.device_context = _create_device_context(specs)
        trains_entropy = any(spec.train.entropy for spec in specs)
        model_directories = dict.fromkeys(spec.model for spec in specs if spec.needs_base_model)
        self.base_models = {
            directory: FrozenBaseModel(
                ShardedModel(directory, self.device_context, trainable=False, trains_entropy=trains_entropy)
            )
            for directory in model_directories
        }

    def measure_peak_flops(self) -> float:
        """Return the denominator of MFU on this rank."""
        return get_peak_flops(self.device_context.device, self.device_context.dtype)


def estimate_required_bytes(specs: Sequence[LearnerSpec], memory_bytes: int, rank_count: int) -> int:
    """Return the bytes that each rank needs for `specs`, excluding activations, if it has `memory_bytes` in total."""
    models = [(ModelDimensions.from_pretrained(spec.model), True) for spec in specs if spec.trains_full_model]
    frozen_directories = {spec.model for spec in specs if spec.needs_base_model}
    models += [(ModelDimensions.from_pretrained(directory), False) for directory in frozen_directories]
    itemsize = getattr(torch, specs[0].dtype).itemsize
    # An adapter of the experts has hundreds of millions of parameters. It is gathered whole, as is its gradient.
    adapter_parameter_count = sum(count_adapter_parameters(spec.model, spec.adapter) for spec in specs if spec.adapter)
    adapter_bytes = adapter_parameter_count * ((TRAINING_BYTES_PER_PARAMETER + itemsize) // rank_count + 2 * itemsize)
    return estimate_resident_bytes(models, memory_bytes, rank_count, itemsize) + adapter_bytes


def _create_device_context(specs: Sequence[LearnerSpec]) -> DeviceContext:
    """Return this rank's device and memory budget. Raise UserError if `specs` do not fit in its GPU memory."""
    rank_count = dist.get_world_size()
    spec = specs[0]  # All specs have the same memory fraction, dtype, pack size and sequence parallelism.
    if spec.memory_fraction:
        device = torch.device("cuda", torch.cuda.current_device())
        memory_bytes = int(spec.memory_fraction * torch.cuda.get_device_properties(device).total_memory)
    else:
        device = torch.device("cpu")
        memory_bytes = int(CPU_MEMORY_FRACTION * psutil.virtual_memory().total) // rank_count
    required_bytes = estimate_required_bytes(specs, memory_bytes, rank_count)
    if spec.memory_fraction and required_bytes >= memory_bytes:
        raise UserError(
            f"Training needs more than {required_bytes / 2**30:.0f} GiB of GPU memory on each of {rank_count} learner "
            f"ranks, but each has {memory_bytes / 2**30:.0f} GiB. Add GPUs and raise learner.ranks, or train LoRA "
            "adapters."
        )
    return DeviceContext(
        mesh=init_device_mesh(device.type, (rank_count,)),
        device=device,
        dtype=getattr(torch, spec.dtype),
        memory_bytes=memory_bytes,
        activation_budget_bytes=memory_bytes - required_bytes,
        pack_tokens=spec.pack_tokens,
        sequence_group=SequenceGroup.create(spec.sequence_parallel),
    )
