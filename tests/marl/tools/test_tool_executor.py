import asyncio
import json
import threading
import time

import numpy as np
import pytest

from marl import BadCall, Outage, Passage, UserError
from marl.tools.executor import Tool, ToolExecutor
from tests.marl.tools.conftest import call_tool

PASSAGE = Passage("1", "Oslo", "A city.")


class DoublingSpy:
    """An executor with one tool that records its arguments and fails on its first `failure_count` invocations."""

    def __init__(self, cache_size=2, failure_count=0):
        self.invocations = []

        # `json` is also the name of an attribute of pydantic's models.
        async def double_number(number: int, json: bool = False):
            """Doubles."""
            self.invocations.append(number)
            await asyncio.sleep(0)
            if len(self.invocations) <= failure_count:
                raise ConnectionError
            return 2 * number

        self.executor = ToolExecutor({"double": Tool(double_number, cache=True)}, timeout=5, cache_size=cache_size)

    def call(self, number):
        return self.executor.call(("double", {"number": number}))


def test_spec_comes_from_the_signature_and_docstring():
    (spec,) = DoublingSpy().executor.specs
    assert spec.description == "Doubles."
    assert json.loads(spec.parameters)["properties"] == {
        "number": {"type": "integer"},
        "json": {"type": "boolean", "default": False},
    }


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: asyncio.sleep(0, "late"), "late"),
        (lambda: PASSAGE, (PASSAGE,)),
        (lambda: (passage for passage in [PASSAGE]), (PASSAGE,)),
        (lambda: np.arange(2000), json.dumps(list(range(2000)))),
        (lambda: {"sizes": {3}, "mean": np.float32(0.5)}, '{"sizes": [3], "mean": 0.5}'),
    ],
    ids=["coroutine", "passage", "generator", "array", "nested"],
)
def test_return_values_are_converted_without_repr(function, expected):
    assert call_tool(ToolExecutor({"tool": function}, timeout=5, cache_size=0), "tool") == expected


def test_parameter_type_without_json_schema_is_rejected():
    def compute_mean(numbers: np.ndarray):
        return numbers.mean()

    with pytest.raises(UserError, match=r"parameters of compute_mean.*ndarray"):
        ToolExecutor({"mean": compute_mean}, timeout=5, cache_size=0)


def test_concurrent_duplicates_are_merged_and_cache_is_lru():
    spy = DoublingSpy()

    async def run_calls():
        calls = await asyncio.gather(spy.call(1), spy.call(1), spy.call(2))
        assert [(call.result, call.cached) for call in calls] == [("2", False), ("2", True), ("4", False)]
        for number in (1, 3, 1, 2):
            await spy.call(number)

    asyncio.run(run_calls())
    assert spy.invocations == [1, 2, 3, 2]


def test_every_call_runs_when_cache_is_disabled():
    spy = DoublingSpy(cache_size=0)

    async def run_calls():
        await asyncio.gather(spy.call(1), spy.call(1))

    asyncio.run(run_calls())
    assert spy.invocations == [1, 1]


def test_retries_are_bounded_and_failures_are_not_cached():
    spy = DoublingSpy(failure_count=4)

    async def run_calls():
        with pytest.raises(Outage, match="ConnectionError"):
            await spy.call(1)
        assert len(spy.invocations) == 3
        assert (await spy.call(1)).result == "2"
        with pytest.raises(BadCall, match="number"):
            await spy.call("many")

    asyncio.run(run_calls())


def test_hung_tool_times_out():
    async def wait_forever():
        await asyncio.Event().wait()

    with pytest.raises(Outage, match="timed out"):
        call_tool(ToolExecutor({"hang": wait_forever}, timeout=0.01, cache_size=1), "hang")


def test_hung_sync_tools_do_not_block_other_tools():
    release_event = threading.Event()
    tools = {"hang": lambda number: release_event.wait(), "divide": lambda number: 1 / number}
    executor = ToolExecutor(tools, timeout=0.2, cache_size=0)

    async def run_calls():
        hung_calls = (executor.call(("hang", {"number": number})) for number in range(70))
        errors = await asyncio.gather(*hung_calls, return_exceptions=True)
        assert {type(error) for error in errors} == {Outage}
        assert (await executor.call(("divide", {"number": 2}))).result == "0.5"
        with pytest.raises(Outage, match="ZeroDivisionError") as raised:
            await executor.call(("divide", {"number": 0}))
        assert "1 / number" in raised.value.tool_traceback

    try:
        asyncio.run(run_calls())
    finally:
        release_event.set()


def test_cache_is_also_bounded_by_character_count(monkeypatch):
    monkeypatch.setattr("marl.tools.executor.MAX_CACHED_CHARACTERS", 5)
    spy = DoublingSpy(cache_size=99)

    async def run_calls():
        for number in (100, 200, 200, 100):
            await spy.call(number)

    asyncio.run(run_calls())
    assert spy.invocations == [100, 200, 100]


def test_rate_limit_fraction_applies_and_queueing_does_not_count_toward_timeout():
    async def get_time(index: int):
        return time.monotonic()

    executor = ToolExecutor({"time": Tool(get_time, timeout=0.1, rate=100)}, timeout=5, cache_size=0)
    executor.rate_limit_fraction = 1 / 4

    async def collect_call_times():
        calls = await asyncio.gather(*(executor.call(("time", {"index": index})) for index in range(8)))
        return [float(call.result) for call in calls]

    start_time = time.monotonic()
    call_times = asyncio.run(collect_call_times())
    assert all(call_time - start_time >= 0.04 * index - 0.01 for index, call_time in enumerate(call_times))


def test_retry_after_of_one_call_delays_the_other_calls():
    start_times = []

    async def throttle_first_call():
        start_times.append(time.monotonic())
        if len(start_times) == 1:
            raise Outage("429", retry_after=0.2)

    executor = ToolExecutor({"busy": throttle_first_call}, timeout=5, cache_size=0)

    async def run_calls():
        await asyncio.gather(executor.call(("busy", {})), executor.call(("busy", {})))

    asyncio.run(run_calls())
    assert len(start_times) == 3
    assert start_times[1] - start_times[0] >= 0.2


def test_user_error_propagates_without_retries():
    attempts = []

    def deny_access():
        attempts.append(1)
        raise UserError("401")

    with pytest.raises(UserError, match="401"):
        call_tool(ToolExecutor({"locked": deny_access}, timeout=5, cache_size=1), "locked")
    assert attempts == [1]
