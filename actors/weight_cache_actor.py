"""The Ray actor that holds a node's copy of the trained weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray

from marl.inference.weight_transfer import SharedWeightBuffer, WeightFile
from marl.records import Version
from marl.system.logs import redirect_output


class WeightCacheActor:
    """Fetches and applies weight updates while the engines keep generating. Each node with engines has one."""

    def __init__(self, log_path: Path | None) -> None:
        redirect_output(log_path)

    def initialize(self, dtype: str, shapes: Mapping[str, dict[str, tuple[int, ...]]]) -> None:
        """Allocate a shared buffer for each policy. `shapes` is keyed by policy and then by tensor name."""
        self._buffers = {policy: SharedWeightBuffer(dtype, tensor_shapes) for policy, tensor_shapes in shapes.items()}

    def check_health(self) -> None:
        """Do nothing. The caller detects a dead or unresponsive actor by an error or a timeout."""

    def update_weights(
        self, version: Version, base_version: Version | None, buckets: Mapping[str, list[Any]]
    ) -> dict[str, WeightFile]:
        """Update the buffers from `base_version` to `version`, and return the file of each policy in `buckets`.

        `buckets` holds, for each policy that changed, object references to lists of weight deltas.
        """
        for policy, buffer in self._buffers.items():
            deltas = (delta for bucket in buckets.get(policy, ()) for delta in ray.get(bucket))
            buffer.apply_deltas(version, base_version, deltas)
        return {policy: self._buffers[policy].file for policy in buckets}
