"""Stage 3 of the refinement operator: resolve a conflict from the attempts' votes and the judge's log-odds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from marl.records import Turn
from marl.system.concurrency import gather_or_cancel
from marl.workflows.refine.claims import Claim
from marl.workflows.refine.conflicts import Conflict
from marl.workflows.refine.judge import CRITERION_PROMPTS, MAX_LOG_ODDS, Judge


@dataclass(frozen=True)
class PairResult:
    """The outcome of one challenge."""

    incumbent: Claim
    challenger: Claim
    outcome: str
    """`replace`, `keep`, `tie` or `unsettled`."""
    is_overruled: bool
    """Whether the judge decided against the claim that the votes favor."""
    log_odds: float | None
    """The judge's weakest log-odds for the claim with fewer votes, with the sign that favors `challenger`."""

    def describe(self) -> str:
        votes = f"{self.challenger.vote_count} against {self.incumbent.vote_count} votes"
        return votes if self.log_odds is None else f"{votes}, log-odds {self.log_odds:+.1f}"


@dataclass(frozen=True)
class Verdict:
    """The resolution of a conflict."""

    conflict: Conflict
    winner: Claim | None
    """The challenger that replaces the incumbent, if any."""
    results: Sequence[PairResult]

    @property
    def outcome(self) -> str:
        """`replace`, or else the least decisive outcome among the challenges."""
        outcomes = {result.outcome for result in self.results}
        return next(outcome for outcome in ("replace", "unsettled", "tie", "keep") if outcome in outcomes)

    @property
    def overruled_claims(self) -> list[Claim]:
        """The claims that lost although the votes favored them."""
        return [
            result.incumbent if result.outcome == "replace" else result.challenger
            for result in self.results
            if result.is_overruled
        ]


def compute_threshold(favorite_votes: int, other_votes: int, margin: float) -> float:
    """Return margin + ln(favorite_votes / other_votes): the log-odds that the judge must exceed to overrule votes."""
    return margin + math.log(favorite_votes / other_votes)


async def resolve_conflict(judge: Judge, conflict: Conflict, margin: float, after: Sequence[Turn]) -> Verdict:
    """Let the challengers compete with the incumbent, and those that win with each other, until one claim is left."""
    leader = conflict.incumbent
    challengers = sorted(conflict.challengers, key=lambda claim: -claim.vote_count)
    winner = None
    all_results = []
    while challengers:
        results = await gather_or_cancel(
            _decide_pair(judge, leader, challenger, conflict.kind, margin, after) for challenger in challengers
        )
        all_results += results
        victors = [result.challenger for result in results if result.outcome == "replace"]
        if not victors:
            break
        winner, *challengers = victors
        # A claim that overruled a majority keeps its votes, or any larger minority would replace it next.
        leader = replace(winner, vote_count=max(winner.vote_count, leader.vote_count))
    return Verdict(conflict, winner, all_results)


async def _decide_pair(
    judge: Judge, incumbent: Claim, challenger: Claim, kind: str, margin: float, after: Sequence[Turn]
) -> PairResult:
    """Decide for the claim with more votes, or for `incumbent` if they are equal, unless the judge overrules that.

    The judge must exceed `compute_threshold` under every criterion, starting with that of the conflict's `kind`. A
    judge that guesses independently in each call does so with a probability of at most 1/8, or 1/64 if all of its
    log-odds have the same magnitude.
    """
    is_challenger_favored = challenger.vote_count > incumbent.vote_count
    favorite, other = (challenger, incumbent) if is_challenger_favored else (incumbent, challenger)
    threshold = compute_threshold(favorite.vote_count, other.vote_count, margin)
    log_odds: float | None = None
    is_overruled = False
    is_unsettled = False
    if threshold < MAX_LOG_ODDS:
        log_odds = await _find_weakest_log_odds(judge, other, favorite, kind, threshold, after)
        is_unsettled = log_odds is None
        is_overruled = log_odds is not None and log_odds > threshold

    if is_challenger_favored != is_overruled:
        outcome = "replace"
    elif is_unsettled:
        outcome = "unsettled"
    elif challenger.vote_count == incumbent.vote_count and abs(log_odds or 0) <= margin:
        outcome = "tie"
    else:
        outcome = "keep"
    if log_odds is not None and is_challenger_favored:
        log_odds = -log_odds
    return PairResult(incumbent, challenger, outcome, is_overruled, log_odds)


async def _find_weakest_log_odds(
    judge: Judge, claim: Claim, favorite: Claim, kind: str, threshold: float, after: Sequence[Turn]
) -> float | None:
    """Return the least log-odds of `claim` over the criteria, stopping at the first that is at most `threshold`."""
    weakest = math.inf
    for index, criterion in enumerate(dict.fromkeys((kind, *CRITERION_PROMPTS))):
        log_odds = await judge.compare_claims(claim, favorite, criterion, index, after)
        if log_odds is None or log_odds <= threshold:
            return log_odds
        weakest = min(weakest, log_odds)
    return weakest
