"""Computes a pool's target size from its load."""

import math
from collections import deque
from dataclasses import dataclass, field

SCALE_DOWN_WINDOWS = 4
"""The number of windows of low load after which a pool scales down."""
SCALE_DOWN_UTILIZATION = 0.7
"""The maximum utilization after scaling down, so that the pool does not have to scale up again immediately."""


@dataclass
class Autoscaler:
    """Scales on the mean load, because load is bursty: a step's episodes start together, and then the learner runs."""

    min_size: int
    max_size: int
    target_load: int
    """The target number of requests in flight per replica."""
    window_seconds: float
    _samples: deque[tuple[float, int]] = field(default_factory=deque)
    """Pairs of time and load since the last resize."""

    def compute_target_size(self, now: float, load: int, current_size: int) -> int:
        """Record `load` at time `now`, and return the pool's target size.

        After a resize, the size stays constant until a full window of new samples exists.
        """
        scale_down_seconds = SCALE_DOWN_WINDOWS * self.window_seconds
        self._samples.append((now, load))
        while len(self._samples) > 1 and self._samples[1][0] <= now - scale_down_seconds:
            self._samples.popleft()
        observed_seconds = now - self._samples[0][0]
        recent_demand = self._compute_replica_demand(now - self.window_seconds)
        target_size = current_size
        if observed_seconds >= self.window_seconds and recent_demand > current_size:
            target_size = math.ceil(recent_demand)
        elif observed_seconds >= scale_down_seconds:
            demand = max(recent_demand, self._compute_replica_demand(-math.inf))
            target_size = min(current_size, math.ceil(demand / SCALE_DOWN_UTILIZATION))
        target_size = max(self.min_size, min(self.max_size, target_size))
        if target_size != current_size:
            self._samples.clear()
        return target_size

    def _compute_replica_demand(self, start_time: float) -> float:
        """Return the mean load since `start_time`, in units of `target_load`."""
        loads = [load for sample_time, load in self._samples if sample_time >= start_time]
        return sum(loads) / len(loads) / self.target_load
