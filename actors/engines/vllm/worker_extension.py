"""Weight loading that runs inside vLLM's worker processes."""

from typing import Any

import numpy as np
import torch

from marl.inference.weight_transfer import WeightFile
from marl.models.checkpoint_layout import CheckpointLayout
from marl.models.pinned_memory import pin_memory


class WeightLoaderExtension:
    """A mixin that vLLM adds to its worker class through `worker_extension_cls`.

    `VllmEngine` calls these methods by name with `collective_rpc`. The `marl_` prefix avoids collisions with the
    worker's own attributes.
    """

    # vLLM's worker provides these attributes.
    model_config: Any
    get_model: Any
    reload_weights: Any

    _marl_mapped_weights: np.ndarray | None = None
    _marl_layout: CheckpointLayout

    def marl_fill_weights_with_nan(self) -> None:
        """Overwrite all floating-point weights with NaN, so that a tensor that the next load skips is detected."""
        for weight in self.get_model().parameters():
            if weight.is_floating_point():
                weight.data.fill_(torch.nan)

    def marl_load_weights(self, path: str, dtype: str, shapes: dict[str, Any]) -> None:
        """Load the `WeightFile` with these fields. An RPC cannot carry tensors, so it carries the file's path."""
        weights = WeightFile(path, dtype, shapes)
        model = self.get_model()
        on_gpu = next(model.parameters()).is_cuda
        if self._marl_mapped_weights is None:
            self._marl_mapped_weights = weights.map()
            self._marl_layout = CheckpointLayout(self.model_config.model)
            if on_gpu:
                pin_memory(self._marl_mapped_weights)
        tensors = self._marl_layout.build_stored_tensors(dict(weights.tensors(self._marl_mapped_weights)))
        self.reload_weights(weights_iterator=iter(tensors.items()))
        lm_head = getattr(getattr(model, "language_model", model), "lm_head", None)
        if on_gpu:
            torch.cuda.synchronize()
        elif lm_head is not None and "lm_head.weight" not in shapes:
            # vLLM's CPU build keeps a packed copy of a tied LM head, which reload_weights does not update.
            lm_head.quant_method.process_weights_after_loading(lm_head)
