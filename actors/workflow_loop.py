"""The event loop on which a process runs workflows. It survives a workflow that blocks it or calls `sys.exit`.

Episodes share one loop, so that they can share clients and locks. It has its own thread, which leaves the actor's loop
free for health checks. When one callback runs for too long, a watchdog thread fails that callback's episode and raises
an exception in it, which ends a loop in Python code. A blocking call such as `time.sleep` cannot be interrupted outside
the main thread. In that case the event loop moves to a new thread, and the old thread ends when the call returns.

A synchronous client of the gateway blocks the loop that must answer it. Its callback is suspended: the loop moves to a
new thread, and moves back just before the response is sent. So only one thread at a time runs the loop's callbacks.

This is the only module that uses private parts of asyncio: `_ready`, `_run_once`, `_write_to_self`, `_enter_task` and
`_leave_task`.
"""

import asyncio
import contextlib
import faulthandler
import math
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from marl.rollout.episode_scope import CURRENT_SCOPE, LOGGER, BlockingInterrupt, EpisodeScope, Stack
from marl.system.threads import raise_in_thread

POLL_SECONDS = 0.1
SETUP_TIMEOUT_SECONDS = 600
"""The minimum timeout of an import, and of a callback outside any episode. Both can be slow without being stuck."""
STACK_DUMP_SECONDS = 60
SUSPENSION_POLL_SECONDS = 0.002
MAX_EXECUTOR_THREADS = 4096
"""For `asyncio.to_thread`, where a synchronous client holds a thread until its reply arrives. asyncio's default of at
most 32 would limit the concurrent requests, and deadlock those that need a thread to resolve an endpoint's host."""
BLOCKING_FUNCTIONS = {
    "httpcore": {"read"},
    "httpcore2": {"read"},
    "socket": {"readinto"},
    "selectors": {"select"},
    "subprocess": {"communicate", "_try_wait", "_wait"},
    "threading": {"wait", "join", "_wait_for_tstate_lock"},
}
"""By package, the functions in which a thread waits for an HTTP response, a subprocess or another thread."""


@dataclass(slots=True)
class RunningCallback:
    """The callback that the loop is executing, and its start on the `time.monotonic` clock."""

    handle: asyncio.Handle
    start_time: float


class SuspendedCallback(NamedTuple):
    """A callback that waits for the gateway in a thread that no longer runs the loop."""

    handle: asyncio.Handle
    thread: threading.Thread
    task: asyncio.Task[Any] | None


