"""Routes each token to the experts that the inference engine chose for it.

Where two experts' scores nearly tie, rounding makes the engine and the learner choose differently, and the token's
log-probability then differs far more than by rounding. Only the choice is replayed: the experts' weights still come
from the learner's router, which therefore still gets a gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from marl.models.loader import get_decoder_layers
from marl.models.structure import get_expert_modules

ROUTER_NAMES = ("gate", "router")
"""The names under which transformers holds a router beside its experts."""


class RoutingReplay:
    """Converts the routers of a model, in place, so that their choices can be overridden. A dense model has none."""

    def __init__(self, model: Any) -> None:
        self._routers: dict[int, nn.Module] = {}
        """By the index of the decoder layer."""
        for layer_index, layer in enumerate(get_decoder_layers(model).values()):
            for name, experts in get_expert_modules(layer).items():
                block = layer.get_submodule(name.rpartition(".")[0])
                router = next((child for key, child in block.named_children() if key in ROUTER_NAMES), block)
                if isinstance(router, nn.Linear):  # It only computes scores, and the block chooses the experts.
                    router = block
                router.__class__ = _create_router_class(type(router))  # type: ignore[arg-type]
                vars(router).update(replayed_experts=None, routed_expert_count=len(next(experts.parameters())))
                self._routers[layer_index] = router

    def set_routed_experts(
        self,
        routed_experts: np.ndarray | None,
        token_count: int,
        device: torch.device,
        local_tokens: slice = slice(None),
    ) -> None:
        """Replay `Pack.routed_experts` in passes over the `local_tokens` of a pack padded to `token_count`.

        The choices stay in effect until the next call, because checkpointed layers rerun during backward.
        """
        choices = None
        if routed_experts is not None:
            padding = (0, 0, 0, 0, 0, token_count - len(routed_experts))
            choices = nn.functional.pad(torch.tensor(routed_experts, device=device), padding, value=-1)
            # vLLM 0.26 reports only zeros for a layer whose kernel does the routing internally.
            choices = choices.masked_fill(choices.amax((0, 2), keepdim=True) == 0, -1)[local_tokens]
        for layer_index, router in self._routers.items():
            vars(router)["replayed_experts"] = None if choices is None else choices[:, layer_index].long()


class _ReplayedTopK(TorchFunctionMode):
    """Makes the top-k over a router's scores [tokens, experts] select `choices` [tokens, k], except rows of -1.

    Every family chooses with this one call, whatever it does to the scores before and after.
    """

    def __init__(self, choices: Tensor, expert_count: int) -> None:
        super().__init__()
        self._choices = choices
        self._expert_count = expert_count

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        is_top_k = function is torch.topk or function is Tensor.topk
        # Some routers first take a top-k of groups of experts, which has another shape.
        if not is_top_k or args[0].shape[-1] != self._expert_count or result[1].shape != self._choices.shape:
            return result
        indices = torch.where(self._choices < 0, result[1], self._choices)
        return torch.return_types.topk((args[0].gather(-1, indices), indices))


class _ReplayingRouter(nn.Module):
    """Precedes a router's class among the bases. `torch.compile` would recompile for a per-instance `forward`."""

    replayed_experts: Tensor | None
    routed_expert_count: int

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.replayed_experts is None:
            return super().forward(*args, **kwargs)
        with _ReplayedTopK(self.replayed_experts, self.routed_expert_count):
            return super().forward(*args, **kwargs)


@functools.cache
def _create_router_class(router_class: type) -> type:
    return type(f"Replaying{router_class.__name__}", (_ReplayingRouter, router_class), {})
