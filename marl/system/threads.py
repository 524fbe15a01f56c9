"""Run blocking functions outside the event loop."""

import asyncio
import contextlib
import contextvars
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

IDLE_TIMEOUT_SECONDS = 5.0
"""A thread that gets no call for this long exits."""

_idle_workers: list["_Worker"] = []
"""The threads that wait for a call. Whoever removes one decides what it does next, so no lock is needed."""
os.register_at_fork(after_in_child=_idle_workers.clear)


def run_in_daemon_thread(call: Callable[[], Any], interrupt_on_cancel: bool = False) -> asyncio.Future[Any]:
    """Run `call` at once in an idle daemon thread, or else in a new one, and return a future of its result.

    Threads cannot be canceled, so in a pool of fixed size a few hung calls would block all other calls. Starting a
    thread for every call would block the event loop for longer than most rewards and tools take.

    Args:
        interrupt_on_cancel: Raise `SystemExit` in `call` if the future is canceled, so that an infinite loop ends.
    """
    job = _start_job(call)
    result = asyncio.wrap_future(job.future)
    if interrupt_on_cancel:
        result.add_done_callback(lambda _: job.interrupt_call())
    return result


def call_with_timeout[T](call: Callable[[], T], timeout_seconds: float, timeout_error: Exception) -> T:
    """Run `call` in a daemon thread and return its result, or interrupt it and raise `timeout_error`."""
    job = _start_job(call)
    if not wait([job.future], timeout_seconds).done:
        job.interrupt_call()
        raise timeout_error
    return job.future.result()


def raise_in_thread(thread: threading.Thread, error_type: type[BaseException]) -> None:
    """Raise `error_type` in `thread` as soon as it executes Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(error_type))


def _start_job(call: Callable[[], Any]) -> "_Job":
    try:
        worker = _idle_workers.pop()
    except IndexError:
        worker = _Worker()
    job = _Job(call, worker)
    worker.jobs.put(job)
    if worker.ident is None:
        worker.start()
    return job


class _Job:
    """One call, which ends either by returning or by being interrupted."""

    def __init__(self, call: Callable[[], Any], thread: threading.Thread) -> None:
        self.call = call
        self._thread = thread
        self.future: Future[Any] = Future()
        self.future.set_running_or_notify_cancel()
        self._end_lock = threading.Lock()

    def try_to_end(self) -> bool:
        """Return True to the first caller only, so that an interrupt never reaches the thread's next job."""
        return self._end_lock.acquire(blocking=False)

    def interrupt_call(self) -> None:
        """Raise `SystemExit` in the call, unless it has returned."""
        if self.try_to_end():
            raise_in_thread(self._thread, SystemExit)


class _Worker(threading.Thread):
    """A daemon thread that runs jobs until it is interrupted, or has been idle for `IDLE_TIMEOUT_SECONDS`."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()

    def run(self) -> None:
        while True:
            try:
                if not self._run_job(self.jobs.get(timeout=IDLE_TIMEOUT_SECONDS)):
                    return
            except queue.Empty:
                with contextlib.suppress(ValueError):  # Otherwise a caller has just taken this worker.
                    _idle_workers.remove(self)
                    return

    def _run_job(self, job: _Job) -> bool:
        """Run `job` without earlier jobs' context or event loop, and return whether the thread may run another."""
        asyncio.set_event_loop(None)  # An earlier job may have set a loop and closed it.
        try:
            finish = functools.partial(job.future.set_result, contextvars.Context().run(job.call))
        except (Exception, SystemExit) as error:
            finish = functools.partial(job.future.set_exception, error)
        is_reusable = job.try_to_end()
        if is_reusable:
            _idle_workers.append(self)  # Before the result, so that the caller's next call finds it.
        finish()
        return is_reusable
