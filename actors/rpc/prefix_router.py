"""Routes each request to the replica that has the longest prefix of its prompt cached, unless that is overloaded."""

from collections.abc import Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from marl.engine import Request
from marl.records import IntArray

BLOCK_TOKENS = 32
MAX_TRACKED_BLOCKS = 1 << 15
OVERLOAD_RATIO = 1.25
OVERLOAD_MARGIN = 8
"""A replica is overloaded at `OVERLOAD_RATIO` times the minimum load plus this, which keeps a group on one replica."""


class RoutingTarget(Protocol):
    """A replica whose load the router can read."""

    @property
    def in_flight(self) -> int: ...


class PrefixRouter:
    """Tracks the prompt prefixes that one rollout worker has sent to each replica of one pool.

    A worker runs whole groups, so its own requests contain most of the shared prefixes.
    """

    def __init__(self) -> None:
        self._sent_prefixes: WeakKeyDictionary[RoutingTarget, set[int]] = WeakKeyDictionary()

    def select_replica[R: RoutingTarget](self, request: Request, replicas: Sequence[R]) -> R:
        """Return the replica with the most cached blocks of `request.prompt`. Ties go to the least loaded one."""
        if len(replicas) == 1:
            return replicas[0]
        prefixes = _compute_prefix_hashes(request.prompt, request.adapter)
        load_limit = OVERLOAD_RATIO * min(replica.in_flight for replica in replicas) + OVERLOAD_MARGIN

        def score_replica(replica: R) -> tuple[int, int]:
            cached_block_count = len(self._sent_prefixes.setdefault(replica, set()).intersection(prefixes))
            return cached_block_count, -replica.in_flight

        selected = max((replica for replica in replicas if replica.in_flight < load_limit), key=score_replica)
        if len(self._sent_prefixes[selected]) > MAX_TRACKED_BLOCKS:
            self._sent_prefixes[selected].clear()
        self._sent_prefixes[selected].update(prefixes)
        return selected


def _compute_prefix_hashes(prompt: IntArray, adapter: str | None) -> list[int]:
    """Return one hash for each block of `prompt`, which covers `adapter` and all tokens up to the block's end."""
    prompt_bytes = prompt.tobytes()
    block_bytes = BLOCK_TOKENS * prompt.itemsize
    hashes = [hash(adapter)]
    for start in range(0, len(prompt_bytes), block_bytes):
        hashes.append(hash((hashes[-1], prompt_bytes[start : start + block_bytes])))
    return hashes[1:]
