"""A property test of what is trained when a client extends, retries, edits and summarizes its history."""

import asyncio
import itertools
import random
from collections import Counter

import numpy as np
import pytest

from marl.algorithms.grpo import assign_credit, compute_turn_advantages
from marl.config.training import CreditConfig
from marl.engine import Reply
from marl.evaluation.episode_metrics import compute_group_metrics
from marl.records import Task
from marl.rollout.runner import RolloutRequest
from tests.marl.gateway.clients import CALL_REPLY, CHAT_TOOLS, QUESTION, post
from tests.scripted import END, ScriptedEngine, run_workflow

ACTIONS = ("extend", "extend", "extend", "retry", "retry_at_once", "rewind", "edit", "summarize", "drop_oldest")


class RecordingEngine:
    """Spells each reply in single characters, so that encoding its text again would give other token ids."""

    def __init__(self, chat, rng):
        self.chat = chat
        self.rng = rng
        self.exchanges = []

    async def __call__(self, request):
        await asyncio.sleep(0.001)
        # Equal replies are frequent, so a text alone does not identify a turn.
        text = self.rng.choice(["the town", " the town ", "the river"])
        tokens = [token for character in text for token in self.chat.encode(character)]
        tokens += self.chat.encode(self.rng.choice([END, CALL_REPLY])).tolist()
        self.exchanges.append((tuple(request.prompt.tolist()), tuple(map(int, tokens))))
        logprobs = np.full(len(tokens), -len(self.exchanges), np.float32)  # It identifies the exchange in a sample.
        return Reply(np.array(tokens, np.int32), logprobs, "end")


def change_history(rng, history, action, unique_text):
    """Return the next request's messages. `history` ends with a reply."""
    if action in ("retry", "retry_at_once"):
        return history[:-1]
    if action == "summarize":
        return [{"role": "user", "content": f"Summary {unique_text}"}]
    if action == "rewind":
        history = history[: rng.randrange(len(history)) + 1]
    elif action == "drop_oldest":
        history = history[2:]
    elif action == "edit":
        index = rng.randrange(len(history))
        history = [*history[:index], history[index] | {"content": f"Edited {unique_text}"}, *history[index + 1 :]]
    calls = history[-1].get("tool_calls", ()) if history else ()
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"Result {unique_text}"} for call in calls]
    return history + (results or [{"role": "user", "content": f"Next {unique_text}"}])


@pytest.mark.parametrize("seed", range(4))
def test_each_reply_is_trained_once_in_the_context_that_sampled_it(chat, seed):
    engine = RecordingEngine(chat, random.Random(seed))
    rewards = itertools.count()

    async def workflow(task, team):
        rng = random.Random(team.seed)
        endpoint = team.get_endpoint("a")
        messages = [QUESTION]
        action = "start"
        for step in range(15):
            previous_turn = team.turns[-1] if team.turns else None
            body = {"messages": messages, "tools": CHAT_TOOLS}
            request_count = 2 if action == "retry_at_once" else 1
            responses = await asyncio.gather(*(post(endpoint, json=body) for _ in range(request_count)))
            prompt = team.turns[-1].prompt.tolist()
            # The model saw the client's history: all of it, in order, and no message that the client removed.
            expected_texts = [message["content"].strip() for message in messages if message["content"]]
            remaining_prompt = chat.decode(prompt)
            assert remaining_prompt.count("<|im_start|>") == len(messages) + 2
            for text in expected_texts:
                remaining_prompt = remaining_prompt[remaining_prompt.index(text) + len(text) :]
            if action == "extend":
                assert team.turns[-1].agent in [turn.agent for turn in team.turns[-3:-1]]
            if action == "retry":
                assert team.turns[-1].agent != previous_turn.agent
            action = rng.choice(ACTIONS)
            messages = change_history(rng, [*messages, responses[0][1]["choices"][0]["message"]], action, step)
        return str(next(rewards) ** 2)

    request = RolloutRequest(0, Task("t", "?"), 4, seed)
    group = run_workflow(workflow, {"a": engine}, reward=lambda answer, task: float(answer), request=request)
    trained = Counter()
    for sample in assign_credit([group], CreditConfig(), seed):
        for logprob in np.unique(sample.logprobs):
            targets = sample.targets[sample.logprobs == logprob]
            exchange = (tuple(sample.tokens[: targets[0]].tolist()), tuple(sample.tokens[targets].tolist()))
            assert exchange == engine.exchanges[int(-logprob) - 1]
            trained[int(-logprob) - 1] += 1
    assert trained == Counter(range(len(engine.exchanges)))
    assert 0 < compute_group_metrics([group], 1)["fork_rate"] < 1


def test_a_retry_reuses_the_token_ids_of_the_replies_before_it(chat):
    async def workflow(task, team):
        endpoint = team.get_endpoint("a")
        _, response = await post(endpoint, json={"messages": [QUESTION]})
        for _ in range(2):
            await post(endpoint, json={"messages": [QUESTION, response["choices"][0]["message"], QUESTION]})
        return ""

    (episode,) = run_workflow(workflow, {"a": RecordingEngine(chat, random.Random(0))}).episodes
    first, second, retry = episode.turns
    assert retry.prompt.tolist() == second.prompt.tolist()
    assert retry.parent is second.parent is first
    assert (second.agent, second.fork_of, retry.agent, retry.fork_of) == (0, None, 1, 0)
    assert episode.counts == {"gateway_calls": 3, "gateway_forks": 1}


def test_an_episode_counts_once_in_the_baseline_however_often_it_forks(chat):
    request_counts = iter([5, 1])

    async def workflow(task, team):
        request_count = next(request_counts)
        for _ in range(request_count):
            await post(team.get_endpoint("a"), json={"messages": [QUESTION]})
        return str(request_count)

    engines = {"a": ScriptedEngine(chat, "Wet." + END)}
    request = RolloutRequest(0, Task("t", "?"), 2, 0)
    group = run_workflow(workflow, engines, reward=lambda answer, task: float(answer), request=request)
    advantages = compute_turn_advantages([group], CreditConfig(baseline="samples"))
    forked, unforked = (advantages[episode.turns[-1]].item() for episode in group.episodes)
    assert forked == pytest.approx(-unforked) and forked > 0
