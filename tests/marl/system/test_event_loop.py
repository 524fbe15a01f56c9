"""`run_blocking` after a signal, and in a notebook, whose thread has a running event loop."""

import asyncio
import signal
import threading
import time

import pytest

from marl import UserError
from marl.system.event_loop import run_blocking
from tests.cluster.user_code import run_in_notebook


def test_no_task_or_thread_outlives_the_coroutine():
    finished_threads = []
    tasks = []

    async def run_training():
        tasks.append(asyncio.create_task(asyncio.to_thread(lambda: finished_threads.append(time.sleep(0.1)))))
        await asyncio.sleep(0.01)
        return "result"

    assert run_in_notebook(lambda: run_blocking(run_training())) == "result"
    assert finished_threads and tasks[0].cancelled()


@pytest.mark.parametrize("disk_is_full", [False, True])
def test_an_interrupt_waits_for_the_save_and_does_not_hide_its_failure(disk_is_full):
    completed_saves = []

    async def run_training():
        try:
            await asyncio.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            completed_saves.append(await asyncio.sleep(0.05))
            if disk_is_full:
                raise UserError("full") from None
            raise

    with pytest.raises(UserError if disk_is_full else KeyboardInterrupt):
        run_in_notebook(lambda: run_blocking(run_training()))
    assert completed_saves


def test_sigterm_stops_the_process_even_if_the_coroutine_finishes_before_it_is_canceled():
    async def finish_after_signal():
        signal.raise_signal(signal.SIGTERM)

    previous_handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        with pytest.raises(SystemExit, match="143"):
            run_blocking(finish_after_signal())
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
