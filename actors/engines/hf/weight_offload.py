"""Releases the weights of a transformers engine that is asleep, or is yet to load them."""

from collections.abc import Iterable

import torch
from torch import Tensor


class WeightOffload:
    """Replaces each weight with a NaN that takes no memory, so that a forward pass without it is detected."""

    def __init__(self, weights: Iterable[Tensor], discards_values: bool) -> None:
        """With `discards_values`, the weights stay NaN until a load. Otherwise their values are kept on the host."""
        self._weights = list(weights)
        self._discards_values = discards_values
        self._host_values: list[Tensor | None] = []

    def release_weights(self) -> None:
        self._host_values = [None if self._discards_values else weight.data.cpu() for weight in self._weights]
        for weight in self._weights:
            weight.data = weight.new_full((), torch.nan).expand_as(weight)
        torch.cuda.empty_cache()

    def restore_weights(self) -> None:
        for weight, values in zip(self._weights, self._host_values, strict=True):
            if values is not None:
                weight.data = values.to(weight.device)
        self._host_values = []
