"""Daemon threads are reused, without a hung or an interrupted call affecting another."""

import asyncio
import contextlib
import contextvars
import threading

import pytest

from marl.system import threads
from marl.system.threads import run_in_daemon_thread


def test_consecutive_calls_share_a_thread_but_no_context_variable():
    variable = contextvars.ContextVar("variable", default="unset")

    def read_and_set_variable():
        value = variable.get()
        variable.set("set")
        return threading.current_thread(), value

    async def main():
        return [await run_in_daemon_thread(read_and_set_variable) for _ in range(3)]

    results = asyncio.run(main())
    assert results == [(results[0][0], "unset")] * 3


def test_a_call_does_not_inherit_the_event_loop_that_an_earlier_call_closed():
    def run_on_thread_loop():
        try:
            loop = asyncio.get_event_loop()
        except RuntimeError:
            loop = asyncio.new_event_loop()
            asyncio.set_event_loop(loop)
        with contextlib.closing(loop):
            return loop.run_until_complete(asyncio.sleep(0, "result"))

    async def main():
        return [await run_in_daemon_thread(run_on_thread_loop) for _ in range(2)]

    assert asyncio.run(main()) == ["result"] * 2


def test_no_call_waits_for_another():
    barrier = threading.Barrier(40, timeout=10)

    async def main():
        await run_in_daemon_thread(int)
        return await asyncio.gather(*(run_in_daemon_thread(barrier.wait) for _ in range(barrier.parties)))

    assert sorted(asyncio.run(main())) == list(range(barrier.parties))


def test_canceling_a_call_that_has_returned_does_not_interrupt_the_threads_next_call():
    has_started, may_return = threading.Event(), threading.Event()

    def wait_for_permission():
        has_started.set()
        return may_return.wait(10)

    async def main():
        worker = await run_in_daemon_thread(threading.current_thread)
        first = run_in_daemon_thread(int, interrupt_on_cancel=True)
        while worker not in threads._idle_workers:  # This blocks the loop, so `first` does not get its result.
            has_started.wait(0.001)
        second = run_in_daemon_thread(wait_for_permission)
        has_started.wait(10)
        assert first.cancel()
        await asyncio.sleep(0)
        may_return.set()
        return await second

    assert asyncio.run(main()) is True


def test_an_error_reaches_the_caller_and_an_idle_thread_exits(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_TIMEOUT_SECONDS", 0.01)

    async def main():
        with pytest.raises(ZeroDivisionError):
            await run_in_daemon_thread(lambda: 1 / 0)
        worker = await run_in_daemon_thread(threading.current_thread)
        worker.join(10)
        assert not worker.is_alive()
        assert await run_in_daemon_thread(lambda: "called") == "called"

    asyncio.run(main())
