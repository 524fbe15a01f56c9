"""What verl's workers import: the reward, and attention over packed sequences for machines without flash-attn."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from benchmarks.rewards import compute_hash_reward
from benchmarks.varlen_attention import compute_packed_attention


def compute_score(solution_str: str, **_: Any) -> float:
    return compute_hash_reward(solution_str)


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
    return compute_packed_attention(query, key, value, *find_bounds(options["position_ids"]), options["scaling"])


@functools.lru_cache(maxsize=1)  # Every layer gets the same tensor, so a forward pass waits for the GPU only once.
def find_bounds(position_ids: Tensor) -> tuple[Tensor, int]:
    """Return the cumulative lengths of the sequences in a packed row, and the greatest length."""
    is_start = torch.nn.functional.pad(position_ids.flatten(), (0, 1)) == 0
    bounds = is_start.nonzero().flatten().int()
    return bounds, int(bounds.diff().max())


AttentionInterface.register("varlen", attend)
# If it finds TRL, verl imports a class that TRL 1.21 no longer has.
sys.modules["trl"] = None
