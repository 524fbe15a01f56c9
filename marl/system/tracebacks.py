"""Deduplicate the tracebacks of an error that recurs in many episodes."""

import re

TRACEBACK_NOTE_KIND = "tool_traceback"
"""The kind of the note whose `text` is the traceback of the tool that failed an episode."""
FRAME_PATTERN = re.compile(r'File "(.*)", line (\d+)')


class TracebackFilter:
    """Remembers the call stacks of formatted tracebacks. Their messages are ignored, because they vary with inputs."""

    def __init__(self) -> None:
        self._seen_stacks: set[tuple[tuple[str, str], ...]] = set()

    def record_traceback(self, text: str) -> bool:
        """Record the traceback `text`, and return whether its call stack is new."""
        stack = tuple(FRAME_PATTERN.findall(text))
        is_new = stack not in self._seen_stacks
        self._seen_stacks.add(stack)
        return is_new
