"""A reasoning step together with its support: the attempts that agree with it."""

from dataclasses import dataclass

from marl.workflows.refine.attempts import Attempt
from marl.workflows.refine.reasoning_graph import Graph, Step, get_ancestors, normalize_answer


@dataclass(frozen=True, eq=False)
class Claim:
    """One side of a conflict: a `step` of `graph`."""

    graph: Graph
    step: Step
    attempts: tuple[Attempt, ...]
    """The attempts whose tool results are its evidence. The first is the one that `graph` came from."""
    vote_count: int

    @property
    def key(self) -> str:
        """The normalized text, which is equal for claims that agree."""
        return normalize_answer(self.step.claim)

    @property
    def grounds(self) -> str:
        """The step's own evidence, and the claims of the steps that it depends on."""
        ancestors = get_ancestors(self.graph, self.step.id)
        return "; ".join(filter(None, (self.step.evidence, *(ancestor.claim for ancestor in ancestors))))
