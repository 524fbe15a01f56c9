"""Isolates episodes, so that a timeout, a blocked event loop or `sys.exit` fails only the episode that caused it."""

import asyncio
import contextvars
import logging
import sysconfig
import traceback
from collections.abc import Callable, Coroutine, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from marl.engine import Generate, Reply, Request
from marl.records import Episode, Task

ABORTED_NOTE_KIND = "episode_aborted"
"""The kind of the note that distinguishes an aborted episode from one that failed in an outage."""
MAX_QUESTION_CHARACTERS = 200
LOGGER = logging.getLogger("marl")
CURRENT_SCOPE = contextvars.ContextVar["EpisodeScope"]("episode_scope")
"""Set in an episode's task, and so inherited by every task that its workflow creates."""

_SOURCE_ROOT = Path(__file__).parents[2]
_LIBRARY_DIRECTORIES = (
    _SOURCE_ROOT / "marl" / "workflows",
    *(_SOURCE_ROOT / package for package in ("marl", "actors", "serve")),
    Path(sysconfig.get_path("purelib")),
    Path(sysconfig.get_path("stdlib")),
)
"""Code that is not the user's, in the order in which a frame is preferred as an episode's location."""

Stack = list[tuple[FrameType, int]]
"""Frames with their line numbers, outermost first."""


class EpisodeAborted(Exception):
    """An episode timed out, blocked the event loop or called `sys.exit`. The message names its question and line."""


class BlockingInterrupt(SystemExit):
    """Raised in code that blocks the loop. As a `SystemExit`, neither `except Exception` nor asyncio catches it."""


class EpisodeScope:
    """Runs one episode in a separate asyncio task, so that the episode can fail even if that task never ends."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._loop = asyncio.get_running_loop()
        self._finished = asyncio.Event()
        self._abort_message: str | None = None
        self._has_failed = False
        self._requesting_tasks: set[asyncio.Task[Any]] = set()
        self.failure_callbacks: set[Callable[[], object]] = set()
        """Called when the episode fails."""

    async def run[T](self, coroutine: Coroutine[Any, Any, T], timeout_seconds: float | None) -> T:
        """Return the result of `coroutine`, or raise `EpisodeAborted`. On any failure, cancel its engine requests."""
        context = contextvars.copy_context()
        context.run(CURRENT_SCOPE.set, self)
        episode_task = asyncio.create_task(self._catch_exit(coroutine), context=context)
        episode_task.add_done_callback(self._record_completion)
        # The task may be cancelled before it starts `coroutine`, which asyncio would report as never awaited.
        episode_task.add_done_callback(lambda _: coroutine.close())
        try:
            try:
                async with asyncio.timeout(timeout_seconds):
                    await self._finished.wait()
            except TimeoutError:
                cause = f"did not finish within rollout.timeout={timeout_seconds:g} s, and was waiting"
                self.abort(cause, list(_walk_awaits(coroutine)))
            if self._abort_message:
                raise EpisodeAborted(self._abort_message)
            return episode_task.result()
        except BaseException:
            self._has_failed = True
            for task in {episode_task, *self._requesting_tasks}:
                task.cancel()
            for callback in list(self.failure_callbacks):
                callback()
            raise

    def abort(self, cause: str, stack: Stack, hint: str = "") -> None:
        """Fail the episode, and log its stack. Only the first call has an effect. Any thread may call it."""
        if self._abort_message:
            return
        frames = traceback.StackSummary.extract(iter(stack))
        message = f"The episode of {describe_task(self._task)} {cause} at {_format_location(frames)}. {hint}"
        self._abort_message = message.rstrip()
        LOGGER.error("%s\n%s", self._abort_message, "".join(frames.format()).rstrip())
        self._loop.call_soon_threadsafe(self._finished.set)

    async def track_request(self, generate: Generate, request: Request) -> Reply:
        """Call `generate` so that the request ends if the episode fails, even from a task that nothing awaits."""
        task = asyncio.current_task()
        if self._has_failed or task is None:
            raise asyncio.CancelledError
        self._requesting_tasks.add(task)
        try:
            return await generate(request)
        finally:
            self._requesting_tasks.discard(task)

    async def _catch_exit[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await `coroutine`, and abort the episode on `SystemExit` or on a cancellation that `run` did not cause."""
        try:
            return await coroutine
        except SystemExit as error:
            # If this episode had blocked the loop itself, it would have been aborted already.
            is_blocked = isinstance(error, BlockingInterrupt)
            cause = "awaited a task that blocked the event loop" if is_blocked else f"called sys.exit({error.code!r})"
            self.abort(cause, list(traceback.walk_tb(error.__traceback__)))
            raise EpisodeAborted(self._abort_message) from None
        except asyncio.CancelledError as error:
            if not self._has_failed:  # It awaited a task that it shares with a failed episode.
                self.abort("awaited a cancelled task", list(traceback.walk_tb(error.__traceback__)))
            raise

    def _record_completion(self, episode_task: asyncio.Task[Any]) -> None:
        if not episode_task.cancelled():
            # Otherwise asyncio logs an aborted episode's exception as never retrieved.
            episode_task.exception()
        self._finished.set()


def bind_to_episode(generate: Generate) -> Generate:
    """Wrap `generate` so that a request is cancelled when the episode that made it fails."""

    async def generate_in_scope(request: Request) -> Reply:
        scope = CURRENT_SCOPE.get(None)
        return await (scope.track_request(generate, request) if scope else generate(request))

    return generate_in_scope


def is_aborted(episode: Episode) -> bool:
    """Return whether `episode` ended with `EpisodeAborted`, as opposed to an outage or a normal end."""
    return episode.error is not None and any(note["kind"] == ABORTED_NOTE_KIND for note in episode.notes)


def describe_task(task: Task) -> str:
    """Return the id and the question of `task` for a message. The id alone can repeat in real datasets."""
    ellipsis = "..." if len(task.question) > MAX_QUESTION_CHARACTERS else ""
    return f"task {task.id} ({task.question[:MAX_QUESTION_CHARACTERS] + ellipsis!r})"


def _walk_awaits(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    """Yield the frame and line number of each coroutine in a suspended await chain, outermost first."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


def _format_location(frames: Iterable[traceback.FrameSummary]) -> str:
    """Return `file:line` of the innermost frame in the user's code, or else in the nearest library."""

    def rank_frame(frame: traceback.FrameSummary) -> int:
        if frame.filename.startswith("<frozen"):
            return len(_LIBRARY_DIRECTORIES)
        path = Path(frame.filename)
        return next((rank for rank, root in enumerate(_LIBRARY_DIRECTORIES) if path.is_relative_to(root)), -1)

    frame = min(reversed(list(frames)), key=rank_frame, default=None)
    return f"{frame.filename}:{frame.lineno}" if frame else "an unknown line"
