"""The client and the server, connected by a network that delays, reorders and loses calls as Ray can."""

import asyncio
import random
import threading
from types import SimpleNamespace

import pytest
import ray

from actors.rpc import batching, batching_server, flush_scheduler
from actors.rpc.batching import BatchingClient, ReplicaUnavailableError
from actors.rpc.batching_server import BatchingServer


class SimulatedHandle:
    """An actor handle for `server`. A call fails with `failure_rate`, before it arrives or while it is pending."""

    def __init__(self, server, seed=0, failure_rate=0.0):
        self.call_count = 0
        self.exchange_messages = SimpleNamespace(remote=self._exchange_messages)
        self.cancel_requests = SimpleNamespace(remote=server.cancel_requests)
        self._server = server
        self._rng = random.Random(seed)
        self._failure_rate = failure_rate
        self._server_calls = []

    async def _exchange_messages(self, session_id, batch):
        self.call_count += 1
        await self._delay_or_fail()
        server_call = asyncio.create_task(self._server.exchange_messages(session_id, batch))
        self._server_calls.append(server_call)
        await self._delay_or_fail()
        return await server_call

    async def _delay_or_fail(self):
        await asyncio.sleep(self._rng.random() * 0.003)
        if self._rng.random() < self._failure_rate:
            raise ray.exceptions.ActorUnavailableError("The connection was reset.", None)


async def echo_after_delay(request):
    await asyncio.sleep(request[1])
    return request


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def run_with_timeout(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 30))


@pytest.mark.parametrize("failure_rate", [0, 0.05])
@pytest.mark.parametrize("seed", range(3))
def test_each_request_gets_its_own_response_or_fails_and_none_is_left_running(monkeypatch, seed, failure_rate):
    monkeypatch.setattr(batching, "CANCEL_RETRY_SECONDS", 0.005)
    rng = random.Random(seed)

    async def main():
        server = BatchingServer(echo_after_delay)
        clients = [BatchingClient(SimulatedHandle(server, seed + index, failure_rate)) for index in range(2)]

        async def send_request(index):
            await asyncio.sleep(rng.random() * 0.1)
            is_cancelled = not failure_rate and index % 5 == 0
            request = (index, 3600 if is_cancelled else rng.random() * 0.02)
            try:
                return await asyncio.wait_for(rng.choice(clients)(request), 0.002 if is_cancelled else None) == request
            except TimeoutError:
                return is_cancelled
            except ReplicaUnavailableError:
                return failure_rate > 0

        assert all(await asyncio.gather(*map(send_request, range(300))))
        await wait_until(lambda: not (server.in_flight or any(client.in_flight for client in clients)))
        if not failure_rate:
            await wait_until(lambda: not server._sessions)

    run_with_timeout(main())


def test_concurrent_requests_share_one_call_and_a_sequential_request_takes_one(monkeypatch):
    monkeypatch.setattr(flush_scheduler, "MAX_BUFFERED_MESSAGES", 1000)

    async def main():
        handle = SimulatedHandle(BatchingServer(lambda request: asyncio.sleep(0, request)))
        client = BatchingClient(handle)
        assert await asyncio.gather(*map(client, range(100))) == list(range(100))
        assert handle.call_count == 1
        assert [await client(index) for index in range(3)] == [0, 1, 2]
        assert handle.call_count == 4

    run_with_timeout(main())


def test_a_client_that_collects_an_expired_result_is_told_to_retry(monkeypatch):
    monkeypatch.setattr(batching_server, "RESPONSE_EXPIRY_SECONDS", 0)

    async def main():
        is_released = asyncio.Event()

        async def handle_request(is_slow):
            return await is_released.wait() if is_slow else "fast"

        server = BatchingServer(handle_request)
        handle = SimulatedHandle(server)
        send_call = handle.exchange_messages.remote

        async def send_late_poll(session_id, batch):
            if handle.call_count:
                is_released.set()
                await wait_until(lambda: any(error for _, _, error in server._sessions[session_id].responses))
            return await send_call(session_id, batch)

        handle.exchange_messages.remote = send_late_poll
        client = BatchingClient(handle)
        return await asyncio.gather(client(False), client(True), return_exceptions=True)

    fast_result, slow_result = run_with_timeout(main())
    assert fast_result == "fast"
    assert isinstance(slow_result, ReplicaUnavailableError)


def test_a_request_that_cannot_be_pickled_fails_and_the_client_stays_usable():
    async def main():
        client = BatchingClient(SimulatedHandle(BatchingServer(echo_after_delay)))
        with pytest.raises(TypeError, match="cannot pickle"):
            await client(number for number in ())
        assert await client((1, 0)) == (1, 0)

    run_with_timeout(main())


def test_a_full_buffer_is_flushed_before_the_callback_ends(monkeypatch):
    monkeypatch.setattr(flush_scheduler, "MAX_BUFFERED_MESSAGES", 2)

    async def main():
        flushes = []
        scheduler = flush_scheduler.FlushScheduler(lambda: flushes.append(None))
        scheduler.add_message()
        assert not flushes
        scheduler.add_message()
        assert len(flushes) == 1

    run_with_timeout(main())


def test_unpicklable_request_or_result_fails_only_its_own_request():
    async def handle_request(request):
        await asyncio.sleep(0.01)
        return threading.Lock() if request == "lock" else request

    async def main():
        client = BatchingClient(SimulatedHandle(BatchingServer(handle_request)))
        return await asyncio.gather(*map(client, ["first", threading.Lock(), "lock", "last"]), return_exceptions=True)

    first, request_error, result_error, last = run_with_timeout(main())
    assert (first, last) == ("first", "last")
    assert "cannot pickle" in str(request_error)
    assert "cannot pickle" in str(result_error)
