"""Exceptions for expected failures. Any other exception is a bug, and is shown with its traceback."""

import difflib
from collections.abc import Iterable

MIN_SIMILARITY = 0.75
"""The lowest `difflib` similarity ratio at which one name counts as a misspelling of another."""


class UserError(Exception):
    """An error that the user can fix. The message names the cause and is shown without a traceback."""


class Outage(Exception):
    """A tool or a grader failed for a reason unrelated to the model. The episode is excluded, not scored as wrong."""

    retry_after: float | None = None  # The default for a subclass that does not call this `__init__`.
    tool_traceback: str | None = None
    """Set if a tool raised an unexpected exception. It is not in the message, which clients of a server receive."""

    def __init__(self, message: str = "", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The delay in seconds that the service requested before the next attempt."""


class BadCall(Exception):
    """The model called an unknown tool, or passed invalid arguments. It receives the message and continues."""


class UnknownNameError(BadCall):
    """A tool name or an argument name is unknown. If the workflow does not catch it, it counts as a workflow bug."""


class ContextFull(Exception):
    """A message exceeds the remaining context length of an agent. The conversation is unchanged."""


def find_closest_name(name: str, candidates: Iterable[str], min_similarity: float = MIN_SIMILARITY) -> str | None:
    """Return the candidate that is most similar to `name`, or None if none reaches `min_similarity`.

    Only the last component of a dotted name is compared, because a shared prefix makes unrelated names look similar.
    """
    candidates_by_suffix = {candidate.rpartition(".")[2]: candidate for candidate in candidates}
    suffix = name.rpartition(".")[2].lower()
    matches = difflib.get_close_matches(suffix, list(candidates_by_suffix), n=1, cutoff=min_similarity)
    return candidates_by_suffix[matches[0]] if matches else None


def suggest_name(name: str, candidates: Iterable[str], min_similarity: float = MIN_SIMILARITY) -> str:
    """Return " Did you mean X?" to append to an error message, or "" if no candidate is similar to `name`."""
    closest = find_closest_name(name, candidates, min_similarity)
    return f" Did you mean {closest}?" if closest else ""
