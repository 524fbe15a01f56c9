"""MARFT and IPPO, compared with hand-computed values and with a naive reference implementation."""

import asyncio
import dataclasses
import random
import zlib
from typing import NamedTuple

import numpy as np
import pytest

from marl.algorithms.batch_builder import BatchBuilder
from marl.algorithms.gae import compute_turn_rewards, estimate_chain
from marl.algorithms.ppo import build_policy_samples
from marl.algorithms.schedules import get_active_roles
from marl.config import load_config
from marl.config.training import PpoConfig
from marl.records import Episode, Group, Task, Turn
from tests.scripted import make_turn

ROLES = ("a", "b", "c")


class Timestep(NamedTuple):
    turn: Turn
    reward: float
    value: float
    gamma: float
    lam: float


class HashScorer:
    """A `ModelScorer` whose outputs are hashes, so they depend on the model's name and on the exact context."""

    async def compute_values(self, name, samples):
        return [
            np.array([hash_context(name, sample.tokens[:target]) for target in sample.targets], np.float32)
            for sample in samples
        ]

    compute_reference_log_ratios = compute_values

    def encode_critic_prompt(self, turn):
        return turn.prompt


def hash_context(model_name, context):
    return zlib.crc32(repr((model_name, [*map(int, context)])).encode()) / 2**32


def make_config(*overrides):
    settings = {"model": "m", "workflow": "graph", "roles": {role: {} for role in ROLES}, "credit": {"method": "marft"}}
    return load_config(settings, overrides)


def build_batch(config, episodes, step=1):
    return asyncio.run(BatchBuilder(config, HashScorer()).build_training_batch([Group(0, tuple(episodes))], step))


def make_random_episode(rng):
    """Return an episode and its trainable turns in declaration order.

    The episode records the turns in a random completion order, as it does when agents run concurrently.
    """
    roles = rng.sample(ROLES, rng.randint(1, 3))
    declared_turns = []
    previous_round = []
    for _ in range(rng.randint(1, 4)):
        round_start = len(declared_turns)
        for role in roles:
            prompt, reply = ([rng.randrange(9) for _ in range(rng.randint(1, 6))] for _ in range(2))
            turn = make_turn(role, len(declared_turns), prompt, reply, temperature=rng.choice([0, 1, 1, 1]))
            same_round = [index for index in range(round_start, len(declared_turns)) if rng.random() < 0.5]
            text = "x " * rng.randint(0, 3)
            declared_turns.append(dataclasses.replace(turn, after=(*previous_round, *same_round), text=text))
        previous_round = list(range(round_start, len(declared_turns)))

    completion_order = []
    while len(completion_order) < len(declared_turns):
        ready_indices = [
            index
            for index, turn in enumerate(declared_turns)
            if index not in completion_order and set(turn.after) <= set(completion_order)
        ]
        completion_order.append(rng.choice(ready_indices))
    turns = [
        dataclasses.replace(
            turn, index=completion_order.index(index), after=tuple(map(completion_order.index, turn.after))
        )
        for index, turn in enumerate(declared_turns)
    ]
    episode = Episode(Task("", ""), tuple(turns[index] for index in completion_order), scores={"reward": rng.random()})
    return episode, [turn for turn in turns if turn.trainable]


def compute_reference_gae(turns, team_reward, config):
    """Return (turn, advantage, value) for each timestep, from the explicit sum rather than the recursion.

    A_t is the sum over l of delta_(t+l), times the product of gamma lambda from t up to t + l.
    """
    ppo = config.ppo
    timesteps = []
    for turn_index, turn in enumerate(turns):
        tokens = [*turn.prompt, *turn.tokens]
        prompt_length = len(turn.prompt)
        kl_penalties = [
            ppo.kl_reward * hash_context("default", tokens[:end]) for end in range(prompt_length, len(tokens))
        ]
        if ppo.level == "action":
            kl_penalties = [sum(kl_penalties)]
        if ppo.decay:
            turn_reward = team_reward * ppo.decay ** (len(turns) - 1 - turn_index)
        else:
            turn_reward = team_reward if turn is turns[-1] else 0
        for offset, kl_penalty in enumerate(kl_penalties):
            value = hash_context(config.get_critic_name(turn.role), tokens[: prompt_length + offset])
            if offset == len(kl_penalties) - 1:
                timesteps.append(Timestep(turn, turn_reward - kl_penalty, value, ppo.gamma, ppo.lam))
            else:
                timesteps.append(Timestep(turn, -kl_penalty, value, ppo.token_gamma, ppo.token_lam))

    results = []
    for start, first_timestep in enumerate(timesteps):
        advantage = 0
        discount = 1
        for index, timestep in enumerate(timesteps[start:], start):
            next_value = timesteps[index + 1].value if index + 1 < len(timesteps) else 0
            advantage += discount * (timestep.reward + timestep.gamma * next_value - timestep.value)
            discount *= timestep.gamma * timestep.lam
        results.append((first_timestep.turn, advantage, first_timestep.value))
    return results


