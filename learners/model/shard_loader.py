"""Loads a model that is built and sharded on the meta device, so that no rank ever holds all of its weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from marl.errors import UserError
from marl.models.checkpoint_reader import CheckpointReader
from marl.models.structure import create_meta_model, get_text_parameters


class ShardLoader:
    """Creates `model` with parameters on the meta device. Shard it, and then call `load_shards`.

    The model computes in `compute_dtype`, and its parameters have `storage_dtype`.
    """

    def __init__(self, model_directory: str, compute_dtype: torch.dtype, storage_dtype: torch.dtype) -> None:
        self.model = create_meta_model(model_directory, dtype=compute_dtype)
        self._model_directory = model_directory
        self._reader = CheckpointReader(model_directory, self.model)
        self._untie_different_weights()
        _initialize_buffers(self.model)
        for parameter in self.model.parameters():
            parameter.data = parameter.data.to(storage_dtype)

    def load_shards(self, device: torch.device) -> None:
        """Allocate this rank's shard of each parameter on `device`, and read it and the buffers from the checkpoint."""
        _allocate_parameters(self.model, device)
        self._read_checkpoint()

    @torch.no_grad()
    def _read_checkpoint(self) -> None:
        """Fill the model's tensors. Raise UserError if a text parameter is missing, or a tensor has another shape."""
        targets = self.model.state_dict(keep_vars=True)
        loaded_tensors = set()
        for source_name in self._reader.sources:
            if source_name not in targets or targets[source_name] in loaded_tensors:
                continue
            for name, tensor in self._reader.read_tensors(source_name).items():
                if tensor.shape != targets[name].shape:
                    shapes = f"{list(tensor.shape)} instead of {list(targets[name].shape)}"
                    raise self._build_mismatch_error(f"{name} has the shape {shapes}")
                _copy_local_rows(targets[name], tensor)
                loaded_tensors.add(targets[name])
        for name, parameter in get_text_parameters(self.model).items():
            if parameter not in loaded_tensors:
                raise self._build_mismatch_error(f"{name} is missing")

    def _untie_different_weights(self) -> None:
        """Untie weights that the config ties but the checkpoint stores with different values, as transformers does."""
        for name, source_name in self.model.all_tied_weights_keys.items():
            if {name, source_name} <= self._reader.sources.keys():
                tensors = self._reader.read_tensors(name) | self._reader.read_tensors(source_name)
                if not torch.equal(tensors[name], tensors[source_name]):
                    _set_tensor(self.model, name, nn.Parameter(torch.empty_like(self.model.get_parameter(name))))

    def _build_mismatch_error(self, cause: str) -> UserError:
        return UserError(
            f"The weights of the model {self._model_directory} do not match its config.json: {cause}. "
            "Save it again with transformers."
        )


def _initialize_buffers(model: Any) -> None:
    """Compute the buffers on the CPU. A checkpoint lacks the non-persistent ones, such as RoPE's frequencies."""
    float32_patterns = model._keep_in_fp32_modules_strict or ()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        keeps_float32 = buffer.is_floating_point() and any(pattern in name for pattern in float32_patterns)
        _set_tensor(model, name, torch.zeros(buffer.shape, dtype=torch.float32 if keeps_float32 else buffer.dtype))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # transformers then skips it.
    model.initialize_weights()


def _allocate_parameters(model: nn.Module, device: torch.device) -> None:
    """Replace the parameters by zeros on `device`. Tied parameters stay tied."""
    allocations = {
        parameter: nn.Parameter(torch.zeros_like(parameter, device=device), parameter.requires_grad)
        for parameter in model.parameters()
    }
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        _set_tensor(model, name, allocations[parameter])


def _copy_local_rows(target: Tensor, full_tensor: Tensor) -> None:
    """Copy the rows of `full_tensor` that this rank holds into `target`. It holds all rows of a plain tensor."""
    if isinstance(target, DTensor):
        mesh = target.device_mesh
        start = mesh.get_local_rank() * math.ceil(len(target) / mesh.size())
        target = target.to_local()
        full_tensor = full_tensor[start : start + len(target)]
    target.copy_(full_tensor)


def _set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    module_name, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module_name), attribute, tensor)
