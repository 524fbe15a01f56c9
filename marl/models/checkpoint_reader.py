"""Reads a checkpoint one tensor at a time, under the names and in the layout that transformers' model has."""

import copy
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from marl.models.hub import list_weight_files


class StoredTensor(NamedTuple):
    """A tensor in a checkpoint."""

    name: str
    path: Path
    converter_pattern: str | None
    """The source pattern of the converter that splits, merges or transposes it, or None if it loads as it is."""

    def read(self) -> Tensor:
        """Return the tensor, memory-mapped. Its pages leave the process when it is freed."""
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)


class CheckpointReader:
    """Reads the checkpoint in `model_directory` for `model`, which may be on the meta device."""

    def __init__(self, model_directory: str, model: Any) -> None:
        self._model = model
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        model_tensors = model.state_dict()
        paths = {
            name: path
            for path in list_weight_files(Path(model_directory))
            for name in safe_open(path, "pt").keys()  # noqa: SIM118
        }
        sources = defaultdict(list)
        for stored_name in sorted(paths, key=dot_natural_key):  # Experts are stacked in this order.
            name, converter_pattern = rename_source_key(
                stored_name, renamings, converters, model.base_model_prefix, model_tensors
            )
            if name not in model_tensors and stored_name in model_tensors:
                name = stored_name
                converter_pattern = None
            sources[name].append(StoredTensor(stored_name, paths[stored_name], converter_pattern))
        self.sources: dict[str, list[StoredTensor]] = dict(sources)
        """By name in the model, the stored tensors that it is loaded from. The model need not have every name."""
        self.used_transforms = [transform for transform in transforms if transform.was_used()]

    def read_tensors(self, name: str) -> dict[str, Tensor]:
        """Return the model's tensor `name`, and any others that are split from the same stored tensor, by name."""
        sources = self.sources[name]
        if sources[0].converter_pattern is None:
            return {name: sources[0].read()}
        converter = copy.deepcopy(self._converters[sources[0].converter_pattern])
        # One memory map for each file, because a layer can have hundreds of experts.
        files = {path: safe_open(path, "pt") for path in {source.path for source in sources}}
        for stored_name, path, converter_pattern in sources:
            converter.add_tensor(name, stored_name, converter_pattern, files[path].get_tensor(stored_name))
        tensors = converter.convert(name, model=self._model, config=self._model.config)
        return {key: tensor[0] if isinstance(tensor, list) else tensor for key, tensor in tensors.items()}
