"""Compares MARINE with self-consistency at an equal call budget, with simulated judges of known accuracy.

The operator, the budget and every `refine` default are the real ones. A question has four answers, whose probabilities
are drawn from Dirichlet(2, 1, 1, 1), and the first is right. An attempt takes two calls and ignores the reference. It
has two steps, and the second determines its answer.
"""

import asyncio
import json
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, mean
from typing import Any

import numpy as np

from benchmarks.scripted_judge import WholeTextTokenizer, build_choice_reply, parse_options
from marl.agents.team import RolloutDependencies, Team
from marl.config.refine import RefineConfig
from marl.config.team import RoleConfig
from marl.engine import Reply, Request
from marl.evaluation.statistics import bootstrap_mean
from marl.records import Task
from marl.workflows.refine.runner import RefinementWrapper

ANSWERS = ("alpha", "beta", "gamma", "delta")
ANSWER_PATTERN = re.compile("|".join(ANSWERS))
CONCENTRATIONS = (2, 1, 1, 1)
ACCURACIES = (0.5, 0.7, 0.9)
JUDGE_KINDS = ("independent", "calibrated", "overconfident")
STATED_LOG_ODDS = math.log(99)
POSITION_BIAS = 2.0


@dataclass(frozen=True)
class SimulatedJudge:
    """Prefers the right one of two claims with probability `accuracy`, and either of two wrong claims at random.

    - `independent` errs independently in each call, and always states a probability of 0.99.
    - `calibrated` repeats its error on a pair in every call. Its log-odds are calibrated, plus a position bias.
    - `overconfident` repeats its error on a pair in every call, and always states 0.99.
    """

    kind: str
    accuracy: float

    def compute_log_odds(self, first: str, second: str, question_seed: int, call_seed: int) -> float:
        """Return the log-odds of the option about the answer `first`, which is shown before that about `second`."""
        low, high = sorted((first, second), key=ANSWERS.index)
        rng = random.Random(call_seed if self.kind == "independent" else f"{question_seed} {low} {high}")
        # The signal favors `low` with probability `accuracy` if it is right, and its log-odds are 2 shift signal.
        shift = NormalDist().inv_cdf(self.accuracy)
        signal = rng.gauss(shift if low == ANSWERS[0] else 0)
        if first != low:
            signal = -signal
        if self.kind == "calibrated":
            return 2 * shift * signal + POSITION_BIAS
        return math.copysign(STATED_LOG_ODDS, signal)


class SimulatedEngine:
    """Plays the solver and the operator's model on one question."""

    def __init__(self, question_seed: int, judge: SimulatedJudge | None) -> None:
        self.tokenizer = WholeTextTokenizer()
        self._question_seed = question_seed
        self._judge = judge
        self._probabilities = np.random.default_rng(question_seed).dirichlet(CONCENTRATIONS).tolist()

    async def generate(self, request: Request) -> Reply:
        prompt = self.tokenizer.decode(request.prompt)
        if request.allowed_tokens and self._judge:
            first, second = (ANSWER_PATTERN.findall(option)[0] for option in parse_options(prompt))
            log_odds = self._judge.compute_log_odds(first, second, self._question_seed, request.seed)
            return build_choice_reply(request, log_odds)
        if request.schema:
            text = json.dumps(_build_operator_reply(prompt, json.loads(request.schema)["properties"]))
        else:
            [text] = random.Random(request.seed).choices(ANSWERS, self._probabilities)
        return Reply(self.tokenizer.encode(text), np.zeros(1, np.float32), "string")


def _build_operator_reply(prompt: str, fields: Sequence[str]) -> dict[str, Any]:
    """Return a faultless reply to the stage that asks for `fields`. None of these stages knows the right answer."""
    answers = ANSWER_PATTERN.findall(prompt)
    if "claims" in fields:
        return {"claims": answers[:1]}
    if "answer" in fields:
        return {"answer": answers[1:].index(answers[0]) + 1}
    if "Candidate:" in prompt:
        return {"steps": [{"reference": 1, "relation": "agree"}, {"reference": 2, "relation": "factual"}]}
    claims = ("a source exists", f"the source says {answers[-1]}")
    return {"steps": [{"claim": claim, "evidence": "", "needs": [], "confidence": "high"} for claim in claims]}


async def _solve_task(task: Task, team: Team) -> str:
    await team.agent("solver").ask(task.question)
    return (await team.agent("solver").ask(task.question)).text


def simulate_method(config: RefineConfig, judge: SimulatedJudge | None, question_count: int) -> list[tuple[bool, int]]:
    """Return, for each question, whether `config.method` answers it correctly, and its number of model calls."""

    async def run_question(seed: int) -> tuple[bool, int]:
        engine = SimulatedEngine(seed, judge)
        tokenizer: Any = engine.tokenizer
        call_tool: Any = None
        dependencies = RolloutDependencies(
            {"solver": RoleConfig()}, {"solver": tokenizer}, {"solver": engine.generate}, (), call_tool
        )
        team = Team(dependencies, seed)
        answer = await RefinementWrapper(config).run_workflow(_solve_task, Task("", "Which?"), team)
        assert not team.counts["unreadable"]
        return answer == ANSWERS[0], len(team.turns)

    async def run_questions() -> list[tuple[bool, int]]:
        return [await run_question(seed) for seed in range(question_count)]

    return asyncio.run(run_questions())


def compare_judges(judges: Sequence[SimulatedJudge], question_count: int, **settings: Any) -> list[dict[str, Any]]:
    """Return rows for one sample, self-consistency and MARINE with each judge, with gains over self-consistency."""
    runs = [("none", None), ("self-consistency", None), *(("marine", judge) for judge in judges)]
    results = [
        simulate_method(RefineConfig.model_validate({"method": method} | settings), judge, question_count)
        for method, judge in runs
    ]
    rows = []
    for (method, judge), result in zip(runs, results, strict=True):
        gain = bootstrap_mean([ours[0] - baseline[0] for ours, baseline in zip(result, results[1], strict=True)])
        rows.append(
            {"method": method, "judge": judge and judge.kind, "judge_accuracy": judge and judge.accuracy}
            | {"accuracy": mean(is_correct for is_correct, _ in result), "calls": mean(calls for _, calls in result)}
            | gain.to_metrics("gain")
        )
    return rows


def main() -> None:
    from benchmarks.harness import parse_arguments, print_report  # It imports torch, which the tests do not need.

    arguments = parse_arguments(
        __doc__,
        repeats=1,
        questions={"type": int, "default": 300, "help": "the number of questions"},
        margin={"type": float, "default": RefineConfig().margin, "help": "refine.margin"},
    )
    judges = [SimulatedJudge(kind, accuracy) for kind in JUDGE_KINDS for accuracy in ACCURACIES]
    rows = compare_judges(judges, 10 if arguments.smoke else arguments.questions, margin=arguments.margin)
    print_report("Accuracy, and the paired gain over self-consistency", rows, arguments.json)


if __name__ == "__main__":
    main()
