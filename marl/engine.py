"""The interface between agents and the inference engines that generate their tokens."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from marl.inference.weight_transfer import WeightFile
from marl.models.peft_format import AdapterSpec
from marl.records import FloatArray, IntArray, RoutedExperts, StopReason, Version


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """A request for one completion."""

    prompt: IntArray
    max_tokens: int
    temperature: float
    seed: int
    end_tokens: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    adapter: str | None = None
    schema: str | None = None
    """A JSON Schema for the completion. An engine without constrained decoding ignores it."""
    top_p: float = 1.0
    """Always 1 in training, because the learner computes log-probabilities over the full vocabulary."""
    top_k: int = 0
    """0 means no limit, and is the value in training. It applies before `top_p`."""
    allowed_tokens: tuple[int, ...] = ()
    """If not empty, the only tokens that may be sampled. Log-probabilities are normalized over them."""


@dataclass(slots=True, eq=False)
class Reply:
    """One completion, with the log-probability of each sampled token."""

    tokens: IntArray
    """Includes the end token, or the token that completes a stop string, if the model sampled one."""
    logprobs: FloatArray
    stop: StopReason
    cached: int = 0
    """The number of prompt tokens that were found in the prefix cache."""
    versions: tuple[Version, Version] = (Version(0, 0), Version(0, 0))
    """The weight versions at the start and at the end of generation. The replica that runs the engine sets them."""
    routed_experts: NDArray[np.integer] | None = None
    """The experts of each token of the prompt and of `tokens` except the last, as [tokens, layers, experts per token],
    if the engine reports them. A cached token has the experts that its keys and values were computed with."""

    def extend_routed_experts(self, earlier_chunks: RoutedExperts) -> RoutedExperts:
        """Return `earlier_chunks`, which cover the start of the prompt, followed by the experts of the other tokens.

        The earlier chunks take precedence, because their tokens were sampled with them.
        """
        if self.routed_experts is None:
            return earlier_chunks
        return (*earlier_chunks, self.routed_experts[sum(map(len, earlier_chunks)) :].copy())


Generate = Callable[[Request], Awaitable[Reply]]


def bind_adapter(generate: Generate, adapter: str | None) -> Generate:
    """Wrap `generate` to set `adapter` on every request. Return it unchanged if `adapter` is None."""
    if not adapter:
        return generate
    return lambda request: generate(replace(request, adapter=adapter))


@dataclass(frozen=True)
class EngineSpec:
    """The only argument of an engine's constructor."""

    model: str
    """The model's directory on this node."""
    dtype: str
    max_context: int
    poisoned: bool = False
    """Whether to start from NaN weights, so that a tensor that `load` skips cannot go undetected."""
    memory_share: float = 0.0
    """The fraction of its GPU's memory that the engine may use, or 0 on a CPU."""
    args: dict[str, Any] = field(default_factory=dict)
    """The `engine.args` setting."""
    adapters: dict[str, AdapterSpec] = field(default_factory=dict)
    """LoRA adapters by name. An adapter whose `folder` is None has no weights until `load` provides them."""
    tensor_parallel: int = 1
    report_routed_experts: bool = False
    """Whether the learner would use `Reply.routed_experts`."""
    is_time_shared: bool = False
    """Whether the methods of `SleepingEngine` will be called."""


class Engine(Protocol):
    """An inference engine. Set `engine.kind` to the import path of a class that implements this protocol."""

    async def generate(self, request: Request) -> Reply:
        """Sample one completion. Calls may be concurrent."""

    async def load(self, weights: WeightFile, adapter: str | None = None) -> None:
        """Load new weights for the model or for `adapter`, and invalidate the prefix cache.

        In-flight requests continue under either version. The model and each adapter always use the same file, whose
        contents change between calls.
        """

    async def score(self, tokens: IntArray, adapter: str | None = None) -> FloatArray:
        """Return the log-probability of each token after the first, at temperature 1."""

    async def close(self) -> None:
        """Release the engine's threads, subprocesses and temporary files."""


class SleepingEngine(Engine, Protocol):
    """An engine that can time-share its GPU with the learner. `load` and `score` are never called while it sleeps."""

    async def release_memory(self) -> None:
        """Pause the requests in flight, and release the GPU memory of the weights and the cache.

        An engine that started `poisoned` may discard its weights, because `restore_memory` provides them.
        """

    async def restore_memory(self, weights: Mapping[str | None, WeightFile]) -> None:
        """Allocate the memory again, load `weights`, and continue the paused requests.

        `weights` has every file that the engine was given so far, by adapter name, or under None for the full model.
        """
