"""Terminal output: messages, progress bars and transcripts. It goes to stderr, which leaves stdout for results.

Code in the driver process reports through `logger`. Each record is printed by the `Console` that is active in the
current context, so that concurrent commands keep their own `quiet` settings. The user's logging configuration
neither receives nor hides its messages.
"""

import contextlib
import errno
import logging
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import IO, Any

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from marl.records import Episode, Metrics, ToolCall

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
ETA_WINDOW_STEPS = 20
"""The number of recent training steps from which the remaining time is estimated."""
STEP_SCORES = {"reward": "reward", "loss": "loss", "teacher_kl": "teacher KL"}
"""The label of each metric that a step's line shows, if the step has it."""


class _DriverLogger(logging.Logger):
    """A logger outside the `logging` hierarchy, which neither `logging.disable` nor a logging config affects."""

    def isEnabledFor(self, level: int) -> bool:
        return True


logger = _DriverLogger("marl.driver")
_active_console: ContextVar["Console | None"] = ContextVar("active_console", default=None)


def escape_control_characters(text: str) -> str:
    """Replace control characters and lone surrogates, so that a model or a document cannot control the terminal."""
    return CONTROL_CHARACTERS.sub("\ufffd", text)


def format_transcript(episode: Episode) -> str:
    """Return the question, the turns and tool calls in order, and the changes, answer and rewards of `episode`.

    A turn's input is included unless it is the question, or the result of the tool call above it.
    """
    calls_by_turn_count = defaultdict(list)
    for call in episode.calls:
        calls_by_turn_count[len(episode.turns) if call.turn_count is None else call.turn_count].append(call)
    lines = [f"Question: {episode.task.question}", *map(_format_call, calls_by_turn_count[0])]
    for index, turn in enumerate(episode.turns):
        is_input_shown = turn.agent == episode.turns[0].agent and (index == 0 or calls_by_turn_count[index])
        if turn.message and not (is_input_shown and episode.task.question):
            lines.append(f"  {turn.role} reads: {_truncate_middle(turn.message)}")
        lines.append(f"  {turn.role}: {_truncate_middle(turn.prefill + turn.text)}")
        lines += map(_format_call, calls_by_turn_count[index + 1])
    round_notes = [note for note in episode.notes if note["kind"] == "round"]
    for note in round_notes:
        for change in note.get("changes", ()):
            before = _truncate_middle(change["before"] or "(new)")
            after = _truncate_middle(change["after"])
            lines.append(f"  round {note['number']}, step {change['step'] or 'of the answer'}: {before} -> {after}")
    expected = f" (expected: {' | '.join(episode.task.answers)})" if episode.task.answers else ""
    lines.append(f"Answer: {episode.answer}{expected}")
    if rewards := [f"{name} {value:.3f}" for name, value in episode.scores.items() if name.startswith("reward")]:
        lines.append(f"Scores: {', '.join(rewards)}")
    return escape_control_characters("\n".join(lines))


def format_scores(metrics: Metrics) -> str:
    """Return a one-line summary of an evaluation's metrics."""
    if "eval/loss" in metrics:
        return f"loss {_format_mean(metrics['eval/loss'])} on {metrics['eval/count']} conversations"
    failures = f"; {metrics['eval/failed']} episodes failed and are not scored" if metrics["eval/failed"] else ""
    scores = f"F1 {metrics['eval/f1']:.3f}, EM {metrics['eval/em']:.3f}, reward {metrics['eval/reward']:.3f}"
    if metrics.get("eval/teacher_kl") is not None:
        scores += f", teacher KL {metrics['eval/teacher_kl']:.3f}"
    return f"{scores} on {metrics['eval/questions']} questions{failures}"


