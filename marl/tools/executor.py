"""Run tool calls: validate arguments, deduplicate and cache calls, and classify errors as bad calls or outages."""

import asyncio
import contextlib
import functools
import inspect
import json
import logging
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from marl.errors import BadCall, Outage, UnknownNameError, UserError
from marl.network.rate_limiter import RateLimiter
from marl.network.retry import call_with_backoff
from marl.plugins.signatures import build_arguments_model
from marl.plugins.tool_specs import build_tool_spec
from marl.records import Passage, ToolCall, ToolSpec
from marl.system.threads import run_in_daemon_thread
from marl.system.tracebacks import TracebackFilter
from marl.text.unicode import replace_surrogates

LOGGER = logging.getLogger("marl")
ToolResult = str | tuple[Passage, ...]
MAX_THREADS_PER_TOOL = 64
MAX_CACHED_CHARACTERS = 2**28
ARGUMENT_NAME_ERROR_TYPES = ("missing", "extra_forbidden")
"""The pydantic error types of a missing and of an unknown argument."""


@dataclass(frozen=True)
class Tool:
    """A sync or async function that returns text, passages or a JSON-serializable value, with its call options."""

    function: Callable[..., Any]
    timeout: float | None = None
    """Seconds allowed for each attempt. None selects the executor's default."""
    rate: float | None = None
    """The maximum number of calls per second."""
    cache: bool = False
    """Whether identical calls share a result, which is wrong for a function that is random or has state."""
    concurrency: int | None = None
    """The maximum number of calls in flight."""
    spec: ToolSpec | None = None
    """Set for a function that validates its own arguments. Otherwise its signature describes and validates them."""


class ToolExecutor:
    """Run calls to named tools with rate limits, retries and an LRU cache of results.

    Args:
        timeout: Seconds allowed for each attempt of a tool that has no timeout of its own.
        cache_size: The maximum number of cached results. 0 also disables the deduplication of calls in flight.
    """

    def __init__(self, tools: Mapping[str, Tool | Callable[..., Any]], timeout: float, cache_size: int) -> None:
        self._tools = {name: tool if isinstance(tool, Tool) else Tool(tool) for name, tool in tools.items()}
        self.specs = tuple(tool.spec or build_tool_spec(name, tool.function) for name, tool in self._tools.items())
        self.rate_limit_fraction = 1.0
        """This executor's fraction of each rate limit, when several executors call the same services."""
        self.exit_stack = contextlib.ExitStack()
        """The resources that `close` releases."""
        self._argument_models = {
            name: build_arguments_model(tool.function) for name, tool in self._tools.items() if not tool.spec
        }
        self._rate_limiters = {name: self._create_rate_limiter(tool) for name, tool in self._tools.items()}
        self._default_timeout = timeout
        self._cache_size = cache_size
        self._calls_in_flight: dict[str, asyncio.Task[ToolResult]] = {}
        self._cache: OrderedDict[str, ToolResult] = OrderedDict()
        self._cached_character_count = 0
        self._traceback_filter = TracebackFilter()

    async def call(self, request: tuple[str, dict[str, Any]]) -> ToolCall:
        """Run a `(tool name, arguments)` request, or reuse the result of an identical cached or running call.

        Raises:
            BadCall: If the arguments are at fault. The model is shown the message.
            Outage: If the tool still fails after retries.
        """
        name, arguments = request
        if not (self._cache_size and self._tools[name].cache):
            return ToolCall(name, arguments, await self._run_tool(name, arguments), cached=False)
        key = make_cache_key(request)
        if key in self._cache:
            self._cache.move_to_end(key)
            return ToolCall(name, arguments, self._cache[key], cached=True)
        is_duplicate = key in self._calls_in_flight
        if not is_duplicate:
            self._calls_in_flight[key] = asyncio.create_task(self._run_tool(name, arguments))
            self._calls_in_flight[key].add_done_callback(functools.partial(self._cache_result, key))
        return ToolCall(name, arguments, await asyncio.shield(self._calls_in_flight[key]), cached=is_duplicate)

    def close(self) -> None:
        """Stop the tools' subprocesses and close their connections."""
        self.exit_stack.close()

    def _create_rate_limiter(self, tool: Tool) -> RateLimiter:
        default_concurrency = None if inspect.iscoroutinefunction(tool.function) else MAX_THREADS_PER_TOOL
        return RateLimiter(
            tool.concurrency or default_concurrency,
            lambda: 1 / (tool.rate * self.rate_limit_fraction) if tool.rate else 0,
        )

    def _cache_result(self, key: str, task: asyncio.Task[ToolResult]) -> None:
        """Cache the result of a finished call unless it failed, and evict the least recently used results."""
        del self._calls_in_flight[key]
        if task.cancelled() or task.exception():
            return
        self._cache[key] = task.result()
        self._cached_character_count += _count_characters(task.result())
        while len(self._cache) > self._cache_size or self._cached_character_count > MAX_CACHED_CHARACTERS:
            _, evicted_result = self._cache.popitem(last=False)
            self._cached_character_count -= _count_characters(evicted_result)

    async def _run_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Validate `arguments` and call the tool, with its rate limit, timeout and retries."""
        tool = self._tools[name]
        kwargs = self._validate_arguments(name, arguments)
        try:
            return await call_with_backoff(
                functools.partial(_invoke_tool, name, functools.partial(tool.function, **kwargs)),
                timeout=tool.timeout or self._default_timeout,
                name=f"The tool {name}",
                limiter=self._rate_limiters[name].acquire,
            )
        except Outage as outage:
            if outage.tool_traceback and self._traceback_filter.record_traceback(outage.tool_traceback):
                LOGGER.error("%s", outage.tool_traceback)
            raise

    def _validate_arguments(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for the tool's function. Raise `BadCall` if `arguments` are invalid."""
        try:
            json.dumps(arguments, ensure_ascii=False, default=repr).encode()
        except UnicodeEncodeError:  # JSON can encode a lone surrogate, which services reject.
            raise BadCall(f"The arguments for {name} are not valid Unicode.") from None
        if self._tools[name].spec:
            return arguments
        try:
            return self._argument_models[name].model_validate(arguments).to_kwargs()
        except ValidationError as error:
            details = error.errors()
            messages = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in details)
            has_name_error = any(
                len(detail["loc"]) == 1 and detail["type"] in ARGUMENT_NAME_ERROR_TYPES for detail in details
            )
            error_type = UnknownNameError if has_name_error else BadCall
            raise error_type(f"Bad arguments for {name}. {'. '.join(messages)}.") from None


