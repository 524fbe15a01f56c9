"""An engine's expert routing, from its replies through turns and samples to a pack."""

import itertools

import numpy as np

from learners.packing import build_packs
from marl.algorithms.grpo import assign_credit
from marl.algorithms.ppo import build_policy_samples
from marl.config.training import CreditConfig, PpoConfig
from tests.scripted import END, ScriptedEngine, run_workflow


class RoutingEngine(ScriptedEngine):
    """Reports the request's number and the token's position as the two experts of each token."""

    async def __call__(self, request):
        reply = await super().__call__(request)
        positions = range(len(request.prompt) + len(reply.tokens) - 1)
        reply.routed_experts = np.array([[[len(self.requests), position]] for position in positions], np.uint16)
        return reply


async def ask_three_times(task, team):
    agent = team.agent("a")
    for temperature in (0, 1, 1):  # The first turn is not trained, but the others need its routing.
        await agent.ask("Who?", temperature=temperature)
    return "Tam Dor"


def test_each_token_keeps_the_experts_of_the_first_turn_that_processed_it(chat):
    group = run_workflow(ask_three_times, {"a": RoutingEngine(chat, f"Tam Dor{END}")})
    turns = group.episodes[0].turns
    bounds = [0, *(len(turn.prompt) + len(turn.tokens) - 1 for turn in turns)]
    expected = [
        [[number, position]]
        for number, (start, end) in enumerate(itertools.pairwise(bounds), start=1)
        for position in range(start, end)
    ]
    assert turns[2].routed_experts[0] is turns[0].routed_experts[0]  # The size is not quadratic in the turn count.

    grpo_samples = assign_credit([group], CreditConfig(), seed=0, keep_all=True)
    ppo_samples = build_policy_samples({turn: np.ones(1) for turn in turns[1:]}, PpoConfig())
    for samples in (grpo_samples, ppo_samples):
        ((pack,),) = build_packs(samples, ["a"], capacity=512)
        assert pack.routed_experts.tolist() == expected
