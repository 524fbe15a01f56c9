"""Top-p and top-k: the CPU engine's distribution, and their path from a request to engines and endpoints."""

import asyncio

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from actors.engines.hf.sampling import compute_distribution
from marl.agents.team import RolloutDependencies
from marl.config.team import PolicyConfig, RoleConfig
from marl.engine import Request
from marl.inference.openai_client import OpenAIChatClient
from marl.records import Task
from marl.rollout.runner import EpisodeRunner, RolloutRequest
from tests.mock_endpoint import MockChatEndpoint
from tests.scripted import END, ScriptedEngine


@pytest.mark.parametrize(("top_p", "top_k"), [(1, 1), (1, 20), (0.95, 20), (0.8, 0), (0.01, 0), (0.9, 10_000)])
def test_distribution_equals_that_of_transformers(top_p, top_k):
    request = Request(prompt=None, max_tokens=1, temperature=0.6, seed=0, top_p=top_p, top_k=top_k)
    for logits in 3 * torch.randn(20, 500, generator=torch.Generator().manual_seed(0)):
        expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 500)(None, logits[None] / 0.6))
        logprobs, cdf = compute_distribution(logits, request)
        torch.testing.assert_close(logprobs.exp(), expected[0].softmax(-1))
        torch.testing.assert_close(cdf, expected[0].softmax(-1).cumsum(-1))


def test_request_applies_top_p_and_top_k_to_engines_and_endpoints_and_to_no_later_request(chat):
    async def ask_both_roles(task, team):
        await team.agent("local").ask(task.question)
        return (await team.agent("remote").ask(task.question)).text

    engine = ScriptedEngine(chat, f"x{END}")
    with MockChatEndpoint(lambda body: "x") as endpoint:
        client = OpenAIChatClient(PolicyConfig(**endpoint.policy))
        roles = dict.fromkeys(["local", "remote"], RoleConfig())
        tokenizers = {"local": chat, "remote": client.tokenizer}
        dependencies = RolloutDependencies(roles, tokenizers, {"local": engine, "remote": client}, (), None)
        runner = EpisodeRunner(ask_both_roles, None, dependencies)
        for truncation in ({"top_p": 0.9, "top_k": 20}, {}):
            asyncio.run(runner.run_group(RolloutRequest(0, Task("0", "?"), 1, 0, is_scored=False, **truncation)))
    assert [(request.top_p, request.top_k) for request in engine.requests] == [(0.9, 20), (1, 0)]
    assert [(body.get("top_p"), body.get("top_k")) for body in endpoint.request_bodies] == [(0.9, 20), (None, None)]
