"""Results, errors and cancellations through a real actor."""

import asyncio

import pytest
import ray

from actors.base import BaseActor
from actors.rpc.batching import BatchingClient, ReplicaUnavailableError
from actors.rpc.batching_server import BatchingServer


class InverseActor(BaseActor):
    """Returns the inverse of a number, and never answers the request None."""

    def __init__(self):
        super().__init__(None)
        self._server = BatchingServer(self._compute_inverse)

    async def _compute_inverse(self, number):
        return await asyncio.Future() if number is None else 1 / number


@pytest.mark.parametrize("request_count", [1, 3])
def test_results_errors_cancellations_and_actor_death_reach_each_request(local_ray, request_count):
    actor = ray.remote(InverseActor).remote()

    async def main():
        client = BatchingClient(actor)

        def send_batch(request):
            return asyncio.gather(*(client(request) for _ in range(request_count)), return_exceptions=True)

        async def wait_for_request_count(expected):
            while (client.in_flight, await actor.check_health.remote(0)) != (expected, expected):
                await asyncio.sleep(0.01)

        assert await send_batch(4) == [0.25] * request_count
        assert list(map(type, await send_batch(0))) == [ZeroDivisionError] * request_count

        responses = send_batch(None)
        await wait_for_request_count(request_count)
        assert await send_batch(2) == [0.5] * request_count  # The unanswered batch does not delay it.
        responses.cancel()
        with pytest.raises(asyncio.CancelledError):
            await responses
        await wait_for_request_count(0)

        responses = send_batch(None)
        await wait_for_request_count(request_count)
        ray.kill(actor)
        assert list(map(type, await responses)) == [ReplicaUnavailableError] * request_count
        assert client.in_flight == 0

    asyncio.run(asyncio.wait_for(main(), 120))
