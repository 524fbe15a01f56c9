"""Makes math-verify usable in a user's reward function, which never runs in the main thread.

Its timeouts use `SIGALRM`, so `parse` and `verify` raise in any other thread. Rewards written for TRL often catch every
exception, and would then score all answers 0.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from marl.system.threads import raise_in_thread

MODULE_NAMES = ("math_verify.parser", "math_verify.grader")
"""The modules that look up the decorator `timeout` in each call."""

_call_lock = threading.RLock()
"""Serializes the calls, so that they do not spend their timeouts waiting for each other's hold on the GIL."""


def patch_math_verify_timeout() -> None:
    """Replace math-verify's `timeout` with one that works in any thread, if the library has been imported."""
    for name in MODULE_NAMES:
        if module := sys.modules.get(name):
            vars(module)["timeout"] = _create_timeout_decorator


def _create_timeout_decorator(timeout_seconds: float | None = 10) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    seconds = timeout_seconds or 0

    def decorate_function(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_with_timeout(*args: Any, **kwargs: Any) -> Any:
            from math_verify.errors import TimeoutException

            with _call_lock:
                timer = threading.Timer(seconds, raise_in_thread, [threading.current_thread(), TimeoutException])
                timer.daemon = True
                timer.start()
                try:
                    return function(*args, **kwargs)
                finally:
                    timer.cancel()
                    timer.join()  # If the timer has fired, its exception must arrive before this call returns.

        return call_with_timeout if seconds > 0 else function

    return decorate_function
