"""Simulated models for refinement tests.

The task has several parts. A solver writes `part N is good` or `part N is bad` for each part, and its answer is the
number of good parts. The simulated operator always prefers a good claim to a bad one, and a higher answer.
"""

import asyncio
import json
import random
import re

import numpy as np

from benchmarks.scripted_judge import WholeTextTokenizer, build_choice_reply, parse_options
from marl.config.refine import RefineConfig
from marl.engine import Reply
from marl.records import Task
from marl.rollout.runner import RolloutRequest
from marl.workflows.refine.runner import RefinementWrapper
from tests.scripted import run_workflow

TASK = Task("t", "How many parts are good?", ("gold",))
CLAIM_PATTERN = r"part (\d+) is (\w+)"


class SimulatedEngine:
    """A `Generate` function that simulates both the solver and the operator.

    `solver(prompt, rng)` answers requests without a schema. Other requests go to the handler of their stage, which
    `handlers` can override: `steps`, `compare`, `claims`, `answer`, `tool`, or the baselines' `best` and `feedback`.
    The handler `choice` returns the log-odds of a comparison's first option. With `chained`, each extracted step
    depends on the previous one.
    """

    def __init__(self, solver, chat=None, chained=False, **handlers):
        self.chat = chat or WholeTextTokenizer()
        self.requests = []
        self.max_running_count = 0
        self._running_count = 0
        self._solver = solver
        self._chained = chained
        self._handlers = {
            "steps": self._extract_steps,
            "compare": _compare_steps,
            "choice": prefer_better_option,
            "best": lambda *_: {"reason": "", "best": 1},
            "claims": _rewrite_claims,
            "answer": _select_supported_answer,
            "tool": _request_search,
            "feedback": _give_feedback,
        } | handlers

    async def __call__(self, request):
        self.requests.append(request)
        self._running_count += 1
        self.max_running_count = max(self._running_count, self.max_running_count)
        await asyncio.sleep(0)
        self._running_count -= 1
        prompt = self.chat.decode(request.prompt.tolist())
        if request.allowed_tokens:
            return build_choice_reply(request, self._handlers["choice"](prompt))
        if request.schema:
            properties = json.loads(request.schema)["properties"]
            reply = self._handlers[_get_stage(prompt, properties)](prompt, properties)
        else:
            reply = self._solver(prompt, random.Random(request.seed))
        tokens = self.chat.encode(reply if isinstance(reply, str) else json.dumps(reply))
        stop_reason = "length" if len(tokens) > request.max_tokens else "string"
        tokens = tokens[: request.max_tokens]
        return Reply(tokens, np.zeros(len(tokens), np.float32), stop_reason)

    def _extract_steps(self, prompt, properties):
        claims = [match[0] for match in re.finditer(CLAIM_PATTERN, prompt.partition("Work:")[2])]
        steps = []
        for previous_id, claim in enumerate(claims):
            needs = [previous_id] if previous_id and self._chained else []
            steps.append({"claim": claim, "needs": needs, "evidence": "seen", "confidence": "medium"})
        return {"steps": steps}


def _get_stage(prompt, properties):
    """Return the name of the operator stage that sent `prompt` with these schema `properties`."""
    if "Candidate:" in prompt:
        return "compare"
    return "best" if "best" in properties else next(iter(properties))


def _compare_steps(prompt, properties):
    reference, candidate = (re.findall(rf"Step (\d+): {CLAIM_PATTERN}", text) for text in prompt.split("Candidate:"))
    reference_parts = {part: (int(step_id), state) for step_id, part, state in reference}
    matches = []
    for _, part, state in candidate:
        reference_id, reference_state = reference_parts.get(part, (0, state))
        matches.append({"reference": reference_id, "relation": "agree" if state == reference_state else "factual"})
    return {"steps": matches}


def prefer_better_option(prompt):
    """Return confident log-odds for the first option if it is a good part or a higher answer, and the reverse."""
    first, second = (int(option) if option.isdigit() else "good" in option for option in parse_options(prompt))
    return 12 * np.sign(first - second)


def _rewrite_claims(prompt, properties):
    """Make every stale part good, and recount the answer if it is stale."""
    stale_names = prompt.partition("depends on them:")[2]
    stale_ids = re.findall(r"step (\d+)", stale_names)
    parts = [re.search(rf"Step {step_id}: part (\d+)", prompt)[1] for step_id in stale_ids]
    claims = [f"part {part} is good" for part in parts]
    if "the answer" in stale_names:
        claims.append(str(prompt.count("is good") + sum(claim not in prompt for claim in claims)))
    return {"claims": claims}


def _select_supported_answer(prompt, properties):
    match = re.search(rf"Answer (\d+): {prompt.count('is good')}$", prompt, re.MULTILINE)
    return {"answer": int(match[1]) if match else 1}


def _request_search(prompt, properties):
    return {"tool": "search", "input": parse_options(prompt)[0]}


def _give_feedback(prompt, properties):
    return {"feedback": "fix the bad parts", "verdict": "wrong" if "is bad" in prompt else "right"}


def format_solution(states):
    """Return one claim for each state in the sequence `states`."""
    return "\n".join(f"part {part} is {state}" for part, state in enumerate(states, 1))


def make_scripted_solver(*solutions):
    """Return a solver that gives `solutions`, such as "good bad", in order, and then repeats the last one."""
    remaining = list(solutions)

    def solve_task(prompt, rng):
        solution = remaining.pop(0) if len(remaining) > 1 else remaining[0]
        return format_solution(solution.split())

    return solve_task


def make_random_solver(probability, part_count):
    """Return a solver that keeps the good parts in its prompt, and fixes the first bad part with `probability`."""

    def solve_task(prompt, rng):
        good_count = min(part_count, prompt.count("is good") + (rng.random() < probability))
        return format_solution(["good"] * good_count + ["bad"] * (part_count - good_count))

    return solve_task


async def count_good_parts(task, team):
    """Ask the solver once, and answer with its number of good parts. This is the default workflow."""
    turn = await team.agent("solver").ask(task.question)
    return str(turn.text.count("is good"))


def run_refined_episodes(
    engine, episode_count, workflow=count_good_parts, tools=None, roles=None, task=TASK, score_oracle=False, **settings
):
    """Run `workflow` with the `refine` `settings`, which default to MARINE, and return the episodes."""
    config = RefineConfig(**{"method": "marine", "steps": 32} | settings)
    request = RolloutRequest(0, task, episode_count, seed=0, wrapper=RefinementWrapper(config, score_oracle))
    return run_workflow(workflow, {"solver": engine}, tools, roles, request=request).episodes


def run_refined_episode(engine, workflow=count_good_parts, **options):
    """Return one episode of `run_refined_episodes`."""
    (episode,) = run_refined_episodes(engine, 1, workflow, **options)
    return episode


def get_notes(episode, kind):
    return [note for note in episode.notes if note["kind"] == kind]
