"""The autoscaler's response to sequences of loads."""

import itertools

from cluster.runtime.autoscaler import Autoscaler


def simulate_sizes(loads, size=1):
    """Return the successive distinct sizes of a pool that starts at `size`, for one of `loads` per second."""
    autoscaler = Autoscaler(min_size=1, max_size=8, target_load=10, window_seconds=10)
    sizes = []
    for now, load in enumerate(loads):
        size = autoscaler.compute_target_size(now, load, size)
        sizes.append(size)
    return [size for size, _ in itertools.groupby(sizes)]


def test_the_pool_size_does_not_oscillate():
    assert simulate_sizes([0] * 20 + [50] + [0] * 99) == [1]
    assert simulate_sizes(([60] * 5 + [0] * 5) * 99, size=4) == [4]
    assert simulate_sizes([29, 31] * 200 + [25] * 200, size=4) == [4]
    assert simulate_sizes([999] * 11 + [0] * 99) == [1, 8, 1]
