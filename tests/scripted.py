"""A fake engine with scripted replies, helpers that run a workflow on it, and builders of test records."""

import asyncio

import numpy as np

from marl.agents.team import RolloutDependencies
from marl.config import load_config
from marl.config.team import RoleConfig
from marl.engine import Reply
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import Episode, Group, Task, Turn, Version
from marl.rewards import f1
from marl.rewards.scorer import RewardTerm, Scorer, create_reward_tools
from marl.rollout.factory import create_runner, validate_team
from marl.rollout.runner import EpisodeRunner, RolloutRequest
from marl.tools.executor import ToolExecutor

END = "<|im_end|>"


class ScriptedEngine:
    """Returns `replies` in order, and repeats the last. Each is text, token ids, or a function of the prompt's text."""

    def __init__(self, chat, *replies):
        self.chat = chat
        self.replies = replies
        self.requests = []
        self.running_count = 0
        self.max_running_count = 0

    async def __call__(self, request):
        reply = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        self.running_count += 1
        self.max_running_count = max(self.running_count, self.max_running_count)
        await asyncio.sleep(0)
        self.running_count -= 1
        if callable(reply):
            reply = reply(self.chat.decode(request.prompt.tolist()))
        if isinstance(reply, str):
            reply = self.chat.encode(reply).tolist()
        tokens, stop_reason = self._apply_stop_conditions(reply, request)
        logprobs = -np.arange(1, len(tokens) + 1, dtype=np.float32)
        return Reply(np.array(tokens, np.int32), logprobs, stop_reason)

    @property
    def prompts(self):
        """The decoded prompt of each request so far."""
        return [self.chat.decode(request.prompt.tolist()) for request in self.requests]

    def _apply_stop_conditions(self, reply_tokens, request):
        """Return the prefix of `reply_tokens` that an engine would generate, and the stop reason."""
        tokens = []
        for token in reply_tokens[: request.max_tokens]:
            tokens.append(token)
            if token in request.end_tokens:
                return tokens, "end"
            if any(stop_string in self.chat.decode(tokens) for stop_string in request.stop):
                return tokens, "string"
        return tokens, "length"


def build_runner(workflow, engines, tools=None, roles=None, reward=f1):
    """Return a runner of `workflow`. `engines` and `roles`, which holds non-default settings, are by role."""
    executor = ToolExecutor(tools or {}, timeout=5, cache_size=16)
    role_configs = {role: RoleConfig(**(roles or {}).get(role, {})) for role in engines}
    tokenizers = {role: engine.chat for role, engine in engines.items()}
    dependencies = RolloutDependencies(role_configs, tokenizers, engines, executor.specs, executor.call)
    return EpisodeRunner(workflow, Scorer({"mine": RewardTerm(reward)}, tokenizers), dependencies)


def run_workflow(workflow, engines, tools=None, roles=None, reward=f1, request=None):
    """Run `workflow` on the runner of `build_runner`, and return its group."""
    runner = build_runner(workflow, engines, tools, roles, reward)
    request = request or RolloutRequest(0, Task("t", "Who is the mayor of Belmar?", ("Tam Dor",)), 1, seed=0)
    return asyncio.run(runner.run_group(request))


def run_configured_workflow(settings, task, engines=None, model_directory=None, tools=None, **request_fields):
    """Run the team that `settings` describe, and return its episodes.

    `engines` is by role, and may omit a role that takes no turn. They use the tokenizer in `model_directory`.
    """
    config = load_config({"model": "unused", "workflow": "tests.scripted:ask_once", "roles": {"a": {}}} | settings)
    validate_team(config)
    executor = ToolExecutor((tools or {}) | create_reward_tools(config), timeout=5, cache_size=64)
    tokenizers = dict.fromkeys(engines, ChatTokenizer(model_directory, config.chat)) if engines else {}
    pools = {pool: (engines or {}).get(role) for role, pool in config.role_pools.items()}
    runner = create_runner(config, tokenizers, pools, executor.specs, executor.call)
    request = RolloutRequest(0, task, **{"episode_count": 1, "seed": 0} | request_fields)
    return asyncio.run(runner.run_group(request)).episodes


async def ask_once(task, team):
    """Return role `a`'s reply to the question."""
    return (await team.agent("a").ask(task.question)).text


def make_turn(role, agent, prompt, tokens, temperature=1.0):
    """Return a turn whose index equals `agent`, and whose tokens all have log-probability -1."""
    return Turn(
        index=agent,
        role=role,
        agent=agent,
        new_prompt_tokens=np.array(prompt, np.int32),
        tokens=np.array(tokens, np.int32),
        logprobs=np.full(len(tokens), -1, np.float32),
        temperature=temperature,
        versions=(Version(1, 0), Version(1, 0)),
        stop="end",
        after=(),
        cached=0,
        message="",
        prefill="",
        text="",
        trainable=temperature > 0,
    )


def make_group(rewards, reader_counts=None, group_id=0):
    """Return a group with one episode per reward. A reward of None gives a failed episode.

    Episode i has one System 2 turn of i + 1 tokens, and `reader_counts[i]` System 1 turns.
    """
    episodes = []
    for episode_index, reward in enumerate(rewards):
        turns = [make_turn("system2", 0, [group_id, episode_index], [7] * (episode_index + 1))]
        for reader_index in range(reader_counts[episode_index] if reader_counts else 0):
            prompt = [group_id, episode_index, reader_index]
            turns.append(make_turn("system1", 1 + reader_index, prompt, [8] * (reader_index + 2)))
        scores = {} if reward is None else {"reward": reward, "em": 0.0, "f1": 0.0}
        episodes.append(Episode(Task("same", "?"), tuple(turns), scores=scores, error=None if scores else "down"))
    return Group(group_id, tuple(episodes))
