"""The `python` tool."""

import re
import textwrap
from collections.abc import Callable
from typing import Any

from marl.tools.sandbox.bubblewrap import Sandbox

CODE_FENCE_PATTERN = re.compile(r"\s*```(?:[\w ]*\n)?(.*?)(?:```\s*)?", re.DOTALL)


def create_python_tool(timeout_seconds: float, memory_mib: int, max_chars: int) -> Callable[..., Any]:
    """Return a tool function that runs code in a sandbox and returns up to `max_chars` characters of its output."""
    sandbox = Sandbox(timeout_seconds, memory_mib)

    # The docstring, the parameter name and the returned text are part of the model's prompt.
    async def run_python(code: str) -> str:
        """Runs a Python program and returns what it prints. It has no network, and keeps nothing between calls."""
        fence_match = CODE_FENCE_PATTERN.fullmatch(code)
        result = await sandbox.run(textwrap.dedent(fence_match[1] if fence_match else code))
        output = _truncate_middle(result.output.rstrip(), max_chars)
        if result.timed_out:
            status_line = f"The program was stopped after {timeout_seconds:g} s."
        elif result.output_limit_exceeded:
            status_line = "The program was stopped for printing too much."
        elif result.memory_limit_exceeded:
            status_line = f"The program was stopped for using more than {memory_mib} MiB of memory."
        elif result.exit_code:
            status_line = f"The program failed with exit code {result.exit_code}."
        else:
            return output or "The program printed nothing. Use print() to see a value."
        return f"{output}\n{status_line}".lstrip("\n")

    return run_python


def _truncate_middle(text: str, max_chars: int) -> str:
    """Keep `max_chars` characters from the two ends of `text`, since results and errors come last."""
    if len(text) <= max_chars:
        return text
    prefix = text[: max_chars // 2]
    suffix = text[len(text) - (max_chars + 1) // 2 :]
    return f"{prefix}\n[{len(text) - max_chars:,} characters left out]\n{suffix}"
