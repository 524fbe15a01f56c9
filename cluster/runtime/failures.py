"""Describes actor failures, and limits the restarts that follow them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import ray

from marl.errors import UserError

ACTOR_ERRORS = (ray.exceptions.RayError, TimeoutError)
"""The exceptions of a call to an actor that has failed, died or timed out."""
MAX_CONSECUTIVE_FAILURES = 5


class RestartLimiter:
    """Counts consecutive failures. The count resets whenever the value of `get_progress` changes."""

    def __init__(self, get_progress: Callable[[], int]) -> None:
        self._get_progress = get_progress
        self._last_progress = get_progress()
        self._failure_count = 0

    def record_failure(self) -> bool:
        """Record a failure, and return True if there have been `MAX_CONSECUTIVE_FAILURES` without progress."""
        progress = self._get_progress()
        if progress != self._last_progress:
            self._last_progress = progress
            self._failure_count = 0
        self._failure_count += 1
        return self._failure_count >= MAX_CONSECUTIVE_FAILURES


def format_actor_failure(error: BaseException, timeout_seconds: float) -> str:
    """Return a one-line reason for an actor's failure. `timeout_seconds` is the value of `cluster.hang`."""
    if isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    elif isinstance(error, TimeoutError):
        return f"The actor did not respond within cluster.hang={timeout_seconds:g} s."
    elif isinstance(error, ray.exceptions.RayActorError):
        if error.actor_init_failed:  # For example, its node lacks a package.
            return f"The actor failed to start: {str(error).strip().splitlines()[-1]}"
        return "The actor's process or node died."
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


@contextlib.contextmanager
def translate_ray_errors(log_directory: Path | None) -> Iterator[None]:
    """Unwrap a remote `UserError` or out-of-memory error. Add the log location to any other remote exception."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise error.cause from None
        if type(error.cause).__name__ == "OutOfMemoryError":
            hint = "Lower learner.pack_tokens or the roles' max_context, or use more GPUs."
            raise UserError(f"A GPU ran out of memory. {hint} {str(error.cause)[:200]}") from None
        location = log_directory or "Ray's log directory, under /tmp/ray by default"
        error.add_note(f"The actors' logs are in {location}.")
        raise
