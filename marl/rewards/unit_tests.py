"""The `tests` reward: the fraction of a task's unit tests that the Python program in an answer passes."""

import asyncio
import json
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from marl.agents.team import CallTool
from marl.errors import Outage
from marl.records import Task
from marl.system.cpu import get_cpu_count
from marl.text.reasoning import strip_reasoning
from marl.text.unicode import replace_surrogates
from marl.tools.executor import Tool
from marl.tools.sandbox.bubblewrap import STARTUP_TIMEOUT_SECONDS, Sandbox

TEST_TOOL_NAME = "_run_test"
TEST_TIMEOUT_SECONDS = 10
HARNESS_PATH = Path(__file__).with_name("unit_test_harness.py")

_PASSED = "passed"
_PYTHON_LANGUAGE_TAGS = ("", "py", "python", "python3")
_CODE_BLOCK_PATTERN = re.compile(
    r"^[ \t]*```[ \t]*+([^\s`]*+)[ \t\r]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE
)
_DEFINITION_PATTERN = re.compile(r"^(def|class|async def) ", re.MULTILINE)


@dataclass(frozen=True)
class UnitTestReward:
    """Runs each test in `task.answers` in a separate sandbox, through the tool of `create_test_tool`."""

    call_tool: CallTool

    async def __call__(self, answer: str, task: Task) -> float:
        """Return the fraction of tests passed. Raise Outage if the task has no tests, or one that checks nothing."""
        if not task.answers:
            raise Outage(f"Task {task.id} has no tests, which reward=tests requires.")
        program = extract_program(answer)
        if not program.strip():
            return 0.0
        passed_tests = await self._find_passed_tests(program, task.answers)
        if await self._find_passed_tests("", passed_tests):
            raise Outage(f"A test of task {task.id} passes without any code. Each test must run its own assertions.")
        return len(passed_tests) / len(task.answers)

    async def _find_passed_tests(self, program: str, tests: tuple[str, ...]) -> tuple[str, ...]:
        """Run `tests` concurrently against `program`, and return those that pass."""
        calls = await asyncio.gather(
            *(self.call_tool((TEST_TOOL_NAME, {"code": program, "test": test})) for test in tests)
        )
        return tuple(test for test, call in zip(tests, calls, strict=True) if call.result == _PASSED)


def extract_program(answer: str) -> str:
    """Return the last Python code block that defines a function or class, else the last block, else all of `answer`."""
    answer = replace_surrogates(strip_reasoning(answer))
    blocks = [
        textwrap.dedent(code)
        for language, code in _CODE_BLOCK_PATTERN.findall(answer)
        if language.lower() in _PYTHON_LANGUAGE_TAGS
    ]
    blocks_with_definitions = [code for code in blocks if _DEFINITION_PATTERN.search(code)]
    return (blocks_with_definitions or blocks or [answer])[-1]


def create_test_tool() -> Tool:
    """Return the tool that runs one test in a sandbox. Raise UserError if this machine has no sandbox."""
    sandbox = Sandbox(TEST_TIMEOUT_SECONDS)
    harness_source = HARNESS_PATH.read_text()

    async def run_test(code: str, test: str) -> str:
        """Runs one test of a program."""
        result = await sandbox.run(harness_source, json.dumps([code, test]), as_first_process=True)
        return "failed" if result.exit_code else _PASSED

    return Tool(run_test, timeout=TEST_TIMEOUT_SECONDS + STARTUP_TIMEOUT_SECONDS, concurrency=get_cpu_count())
