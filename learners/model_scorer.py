"""Gives the algorithm access to the learner's critics, reference models and teachers.

The ranks must receive all calls in the same order, or their collectives would not match. So only the driver calls them,
and the algorithm's coroutine is suspended with a `ScoringRequest` until the driver has the scores.
"""

import functools
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import ray

from learners.messages import TEACHER_PREFIX
from learners.packer import Packer, RankScores, split_rank_scores
from marl.config import Config
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import FloatArray, IntArray, Sample, Turn

ScoringMethod = Literal["compute_values", "compute_reference_log_ratios", "compute_logprobs"]
"""The name of a method of `LearnerActor`."""


@dataclass(frozen=True)
class ScoringRequest:
    """Forward passes for the ranks. Awaiting it yields it to the caller of `coroutine.send`, who sends the scores."""

    method: ScoringMethod
    model_name: str
    rank_references: list[Any]
    """For each rank, an object reference to its packs."""

    def __await__(self) -> Generator[Self, RankScores, RankScores]:
        return (yield self)


class LearnerModelScorer:
    """The `ModelScorer` of a training run. It runs in the batch actor, without an event loop."""

    def __init__(
        self,
        config: Config,
        packer: Packer,
        model_directories: Mapping[str, str],
        roles_with_other_tokenizer: Collection[str],
    ) -> None:
        """`roles_with_other_tokenizer` are the roles whose vocabulary differs from the critic's."""
        self._config = config
        self._packer = packer
        self._roles_with_other_tokenizer = roles_with_other_tokenizer
        self._get_tokenizer = functools.cache(lambda model: ChatTokenizer(model_directories[model]))

    async def compute_values(self, critic_name: str, samples: Sequence[Sample]) -> list[FloatArray]:
        return await self._score_samples("compute_values", critic_name, samples)

    async def compute_reference_log_ratios(self, policy_name: str, samples: Sequence[Sample]) -> list[FloatArray]:
        return await self._score_samples("compute_reference_log_ratios", policy_name, samples)

    async def compute_teacher_logprobs(self, teacher: str, samples: Sequence[Sample]) -> list[FloatArray]:
        return await self._score_samples("compute_logprobs", TEACHER_PREFIX + teacher, samples)

    def encode_critic_prompt(self, turn: Turn) -> IntArray:
        """Return the turn's prompt, tokenized again if the role's tokenizer differs from the critic's."""
        if turn.role not in self._roles_with_other_tokenizer:
            return turn.prompt
        config = self._config
        text = self._get_tokenizer(config.get_policy(turn.role).model).decode(turn.prompt.tolist())
        return self._get_tokenizer(config.critic.model or config.model).encode(text)

    async def _score_samples(self, method: ScoringMethod, name: str, samples: Sequence[Sample]) -> list[FloatArray]:
        rank_packs = self._packer.pack_samples(name, samples)
        rank_scores = await ScoringRequest(method, name, list(map(ray.put, rank_packs)))
        return split_rank_scores(rank_packs, rank_scores)
