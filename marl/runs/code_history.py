"""The versions of the code with which a run was trained and evaluated."""

from dataclasses import dataclass
from typing import Any, Self

from marl.runs.code_fingerprint import CodeFingerprint, describe_code_change


@dataclass(frozen=True)
class CodeHistory:
    """The code fingerprints of a run, by the first step that each evaluated, in ascending order."""

    fingerprints: dict[int, CodeFingerprint]

    @classmethod
    def from_json(cls, entries: list[dict[str, Any]] | None) -> Self:
        """Parse `code` in run.json, which release 0.1.0 did not store."""
        return cls({entry["step"]: entry["digests"] for entry in entries} if entries else {0: {}})

    def to_json(self) -> list[dict[str, Any]]:
        return [{"step": step, "digests": fingerprint} for step, fingerprint in self.fingerprints.items()]

    @property
    def last_change_step(self) -> int:
        """The first step whose results are comparable with the latest ones."""
        return max(self.fingerprints)

    def get_fingerprint(self, step: int) -> CodeFingerprint:
        return self.fingerprints[max(first_step for first_step in self.fingerprints if first_step <= step)]

    def add_fingerprint(self, fingerprint: CodeFingerprint, first_step: int) -> "CodeHistory":
        """Return the history of a run that continues with `fingerprint` from `first_step`."""
        earlier = {step: stored for step, stored in self.fingerprints.items() if step < first_step}
        is_unchanged = earlier and earlier[max(earlier)] == fingerprint
        return CodeHistory(earlier if is_unchanged else earlier | {first_step: fingerprint})

    def describe_last_change(self) -> str | None:
        """Return a sentence on the latest change, or None if the code has never changed."""
        step = self.last_change_step
        if not step:
            return None
        change = describe_code_change(self.get_fingerprint(step - 1), self.fingerprints[step])
        return f"From step {step}, {change} differs. Results are not compared across that step."