def test_two_agent_chain_matches_hand_computed_values():
    first, second = estimate_chain(np.array([0, 1]), [np.array([0.4]), np.array([0.6])], [], PpoConfig())
    assert [*first.advantages, *second.advantages] == pytest.approx([0.5702, 0.4])
    assert [*first.returns, *second.returns] == pytest.approx([0.9702, 1])


def test_reward_is_not_discounted_within_a_reply_by_default():
    (estimate,) = estimate_chain(np.array([1]), [np.zeros(100)], [], PpoConfig(level="token"))
    assert estimate.advantages.tolist() == [1] * 100
    (estimate,) = estimate_chain(np.array([1]), [np.zeros(101)], [], PpoConfig(token_gamma=0.99, token_lam=0.95))
    assert estimate.advantages[0] == pytest.approx(0.002, abs=2e-4)


@pytest.mark.parametrize("method", ["marft", "ippo"])
@pytest.mark.parametrize("level", ["action", "token"])
@pytest.mark.parametrize("seed", range(12))
def test_advantages_and_returns_match_the_reference_on_random_teams_and_horizons(seed, level, method):
    rng = random.Random(seed)
    settings = {f"ppo.{name}": rng.uniform(0.5, 1) for name in ("gamma", "lam", "token_gamma", "token_lam")}
    settings |= {"ppo.decay": rng.choice([None, 0.8]), "ppo.kl_reward": rng.choice([0, 0.1]), "ppo.level": level}
    config = make_config(settings, {"credit.method": method, "critic.per_role": seed % 2})
    episode_turns = dict(make_random_episode(rng) for _ in range(5))
    expected = []
    for episode, turns in episode_turns.items():
        chains = [turns] if method == "marft" else [[turn for turn in turns if turn.role == role] for role in ROLES]
        for chain in chains:
            expected += compute_reference_gae(chain, episode.reward, config)
    batch = build_batch(config, list(episode_turns))

    all_advantages = np.array([advantage for _, advantage, _ in expected])
    all_turns = [turn for turns in episode_turns.values() for turn in turns]
    (samples,) = batch.minibatches["default"]
    critic_samples = {name: iter(batches[0]) for name, batches in batch.minibatches.items() if name != "default"}
    for turn, sample in zip(all_turns, samples, strict=True):
        advantages, values = np.array([row[1:] for row in expected if row[0] is turn]).T
        assert sample.tokens[sample.targets].tolist() == turn.tokens.tolist()
        standardized = (advantages - all_advantages.mean()) / all_advantages.std()
        assert sample.advantages == pytest.approx(np.broadcast_to(standardized, len(turn.tokens)), abs=1e-5)
        critic_sample = next(critic_samples[config.get_critic_name(turn.role)])
        assert critic_sample.old_values == pytest.approx(values, abs=1e-5)
        assert critic_sample.returns == pytest.approx(advantages + values, abs=1e-5)
    for role in {turn.role for turn in all_turns}:
        assert sum(sample.weights.sum() for sample in samples if sample.role == role) == pytest.approx(1)


@pytest.mark.parametrize(("normalization", "expected_scale"), [("sum", 1), ("tokens", 1 / 6), ("words", 1 / 2)])
def test_action_logprob_is_a_sum_or_is_divided_by_token_or_word_count(normalization, expected_scale):
    turn = dataclasses.replace(make_turn("a", 0, [1], [2] * 6), text="two words")
    (sample,) = build_policy_samples({turn: np.array([3.0])}, PpoConfig(normalise=normalization))
    assert sample.sequence_ratio_scale == expected_scale
    assert sample.weights * sample.advantages == pytest.approx([3 * expected_scale] * 6)


def test_turn_rewards_combine_team_reward_decay_and_role_rewards():
    turns = [make_turn(role, 0, [1], [2]) for role in "abab"]
    assert compute_turn_rewards(turns, 8, {}, None).tolist() == [0, 0, 0, 8]
    assert compute_turn_rewards(turns, 8, {}, 0.5).tolist() == [1, 2, 4, 8]
    assert compute_turn_rewards(turns, 8, {"a": 3}, None).tolist() == [0, 0, 3, 8]
    assert compute_turn_rewards(turns, 0, {"a": 3, "b": 5}, None).tolist() == [0, 0, 3, 5]


def test_only_the_critic_trains_during_warmup_and_then_roles_alternate():
    config = make_config("critic.warmup=2", "train.take_turns=2", "policies.b.frozen=true", "policies.c.lora=4")
    assert ["".join(get_active_roles(config, step)) for step in range(1, 9)] == ["", "", "a", "a", "c", "c", "a", "a"]
    episode = Episode(Task("", ""), (make_turn("a", 0, [1], [2]), make_turn("c", 1, [3], [4])), scores={"reward": 1})
    trained_names = [list(build_batch(config, [episode], step).minibatches) for step in (2, 3, 5)]
    assert trained_names == [["value:"], ["value:", "default"], ["value:", "c"]]


def test_step_without_trainable_turns_has_no_minibatches():
    greedy_episode = Episode(Task("", ""), (make_turn("a", 0, [1], [2], temperature=0),), scores={"reward": 1})
    failed_episode = Episode(Task("", ""), error="down")
    assert build_batch(make_config(), [greedy_episode, failed_episode]).minibatches == {}
