"""Collects the `conflicts`, `verdicts` and `changes` fields of a `round` note."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from marl.workflows.refine.reasoning_graph import Graph
from marl.workflows.refine.verdicts import Verdict


@dataclass(frozen=True)
class RoundRecord:
    """What the refinement operator did in one round, as JSON values."""

    conflicts: list[dict[str, Any]] = field(default_factory=list)
    verdicts: list[dict[str, Any]] = field(default_factory=list)
    changes: list[dict[str, Any]] = field(default_factory=list)

    def add_verdict(self, verdict: Verdict, is_rewritten: bool = False) -> None:
        """Record `verdict` and its conflict. `is_rewritten` says that the operator wrote the challengers."""
        conflict = verdict.conflict
        step = conflict.incumbent.step
        attempt_indices = {
            claim.key: None if is_rewritten else claim.attempts[0].index for claim in conflict.challengers
        }
        self.conflicts.extend(
            {
                "step": step.id,
                "kind": conflict.kind,
                "reference": step.claim,
                "candidate": claim.step.claim,
                "attempt": attempt_indices[claim.key],
            }
            for claim in conflict.challengers
        )
        self.verdicts.append(
            {
                "step": step.id,
                "verdict": verdict.outcome,
                "attempt": attempt_indices[verdict.winner.key] if verdict.winner else None,
                "reason": "; ".join(result.describe() for result in verdict.results),
            }
        )

    def add_changes(self, before: Graph, after: Graph, source_attempts: Mapping[int, int]) -> None:
        """Record the steps of `after` whose claim is new or has changed."""
        old_claims = {step.id: step.claim for step in before}
        self.changes.extend(
            {
                "step": step.id,
                "before": old_claims.get(step.id),
                "after": step.claim,
                "attempt": source_attempts.get(step.id),
            }
            for step in after
            if step.claim != old_claims.get(step.id)
        )
