"""Estimates the memory of a plan's ranks and engines, and decides from it whether they time-share the GPUs."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from actors.engines.vllm import WORKSPACE_BYTES

if TYPE_CHECKING:
    from cluster.planning.plan import Plan

ITEM_BYTES = {"bfloat16": 2, "float32": 4}
MIN_CACHED_CONVERSATIONS = 32
"""An engine whose KV cache holds fewer conversations of `max_context` tokens limits the size of its batches."""


@dataclass(frozen=True)
class RankMemory:
    """The estimate for one learner rank, at the largest pack."""

    budget_bytes: int
    required_bytes: int
    """The minimum, at which every layer recomputes its activations."""
    recomputed_layer_count: int
    """The number of layers that recompute their activations within `budget_bytes`."""


@dataclass(frozen=True)
class EngineMemory:
    """The estimate for one engine, on each of its GPUs."""

    budget_bytes: int
    weight_bytes: int
    conversation_bytes: int
    """The KV cache of one conversation of `max_context` tokens."""
    max_context: int

    @property
    def cached_conversation_count(self) -> int:
        """The number of conversations that fit in the budget beside the weights and the workspace."""
        return max(0, self.budget_bytes - self.weight_bytes - WORKSPACE_BYTES) // max(1, self.conversation_bytes)


class MemoryEstimate:
    """The memory of a training plan's processes. It reads the models' configs, and loads no weights."""

    def __init__(self, plan: "Plan") -> None:
        from marl.models.dimensions import ModelDimensions  # It imports torch.

        self._plan = plan
        self._item_bytes = ITEM_BYTES[plan.dtype]
        self._get_dimensions = functools.cache(ModelDimensions.from_pretrained)
        self.rank = self._estimate_rank()
        self.engines = {pool: self._estimate_engine(pool) for pool in plan.placement.engines}

    @property
    def is_sufficient(self) -> bool:
        """Whether the run can start."""
        has_caches = all(engine.cached_conversation_count for engine in self.engines.values())
        return has_caches and self.rank.required_bytes < self.rank.budget_bytes

    @property
    def limits_speed(self) -> bool:
        """Whether the learner recomputes activations, or an engine's cache is too small for a large batch."""
        cached_count = min(engine.cached_conversation_count for engine in self.engines.values())
        return not self.is_sufficient or self.rank.recomputed_layer_count > 0 or cached_count < MIN_CACHED_CONVERSATIONS

    def _estimate_rank(self) -> RankMemory:
        from learners.model.memory_estimate import count_recomputed_layers, estimate_min_activation_bytes
        from learners.rank_context import estimate_required_bytes

        plan = self._plan
        specs = [replace(spec, model=plan.models[spec.model].directory) for spec in plan.build_learner_specs().values()]
        token_count = max(specs[0].pack_tokens, *(plan.config.roles[role].max_context for role in specs[0].roles))
        token_count //= specs[0].sequence_parallel
        budget_bytes = int(plan.placement.gpu_memory.device_bytes * (specs[0].memory_fraction or 1))
        state_bytes = estimate_required_bytes(specs, budget_bytes, len(plan.placement.ranks))
        models = [self._get_dimensions(spec.model) for spec in specs if not spec.is_teacher]
        activation_bytes = max(estimate_min_activation_bytes(model, token_count, self._item_bytes) for model in models)
        recomputed_layer_count = max(
            count_recomputed_layers(model, token_count, budget_bytes - state_bytes, self._item_bytes, compiled=True)
            for model in models
        )
        return RankMemory(budget_bytes, state_bytes + activation_bytes, recomputed_layer_count)

    def _estimate_engine(self, pool: str) -> EngineMemory:
        placement = self._plan.placement
        allocation = min(placement.engines[pool], key=lambda allocation: allocation.memory_fraction)
        _, spec = self._plan.build_engine_spec(pool, allocation, training=True)
        model = self._get_dimensions(spec.model)
        token_bytes = 2 * len(model.attention_windows or ()) * model.key_width * self._item_bytes
        return EngineMemory(
            budget_bytes=int(placement.gpu_memory.device_bytes * allocation.memory_fraction),
            weight_bytes=model.parameter_count * self._item_bytes // spec.tensor_parallel,
            conversation_bytes=token_bytes * spec.max_context // spec.tensor_parallel,
            max_context=spec.max_context,
        )


def prefers_time_sharing(split_plan: "Plan", time_shared_plan: "Plan") -> bool:
    """Return whether to time-share the GPUs, instead of splitting them between the learner and the engines.

    Processes on one GPU compete for its compute, so overlapping them gains little, and any shortage of memory decides.
    Engines on GPUs of their own sample while the learner trains, and keep those GPUs if the run fits in that way.
    """
    split = MemoryEstimate(split_plan)
    if split_plan.placement.is_colocated:
        return split.limits_speed
    return not split.is_sufficient and MemoryEstimate(time_shared_plan).is_sufficient
