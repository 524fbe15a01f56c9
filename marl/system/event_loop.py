"""Runs a coroutine from synchronous code, also in a notebook, whose thread already has a running event loop."""

import asyncio
import contextlib
import contextvars
import functools
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from marl.errors import UserError


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a new event loop and return its result, even if this thread has a running loop.

    In a script's main thread, SIGTERM and SIGHUP cancel `coroutine` as Ctrl-C does, and the process then exits with
    128 plus the signal's number.
    """
    if _has_running_loop():
        return _run_in_thread(coroutine)
    if threading.current_thread() is not threading.main_thread():
        return asyncio.run(coroutine)
    return _run_with_signal_handlers(coroutine)


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _run_with_signal_handlers[T](coroutine: Coroutine[Any, Any, T]) -> T:
    received_signal = None
    previous_handlers = {signal.SIGTERM: signal.getsignal(signal.SIGTERM)}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # `nohup` ignores it, and a program may handle it itself.
        previous_handlers[signal.SIGHUP] = signal.SIG_DFL

    async def run_coroutine() -> T:
        loop = asyncio.get_running_loop()
        task = asyncio.current_task()

        def handle_signal(signal_number: int, _: Any) -> None:
            nonlocal received_signal
            if task and not received_signal:  # Job schedulers and shells send a signal more than once.
                received_signal = signal_number
                loop.call_soon_threadsafe(task.cancel)

        for signal_number in previous_handlers:
            signal.signal(signal_number, handle_signal)
        return await coroutine

    try:
        result = asyncio.run(run_coroutine())
    except UserError:
        raise
    except BaseException:  # Not only CancelledError: the signal may also have killed a cluster's actors.
        if not received_signal:
            raise
    finally:
        if not received_signal:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler or signal.SIG_DFL)
    if received_signal:  # The coroutine may have returned before it could be cancelled.
        raise SystemExit(128 + received_signal)
    return result


def _run_in_thread[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` in a new thread. If the waiting thread is interrupted, cancel it and wait for its cleanup."""
    cancel_callback: Future[Callable[[], object]] = Future()

    async def run_coroutine() -> T:
        task = asyncio.ensure_future(coroutine)
        cancel_callback.set_result(functools.partial(task.get_loop().call_soon_threadsafe, task.cancel))
        return await task

    with ThreadPoolExecutor(1) as executor:
        # The coroutine keeps the caller's context variables, as it would in the caller's thread.
        context = contextvars.copy_context()
        future = executor.submit(lambda: context.run(asyncio.run, run_coroutine()))
        try:
            wait([future])
        except BaseException:
            with contextlib.suppress(RuntimeError):  # The event loop has already closed.
                cancel_callback.result()()
            with contextlib.suppress(asyncio.CancelledError):
                future.result()  # Propagate an error in the cleanup, such as a failed checkpoint save.
            raise
    return future.result()