class _DetachableStream:
    """Wraps a stream, and discards its output once its terminal has hung up or its pipe has no reader."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            with open(os.devnull, "wb") as null_file:  # noqa: PTH123
                os.dup2(null_file.fileno(), self._stream.fileno())


class _Terminal(rich.console.Console):
    """A console that survives a dropped connection, which would otherwise interrupt a step before it is saved."""

    @property  # type: ignore[misc]
    def file(self) -> Any:
        return _DetachableStream(super().file)


class Console:
    """Prints messages and progress bars to stderr, unless `quiet` is set."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._terminal = _Terminal(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn())
        self._progress = Progress(*columns, console=self._terminal, transient=True, redirect_stdout=False)
        self._step_seconds: deque[float] = deque(maxlen=ETA_WINDOW_STEPS)

    @property
    def is_active(self) -> bool:
        """Whether this console prints the messages of the current context."""
        return _active_console.get() is self

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Print the messages of `logger` on this console during the block, and in the asyncio tasks that it starts."""
        token = _active_console.set(self)
        try:
            yield
        finally:
            _active_console.reset(token)

    def info(self, text: str) -> None:
        """Log `text` with this console active."""
        with self.activate():
            logger.info(text)

    def print_message(self, text: str) -> None:
        """Print `text` above any progress bars, without logging it."""
        self._terminal.print(escape_control_characters(text))

    @contextlib.contextmanager
    def show_progress(self, description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Show a progress bar during the block, and yield a function that sets its completed count."""
        starts_display = not self._progress.tasks and self._terminal.is_terminal
        task_id = self._progress.add_task(description, total=total)
        try:
            with self._progress if starts_display else contextlib.nullcontext():
                yield lambda completed_count: self._progress.update(task_id, completed=completed_count)
        finally:
            self._progress.remove_task(task_id)

    def report_step(self, metrics: Metrics, total_steps: int) -> None:
        """Report a training step's main metrics, duration and throughput, and the estimated remaining time."""
        self._step_seconds.append(metrics["seconds"])
        remaining_steps = total_steps - metrics["step"]
        remaining_time = timedelta(seconds=round(remaining_steps * sum(self._step_seconds) / len(self._step_seconds)))
        scores = [f"{label} {_format_mean(metrics[name])}" for name, label in STEP_SCORES.items() if name in metrics]
        is_supervised = "loss" in metrics
        tokens_per_second = metrics["tokens/learned_per_second" if is_supervised else "tokens/sampled_per_second"]
        if not is_supervised:
            scores.append(_format_policy_metrics(metrics))
        step = f"{metrics['step']:>{len(str(total_steps))}}/{total_steps}"
        self.info(
            f"step {step}  {'  '.join(scores)}  {metrics['seconds']:5.1f} s  "
            f"{tokens_per_second:6,.0f} tokens/s  {remaining_time} left"
        )


class _ConsoleHandler(logging.Handler):
    """Prints each record on the active console, or on a default console if none is active."""

    def emit(self, record: logging.LogRecord) -> None:
        console = _active_console.get() or Console()
        console.print_message(record.getMessage())


def _format_call(call: ToolCall) -> str:
    result = call.result if isinstance(call.result, str) else " | ".join(passage.text for passage in call.result)
    arguments = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
    return f"  {call.tool}({_truncate_middle(arguments)}) gave: {_truncate_middle(result)}"


def _format_policy_metrics(metrics: Metrics) -> str:
    """Return the entropy per trained token, the tokens per reply and `logprob_gap`, each over all roles."""
    fields = {
        "entropy": (_average_over_roles(metrics, "entropy", "targets"), ".2f"),
        "reply_tokens": (_average_over_roles(metrics, "reply_tokens", "turns"), ".0f"),
        "logprob_gap": (metrics.get("logprob_gap"), ".1e"),
    }
    return "  ".join(
        f"{name} {'none' if value is None else format(value, spec)}" for name, (value, spec) in fields.items()
    )


def _average_over_roles(metrics: Metrics, name: str, weight_name: str) -> float | None:
    """Return the mean of the metrics `ROLE/name`, weighted by `ROLE/weight_name`, or None if no role has both."""
    roles = [
        key.partition("/")[0] for key, value in metrics.items() if key.partition("/")[2] == name and value is not None
    ]
    weights = {role: metrics.get(f"{role}/{weight_name}") or 0 for role in roles}
    total_weight = sum(weights.values())
    return sum(metrics[f"{role}/{name}"] * weights[role] for role in roles) / total_weight if total_weight else None


def _format_mean(value: float | None) -> str:
    return "none " if value is None else f"{value:.3f}"


def _truncate_middle(text: str, max_length: int = 400) -> str:
    """Collapse the whitespace of `text`, and keep only its start and end if it exceeds `max_length` characters."""
    text = " ".join(text.split())
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]} [...] {text[-max_length // 2 :]}"


logger.addHandler(_ConsoleHandler(logging.INFO))
