"""The benchmarks' reward. Rollout workers import this module, so it must not import torch."""

import zlib
from typing import Any


def compute_hash_reward(answer: str, task: Any = None) -> float:
    """Return a hash of `answer` in [0, 1), so that every group has variance and no trainer can skip one."""
    return zlib.crc32(answer.encode()) / 2**32
