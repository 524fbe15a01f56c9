"""MARINE's refinement operator, which applies four stages to the answer and then to the reasoning steps.

They are (1) `graph_extraction`, (2) `conflicts`, (3) `verdicts` and (4) `rewriting`.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from marl.records import Turn
from marl.system.concurrency import gather_or_cancel
from marl.workflows.refine.attempts import Attempt, AttemptRunner, get_majority_attempt, group_attempts_by_answer
from marl.workflows.refine.claims import Claim
from marl.workflows.refine.conflicts import Conflict, find_step_conflicts
from marl.workflows.refine.graph_extraction import extract_graph
from marl.workflows.refine.judge import Judge
from marl.workflows.refine.reasoning_graph import AlignedCandidate, Graph, build_graph, merge_graphs, normalize_answer
from marl.workflows.refine.rewriting import rewrite_stale_steps, select_supported_answer
from marl.workflows.refine.round_record import RoundRecord
from marl.workflows.refine.structured_output import JsonRequester
from marl.workflows.refine.verdicts import Verdict, resolve_conflict

CALLS_PER_NEW_ANSWER = 4
"""The calls that are set aside to admit a new answer: its graph, a comparison in both orders, and one to spare."""
CLOSE_VOTE_DEVIATIONS = 2
"""A vote is close if its lead is below this many standard deviations of a tie."""


class RefinementOperator:
    """Holds the reference graph of one task, and improves it with the attempts that `runner` completes.

    Attempts with the same answer share the graph of the earliest, so agreement costs no model call.
    """

    def __init__(self, runner: AttemptRunner) -> None:
        self._runner = runner
        self._requester = JsonRequester(runner)
        self._judge = Judge(runner, self._requester)
        self._graphs: dict[str, Graph] = {}
        """The graph of each admitted answer, by normalized answer."""
        self._aligned_answers: set[str] = set()
        self._overruled_answers: set[str] = set()
        """The answers that the judge has overruled. The reference keeps their votes."""
        first_attempt = get_majority_attempt(runner.completed)
        self.reference = build_graph((), first_attempt.answer)
        self._source_attempts: tuple[Attempt, ...] = (first_attempt,)
        """The attempts that the steps of `reference` came from."""

    @property
    def has_merged_steps(self) -> bool:
        return len(self._source_attempts) > 1

    def get_source_turns(self) -> list[Turn]:
        """Return the turns that the reference was derived from, except those that another one depends on."""
        attempt_turns = (turn for attempt in self._source_attempts for turn in attempt.turns[-1:])
        turns = [*attempt_turns, *self._requester.team.turns, *self._judge.team.turns]
        predecessor_indices = {index for turn in turns for index in turn.after}
        return [turn for turn in turns if turn.index not in predecessor_indices]

    def is_vote_close(self) -> bool:
        """Return whether further attempts could plausibly outvote the reference's answer."""
        votes = self._build_reference_claim().vote_count
        challenger_votes = max(map(len, self._group_challenger_attempts().values()), default=0)
        return votes - challenger_votes < CLOSE_VOTE_DEVIATIONS * math.sqrt(votes + challenger_votes)

    async def improve_reference(self) -> RoundRecord:
        """Run one round on the attempts so far."""
        record = RoundRecord()
        await self._extract_graphs()
        await self._improve_answer(record)
        await self._improve_steps(record)
        return record

    async def select_final_answer(self) -> str:
        """Return the reference's answer, unless its merged steps support an attempt's answer that wins a verdict."""
        answer = self.reference[-1].claim
        challenger_answers = [attempts[0].answer for attempts in self._group_challenger_attempts().values()]
        if not (self.has_merged_steps and challenger_answers):
            return answer
        answers = sorted([answer, *challenger_answers])
        selected = await select_supported_answer(self._requester, self.reference, answers, self.get_source_turns())
        if selected is None or selected == answer:
            return answer
        verdict = await self._resolve_answers([self._build_answer_claim(build_graph(self.reference[:-1], selected))])
        return selected if verdict.winner else answer

    async def _extract_graphs(self) -> None:
        """Admit the new answers with the most votes, as many as the budget can judge, and extract their graphs."""
        groups = group_attempts_by_answer(self._runner.completed)
        new_keys = [key for key in groups if key not in self._graphs]
        new_keys = new_keys[: int(min(len(new_keys), 1 + self._runner.budget.calls / CALLS_PER_NEW_ANSWER))]
        graphs = await gather_or_cancel(extract_graph(self._requester, groups[key][0]) for key in new_keys)
        for key, graph in zip(new_keys, graphs, strict=True):
            if not self._graphs:  # The first answer is the initial reference's.
                self.reference = graph
            self._graphs[key] = graph
            if len(graph) > 1:
                self._runner.graphs[groups[key][0].index] = graph

    async def _improve_answer(self, record: RoundRecord) -> None:
        """Replace the reference by the graph of a challenging answer that wins the verdict."""
        challengers = [claim for claim in self._build_candidate_claims() if claim.key not in self._overruled_answers]
        if not challengers:
            return
        verdict = await self._resolve_answers(challengers)
        record.add_verdict(verdict)
        if winner := verdict.winner:
            source_attempts = {step.id: winner.attempts[0].index for step in winner.graph}
            record.add_changes(self.reference, winner.graph, source_attempts)
            self.reference = winner.graph
            self._source_attempts = winner.attempts[:1]

    async def _improve_steps(self, record: RoundRecord) -> None:
        """Merge the better steps of up to `refine.batch` candidates into the reference. Each is aligned once."""
        config = self._runner.config
        candidates = [
            claim
            for claim in self._build_candidate_claims()
            if len(claim.graph) > 1 and claim.key not in self._aligned_answers
        ][: config.batch]
        if len(self.reference) == 1 or not candidates:
            return
        self._aligned_answers.update(claim.key for claim in candidates)
        conflicts, alignments = await find_step_conflicts(
            self._requester, self._build_reference_claim(), candidates, self.get_source_turns()
        )
        after = self.get_source_turns()
        verdicts = await gather_or_cancel(
            resolve_conflict(self._judge, conflict, config.margin, after) for conflict in conflicts
        )
        for verdict in verdicts:
            record.add_verdict(verdict)
        winners = {verdict.conflict.incumbent.step.id: verdict.winner for verdict in verdicts if verdict.winner}
        if winners:
            await self._merge_steps(winners, alignments, record)

    async def _merge_steps(
        self, winners: Mapping[int, Claim], alignments: Mapping[int, AlignedCandidate], record: RoundRecord
    ) -> None:
        """Replace steps by `winners`, which is by step id, unless the rewrite fails or its answer loses a verdict."""
        replacements = {
            step_id: (alignments[winner.attempts[0].index], winner.step) for step_id, winner in winners.items()
        }
        merged, source_indices = merge_graphs(self.reference, replacements)
        rewritten = await rewrite_stale_steps(self._requester, merged, source_indices, self.get_source_turns())
        if not rewritten:
            return
        sources = tuple(dict.fromkeys((*(winner.attempts[0] for winner in winners.values()), *self._source_attempts)))
        challenger = self._build_answer_claim(rewritten, sources)
        if challenger.key != normalize_answer(self.reference[-1].claim):
            if challenger.key in self._overruled_answers:
                return
            verdict = await self._resolve_answers([challenger])
            record.add_verdict(verdict, is_rewritten=True)
            if not verdict.winner:
                return
        record.add_changes(self.reference, rewritten, source_indices)
        self.reference = rewritten
        self._source_attempts = sources

    async def _resolve_answers(self, challengers: list[Claim]) -> Verdict:
        """Return the verdict between the reference's answer and `challengers`. Different answers conflict logically."""
        conflict = Conflict("logical", self._build_reference_claim(), challengers)
        verdict = await resolve_conflict(self._judge, conflict, self._runner.config.margin, self.get_source_turns())
        self._overruled_answers.update(claim.key for claim in verdict.overruled_claims)
        return verdict

    def _build_answer_claim(self, graph: Graph, source_attempts: tuple[Attempt, ...] = ()) -> Claim:
        """Return the answer of `graph` with its votes. An answer that only the operator has written has one."""
        groups = group_attempts_by_answer(self._runner.completed)
        attempts = tuple(groups.get(normalize_answer(graph[-1].claim), ()))
        return Claim(graph, graph[-1], attempts or source_attempts or self._source_attempts, len(attempts) or 1)

    def _build_reference_claim(self) -> Claim:
        """Return the reference's answer, with its own votes or those of an overruled answer, whichever are more."""
        claim = self._build_answer_claim(self.reference)
        groups = group_attempts_by_answer(self._runner.completed)
        inherited_votes = (len(groups.get(key, ())) for key in self._overruled_answers)
        return replace(claim, vote_count=max([claim.vote_count, *inherited_votes]))

    def _build_candidate_claims(self) -> list[Claim]:
        """Return the admitted answers other than the reference's, in descending order of votes."""
        reference_key = normalize_answer(self.reference[-1].claim)
        return [
            Claim(self._graphs[key], self._graphs[key][-1], tuple(attempts), len(attempts))
            for key, attempts in group_attempts_by_answer(self._runner.completed).items()
            if key in self._graphs and key != reference_key
        ]

    def _group_challenger_attempts(self) -> dict[str, list[Attempt]]:
        """Return the attempts by answer, except for the reference's answer and the overruled ones."""
        excluded_keys = {normalize_answer(self.reference[-1].claim), *self._overruled_answers}
        groups = group_attempts_by_answer(self._runner.completed)
        return {key: attempts for key, attempts in groups.items() if key not in excluded_keys}
