"""One term of a reward: calls its function, and validates and names the numbers that it returns."""

import asyncio
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from marl.errors import UserError
from marl.records import Episode
from marl.rewards.conventions import Convention, RewardContext, RewardSignature
from marl.rewards.math_verify_timeout import patch_math_verify_timeout
from marl.system.threads import run_in_daemon_thread

MAX_THREADS_PER_TERM = 32
MAX_QUOTED_CHARACTERS = 300


@dataclass(frozen=True)
class TermValue:
    """What a reward function returned for one episode."""

    score: float
    parts: dict[str, float]
    """The other numbers of a returned mapping, which are only reported."""


class RewardTerm:
    """One term of a weighted sum of rewards.

    Raises:
        TypeError: `function` follows no calling convention.
    """

    def __init__(self, function: Callable[..., Any], weight: float = 1.0) -> None:
        self.weight = weight
        self.signature = RewardSignature(function)
        self._is_built_in = str(getattr(function, "__module__", "")).startswith("marl.rewards.")
        self._runs_in_thread = not (self._is_built_in or inspect.iscoroutinefunction(function))
        self._thread_slots = asyncio.Semaphore(MAX_THREADS_PER_TERM)

    async def compute_values(
        self, name: str, episodes: Sequence[Episode], context: RewardContext
    ) -> list[TermValue | None]:
        """Call the function once, and return its value for each episode, or None where the term does not apply."""
        task = episodes[0].task
        if self._is_built_in and not task.is_labeled:
            return [None] * len(episodes)
        self.signature.validate_columns(task, name)
        if not self._is_built_in:
            patch_math_verify_timeout()
        scores_group = self.signature.scores_group
        try:
            result = await self._call_function(self.signature.bind_arguments(episodes, context))
        except Exception as error:
            subject = "the answers" if scores_group else f"the answer {episodes[0].answer[:MAX_QUOTED_CHARACTERS]!r}"
            error.add_note(f"The reward was scoring {subject} to task {task.id}.")
            raise
        describe_result = functools.partial(_describe_result, name, task.id)
        values = _to_list(result) if scores_group else [result]
        if not isinstance(values, list) or len(values) != len(episodes):
            raise UserError(f"{describe_result(result)} It must be a list of {len(episodes)} values, one per episode.")
        return [self._parse_value(value, context.logged_metrics, describe_result) for value in values]

    async def _call_function(self, call: Callable[[], Any]) -> Any:
        """Return the result of `call`. A user's synchronous function runs in a thread, because it may be slow."""
        if self._runs_in_thread:
            async with self._thread_slots:
                result = await run_in_daemon_thread(call, interrupt_on_cancel=True)
        else:
            result = call()
        return await result if inspect.isawaitable(result) else result

    def _parse_value(
        self, value: Any, logged_metrics: Mapping[str, Any], describe_result: Callable[[Any], str]
    ) -> TermValue | None:
        if value is None and self.signature.convention is Convention.TRL:
            return None
        entries = {**logged_metrics, **value} if isinstance(value, Mapping) else {**logged_metrics, "score": value}
        parts = {str(key): float(item) for key, item in entries.items() if is_finite_number(item)}
        if "score" not in parts:
            raise UserError(f"{describe_result(value)} It must be a finite number, or a mapping with one as `score`.")
        return TermValue(parts.pop("score"), parts)


def is_finite_number(value: Any) -> bool:
    """Return whether `value` is a finite real number or a boolean, which may be a NumPy or torch scalar."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return isinstance(value, Real) and math.isfinite(value)


def _to_list(result: Any) -> Any:
    """Convert a tuple, an array or a tensor to a list. Return any other `result` unchanged."""
    if isinstance(result, tuple):
        return list(result)
    return result.tolist() if hasattr(result, "tolist") else result


def _describe_result(reward_name: str, task_id: str, result: Any) -> str:
    return f"The reward {reward_name} is {repr(result)[:MAX_QUOTED_CHARACTERS]} for task {task_id}."