class ReadyQueue(deque[asyncio.Handle]):
    """asyncio's queue of callbacks. It records the one that is running, and serves only the loop's current thread."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()
        self.thread = threading.current_thread()
        self.running: RunningCallback | None = None
        self.suspended: dict[EpisodeScope | None, list[SuspendedCallback]] = {}

    def popleft(self) -> asyncio.Handle:
        with self.lock:
            self.end_callback()
            if not self:  # A thread that was suspended has an outdated count of callbacks, so restart its iteration.
                raise SystemExit
            handle = super().popleft()
            self.running = RunningCallback(handle, time.monotonic())
        return handle

    def end_callback(self) -> None:
        """Record that no callback is running, or exit from a thread that was replaced. Requires `lock`."""
        if not self.is_current_thread():
            # A suspended callback can end without a response, for example if its client times out.
            for callbacks in self.suspended.values():
                callbacks[:] = [callback for callback in callbacks if callback.thread is not threading.current_thread()]
            raise SystemExit
        self.running = None

    def is_current_thread(self) -> bool:
        return self.thread.ident == threading.get_ident()


class WorkflowLoop(asyncio.SelectorEventLoop):
    """Starts at construction and runs until the process ends. Submit work to it with `run_on_loop`."""

    def __init__(self, timeout_seconds: float = math.inf, setting_name: str = "") -> None:
        """Limit each callback to `timeout_seconds`. Error messages name `setting_name` as the setting to raise."""
        super().__init__()
        self._ready = ReadyQueue()
        self.set_default_executor(ThreadPoolExecutor(MAX_EXECUTOR_THREADS))
        self._timeout_seconds = timeout_seconds
        self._setting_name = setting_name
        self._blocked_seconds = 0.0
        self._last_import_time = -math.inf
        self._replaced_threads: list[threading.Thread] = []
        self._request_counts: Counter[EpisodeScope | None] = Counter()
        """The number of gateway requests in flight, for each episode that has any. Requires `_ready.lock`."""
        self._has_requests = threading.Event()
        if sys.version_info < (3, 14) and not isinstance(
            asyncio.get_event_loop_policy(), asyncio.DefaultEventLoopPolicy
        ):
            # Ray installs uvloop's policy, which lacks the child watcher that this loop needs for subprocesses.
            asyncio.get_event_loop_policy().get_child_watcher = asyncio.DefaultEventLoopPolicy().get_child_watcher
        self._start_thread()
        threading.Thread(target=self._run_suspender, name="workflow-suspender", daemon=True).start()
        if math.isfinite(timeout_seconds):
            threading.Thread(target=self._run_watchdog, name="workflow-watchdog", daemon=True).start()

    def submit_request[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a gateway request of the current context's episode, even if that episode blocks the loop to await it."""
        scope = CURRENT_SCOPE.get(None)
        with self._ready.lock:
            self._request_counts[scope] += 1
            self._has_requests.set()
        future = asyncio.run_coroutine_threadsafe(coroutine, self)
        future.add_done_callback(lambda _: self._end_request(scope))
        return future

    def time(self) -> float:
        """Exclude the time lost to aborted episodes, so that it does not count against other episodes' timeouts."""
        return time.monotonic() - self._blocked_seconds

    def is_running(self) -> bool:
        """Return False only to the thread that is about to call `run_forever`."""
        if not isinstance(self._ready, ReadyQueue):  # The base class asks during construction.
            return False
        return not self._ready.is_current_thread() or asyncio._get_running_loop() is self

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        """Ignore a replaced thread, in which Python 3.12 reports that the blocked task is no longer the current one."""
        if threading.current_thread() not in self._replaced_threads:
            super().default_exception_handler(context)

    def _run_once(self) -> None:
        with self._ready.lock:
            self._ready.end_callback()
        super()._run_once()  # type: ignore[misc]

    def _write_to_self(self) -> None:
        """Wake the loop unless it is running a callback, after which it checks its queue. A write releases the GIL."""
        if self._ready.running is None:
            super()._write_to_self()  # type: ignore[misc]

    def _start_thread(self) -> None:
        self._ready.running = None
        self._ready.thread = threading.Thread(target=self._run_thread, name="workflows", daemon=True)
        self._ready.thread.start()

    def _run_thread(self) -> None:
        # Before Python 3.14 the current task belongs to the loop, not the thread, so the blocked one is still current.
        if sys.version_info < (3, 14):
            blocked_task = asyncio.current_task(self)
            if blocked_task:
                asyncio.tasks._leave_task(self, blocked_task)
        while self._ready.is_current_thread():
            # asyncio stores a task's SystemExit for the code that awaits the task, and then raises it from here too.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.run_forever()
        self.call_soon_threadsafe(lambda: None)  # Wake the new thread for callbacks that this one has scheduled.

    def _run_suspender(self) -> None:
        """Move the loop to a new thread whenever it is blocked by an episode that has a request in flight."""
        while self._has_requests.wait():
            time.sleep(SUSPENSION_POLL_SECONDS)
            with self._ready.lock:
                callback = self._ready.running
                scope = callback.handle.get_context().get(CURRENT_SCOPE) if callback else None
                if callback and scope in self._request_counts and _is_waiting(self._ready.thread):
                    suspended = SuspendedCallback(callback.handle, self._ready.thread, asyncio.current_task(self))
                    self._ready.suspended.setdefault(scope, []).append(suspended)
                    self._start_thread()

    def _end_request(self, scope: EpisodeScope | None) -> None:
        """After an episode's last request, move the loop back to the thread of its suspended callback."""
        if not self._ready.is_current_thread():
            self.call_soon_threadsafe(self._end_request, scope)
            return
        with self._ready.lock:
            self._request_counts[scope] -= 1
            if self._request_counts[scope]:
                return
            del self._request_counts[scope]
            if not self._request_counts:
                self._has_requests.clear()
            if callbacks := self._ready.suspended.pop(scope, None):
                # Only one of several can have the loop. The others end in their own threads, as replaced ones do.
                callback = callbacks[-1]
                self._ready.thread = callback.thread
                self._ready.running = RunningCallback(callback.handle, time.monotonic())
                if sys.version_info < (3, 14) and callback.task:
                    asyncio.tasks._enter_task(self, callback.task)

    def _run_watchdog(self) -> None:
        """Check the running callback every `POLL_SECONDS`, until the process exits."""
        while True:
            # Native code that holds the GIL stops this thread too. The log then shows where, without needing the GIL.
            faulthandler.dump_traceback_later(STACK_DUMP_SECONDS, file=2)
            for _ in range(50):
                time.sleep(POLL_SECONDS)
                self._check_callback()
            self._replaced_threads = [thread for thread in self._replaced_threads if thread.is_alive()]
            for thread in self._replaced_threads:  # A bare `except:` may have caught the first interrupt.
                raise_in_thread(thread, BlockingInterrupt)

    def _check_callback(self) -> None:
        """Abort the running callback's episode if it has exceeded the timeout, and get the loop running again."""
        callback = self._ready.running
        thread = self._ready.thread
        if callback is None or time.monotonic() - callback.start_time < min(POLL_SECONDS, self._timeout_seconds):
            return
        with self._ready.lock:
            if self._ready.running is not callback:
                return
            elapsed_seconds = time.monotonic() - callback.start_time
            stack = _get_stack(thread)
            scope = callback.handle.get_context().get(CURRENT_SCOPE)
            if any(frame.f_code.co_name == "_find_and_load" for frame, _ in stack):
                self._last_import_time = time.monotonic()
            # The timeout starts again after an import, or a callback would fail as soon as a slow import ends.
            is_setup = scope is None or time.monotonic() - self._last_import_time < self._timeout_seconds
            if elapsed_seconds < self._timeout_seconds or (is_setup and elapsed_seconds < SETUP_TIMEOUT_SECONDS):
                return
            self._blocked_seconds += elapsed_seconds
            cause = f"blocked the event loop for {elapsed_seconds:.1f} s"
            if scope:
                scope.abort(cause, stack, f"Use `await asyncio.to_thread(...)` there, or raise {self._setting_name}.")
            else:
                LOGGER.error("A callback %s:\n%s", cause, "".join(traceback.StackSummary.extract(iter(stack)).format()))
            raise_in_thread(thread, BlockingInterrupt)
        time.sleep(POLL_SECONDS)
        with self._ready.lock:
            if self._ready.running is callback:
                self._blocked_seconds += POLL_SECONDS
                self._replaced_threads.append(thread)
                self._start_thread()


async def run_on_loop[T](loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on another thread's loop. Cancelling the caller cancels `coroutine`."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


def _is_waiting(thread: threading.Thread) -> bool:
    """Return whether the innermost frame of `thread` is one of `BLOCKING_FUNCTIONS`."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return False
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return frame.f_code.co_name in BLOCKING_FUNCTIONS.get(package, ())


def _get_stack(thread: threading.Thread) -> Stack:
    frame = sys._current_frames().get(thread.ident or 0)
    return list(traceback.walk_stack(frame))[::-1] if frame else []
