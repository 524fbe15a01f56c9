"""Tracks the versions of the LoRA adapters that a vLLM engine serves."""

import asyncio
import contextlib
import functools
import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from vllm.lora.request import LoRARequest

from marl.inference.weight_transfer import WeightFile
from marl.models.checkpoint_layout import CheckpointLayout
from marl.models.lora import compute_adapter_shapes
from marl.models.peft_format import AdapterSpec, load_adapter_weights, save_adapter


class LoraRegistry:
    """Gives each adapter version its own directory, name and id, because vLLM loads by path and caches by name.

    Every version is saved with the checkpoint's module names. vLLM silently ignores a module that it cannot find.
    """

    def __init__(self, specs: Mapping[str, AdapterSpec], base_model: str) -> None:
        self._specs = specs
        self._base_model = base_model
        self._root_directory = tempfile.TemporaryDirectory(prefix="marl-adapters-")
        self._lora_ids = itertools.count(1)
        self._saved_ids: set[int] = set()
        """The versions that `update_adapter` has saved and not yet deleted."""
        self._reference_counts: Counter[int] = Counter()
        self._current_versions = {
            name: self._save_version(name, self._read_initial_weights(spec))
            for name, spec in specs.items()
            if spec.folder
        }

    @contextlib.contextmanager
    def acquire_adapter(self, adapter: str | None) -> Iterator[LoRARequest | None]:
        """Yield the current version of `adapter`, and keep that version from being deleted until the block exits.

        Yield None, which selects the base model, if `adapter` is None or has no weights yet.
        """
        request = self._current_versions.get(adapter or "")
        lora_id = request.lora_int_id if request else 0
        self._reference_counts[lora_id] += 1
        try:
            yield request
        finally:
            self._reference_counts[lora_id] -= 1

    async def update_adapter(self, adapter: str, weights: WeightFile) -> set[int]:
        """Make `weights` the current version of `adapter`. Delete the unused versions, and return their ids."""
        version = await asyncio.to_thread(self._save_version, adapter, dict(weights.tensors(weights.map())))
        self._current_versions[adapter] = version

        self._reference_counts = +self._reference_counts  # Unary plus drops the zero counts.
        current_ids = {request.lora_int_id for request in self._current_versions.values()}
        unused_ids = self._saved_ids - self._reference_counts.keys() - current_ids
        self._saved_ids = (self._saved_ids - unused_ids) | {version.lora_int_id}
        for unused_id in unused_ids:
            shutil.rmtree(self._get_version_directory(unused_id))
        return unused_ids

    def close(self) -> None:
        """Delete all saved versions."""
        self._root_directory.cleanup()

    @functools.cached_property
    def _layout(self) -> CheckpointLayout:
        return CheckpointLayout(self._base_model)

    def _read_initial_weights(self, spec: AdapterSpec) -> dict[str, torch.Tensor]:
        """Return the weights in `spec.folder` under the learner's names. Those that it lacks are zero."""
        shapes = compute_adapter_shapes(self._base_model, spec)
        weights = {name: torch.zeros(shape) for name, shape in shapes.items()}
        load_adapter_weights(str(spec.folder), weights)
        return weights

    def _save_version(self, adapter: str, weights: Mapping[str, torch.Tensor]) -> LoRARequest:
        """Write `weights` to a new directory, and return the request that selects them."""
        lora_id = next(self._lora_ids)
        directory = self._get_version_directory(lora_id)
        save_adapter(directory, self._specs[adapter], self._base_model, weights, self._layout.get_stored_module_name)
        return LoRARequest(f"{adapter}-{lora_id}", lora_id, str(directory), is_3d_lora_weight=True)

    def _get_version_directory(self, lora_id: int) -> Path:
        return Path(self._root_directory.name, str(lora_id))