async def _invoke_tool(name: str, call: Callable[[], Any]) -> ToolResult:
    """Make one attempt at `call`. Convert an unexpected error to an `Outage` that has its traceback."""
    try:
        value = call() if inspect.iscoroutinefunction(call) else await run_in_daemon_thread(call)
        if inspect.isawaitable(value):  # A sync decorator around an async function also returns an awaitable.
            value = await value
        if isinstance(value, Iterator):
            value = await run_in_daemon_thread(functools.partial(list, value))
        return _to_tool_result(value)
    except (BadCall, Outage, UserError):
        raise
    except (Exception, SystemExit) as error:
        hint = "If the model's arguments caused this, raise marl.BadCall in the tool."
        outage = Outage(f"The tool {name} failed: {error!r}. {hint}")
        outage.tool_traceback = replace_surrogates("".join(traceback.format_exception(error)).rstrip())
        raise outage from error


def make_cache_key(request: tuple[str, dict[str, Any]]) -> str:
    """Serialize a `(tool name, arguments)` request to a key that does not depend on the order of the arguments."""
    return json.dumps(request, sort_keys=True, default=repr)


def _to_tool_result(value: Any) -> ToolResult:
    """Convert a tool's return value to a tuple of passages or to text. Other values are serialized as JSON."""
    if isinstance(value, Passage):
        return (value,)
    if isinstance(value, list | tuple) and all(isinstance(item, Passage) for item in value):
        return tuple(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_to_jsonable)


def _to_jsonable(value: Any) -> Any:
    """Convert `value` for `json.dumps`. Arrays become lists, because `str` elides the middle of a long array."""
    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value, fallback=str)


def _count_characters(result: ToolResult) -> int:
    return len(result) if isinstance(result, str) else sum(len(passage.text) for passage in result)
