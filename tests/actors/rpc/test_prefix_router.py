"""Prefix-aware routing of generation requests."""

import numpy as np

from actors.rpc.prefix_router import PrefixRouter
from marl.engine import Request


class FakeReplica:
    """A replica whose requests stay in flight until a test resets `in_flight`."""

    in_flight = 0


def route_request(router, replicas, tokens):
    """Route a prompt of a common prefix and `tokens`, add it to the selected replica's load and return that replica."""
    replica = router.select_replica(Request(np.array([0] * 64 + tokens, np.int32), 1, 1.0, 0), replicas)
    replica.in_flight += 1
    return replica


def test_a_conversation_stays_on_the_replica_that_has_it_cached():
    router = PrefixRouter()
    replicas = [FakeReplica() for _ in range(4)]
    first_turn_replicas = [route_request(router, replicas, [token] * 100) for token in range(1, 41)]
    assert len(set(first_turn_replicas)) == 4
    for replica in replicas:
        replica.in_flight = 0
    for token, expected_replica in enumerate(first_turn_replicas, 1):
        assert route_request(router, replicas, [token] * 100 + [99] * 50) is expected_replica
        expected_replica.in_flight = 0


def test_an_overloaded_replica_is_skipped_even_if_it_has_the_prefix_cached():
    router = PrefixRouter()
    replicas = [FakeReplica() for _ in range(4)]
    assert len({route_request(router, replicas, [1] * 100) for _ in range(8)}) == 1
    for _ in range(392):
        route_request(router, replicas, [1] * 100)
    assert max(replica.in_flight for replica in replicas) < 130
