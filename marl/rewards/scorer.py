"""Construction and validation of the reward that a config names: one function, or a weighted sum of several."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from marl.agents.team import RolloutDependencies
from marl.config import Config
from marl.errors import UserError
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.plugins.loader import import_object
from marl.records import Episode, Task
from marl.rewards.conventions import Convention, RewardContext, RewardSignature
from marl.rewards.judge import JudgeReward, validate_judge_role
from marl.rewards.math_equivalence import require_math_verify
from marl.rewards.qa_metrics import exact_match, f1
from marl.rewards.terms import RewardTerm
from marl.rewards.unit_tests import TEST_TOOL_NAME, UnitTestReward, create_test_tool
from marl.system.concurrency import gather_or_cancel
from marl.tools.executor import Tool

Scores = dict[str, float]
NO_REWARD = "none"
"""The value of `reward` that has no terms, for a workflow that calls `team.add_reward`."""

REWARDS = {
    "strict_f1": "marl.rewards:compute_strict_f1",
    "f1": "marl.rewards:f1",
    "em": "marl.rewards:exact_match",
    "squad_f1": "marl.rewards.qa_metrics:compute_squad_f1",
    "squad_em": "marl.rewards.qa_metrics:compute_squad_em",
    "math": "marl.rewards.math_equivalence:compute_math_reward",
    "tests": "marl.rewards.unit_tests:UnitTestReward",
    "judge": "marl.rewards.judge:JudgeReward",
}
"""The import path of each built-in reward. `create_scorer` instantiates those that are classes."""


@dataclass(frozen=True)
class Scorer:
    """Computes a reward as a weighted sum of named terms, along with exact match and F1.

    An episode's scores are the sum of `score_episode` and its item of `score_group`. They hold `reward`, each
    unweighted term as `reward/NAME` if there are several, and each named part of a term as `reward/NAME/PART`.
    """

    terms: Mapping[str, RewardTerm]
    tokenizers: Mapping[str, ChatTokenizer] = field(default_factory=dict)
    """By role."""
    role: str | None = None
    """The role whose individual reward this is, or None for the team's reward."""

    @functools.cached_property
    def has_group_terms(self) -> bool:
        return any(term.signature.scores_group for term in self.terms.values())

    @functools.cached_property
    def depends_only_on_answer(self) -> bool:
        return all(term.signature.convention is Convention.ANSWER for term in self.terms.values())

    async def __call__(self, answer: str, task: Task) -> Scores:
        """Return all scores of `answer`, as those of an episode that has no turns and is alone in its group."""
        return await self.score_alone(Episode(task, answer=answer))

    async def score_alone(self, episode: Episode, step: int = 0) -> Scores:
        """Return all scores of `episode`, as if its group had no other episode."""
        scores = await self.score_episode(episode, step)
        return add_scores(scores, *await self.score_group([episode], step)) if self.has_group_terms else scores

    async def score_episode(self, episode: Episode, step: int = 0) -> Scores:
        """Return `em`, `f1` and the scores of the terms that take one episode. `step` is the training step."""
        (scores,) = await self._compute_terms([episode], step, scores_group=False)
        answer = episode.answer
        task = episode.task
        if not task.is_labeled:
            return scores | {"em": 0.0, "f1": 0.0}
        return scores | {"em": exact_match(answer, task), "f1": f1(answer, task)}

    async def score_group(self, episodes: Sequence[Episode], step: int = 0) -> list[Scores]:
        """Return each episode's scores from the terms that take all `episodes` of a task at once."""
        return await self._compute_terms(episodes, step, scores_group=True) if episodes else []

    async def _compute_terms(self, episodes: Sequence[Episode], step: int, scores_group: bool) -> list[Scores]:
        terms = {name: term for name, term in self.terms.items() if term.signature.scores_group == scores_group}
        pending = [
            term.compute_values(name, episodes, RewardContext(self.tokenizers, step, self.role))
            for name, term in terms.items()
        ]
        values_by_term = [await pending[0]] if len(pending) == 1 else await gather_or_cancel(pending)
        all_scores = []
        for index in range(len(episodes)):
            values = {name: value for name, row in zip(terms, values_by_term, strict=True) if (value := row[index])}
            scores = {"reward": math.fsum(terms[name].weight * value.score for name, value in values.items())}
            for name, value in values.items():
                if len(self.terms) > 1:
                    scores[f"reward/{name}"] = value.score
                scores |= {f"reward/{name}/{part}": number for part, number in value.parts.items()}
            all_scores.append(scores)
        return all_scores


def add_scores(*addends: Scores) -> Scores:
    """Return the sum of `addends` by name. A missing score counts as 0."""
    total: Scores = {}
    for scores in addends:
        for name, value in scores.items():
            total[name] = total.get(name, 0.0) + value
    return total


def get_reward_weights(config: Config) -> dict[str, float]:
    """Return the weight of each term of `config.reward`, keyed by its built-in name or import path."""
    if config.reward == NO_REWARD:
        return {}
    return {config.reward: 1.0} if isinstance(config.reward, str) else config.reward


def get_role_reward_configs(config: Config) -> dict[str, Config]:
    """Return, for each role that sets `roles.NAME.reward`, a copy of `config` with that as its `reward`."""
    return {
        name: config.model_copy(update={"reward": role.reward}) for name, role in config.roles.items() if role.reward
    }


def validate_rewards(config: Config) -> None:
    """Raise UserError if the team's reward or a role's reward cannot be loaded or lacks what it requires."""
    for reward_config in _list_reward_configs(config):
        _load_functions(reward_config)
        weights = get_reward_weights(reward_config)
        if "math" in weights:
            require_math_verify()
        if "judge" in weights:
            validate_judge_role(reward_config)


def validate_reward_inputs(config: Config, tasks: Sequence[Task]) -> None:
    """Raise UserError if `tasks` lack a column that a reward takes."""
    tasks_by_columns = {tuple(task.metadata): task for task in tasks}
    for reward_config in _list_reward_configs(config):
        for name, (function, _) in _load_functions(reward_config).items():
            if not isinstance(function, type):
                for task in tasks_by_columns.values():
                    RewardSignature(function).validate_columns(task, name)


def create_scorer(config: Config, dependencies: RolloutDependencies, role: str | None = None) -> Scorer:
    """Return the scorer of `config.reward`. The `tests` and `judge` rewards make their calls through `dependencies`."""
    instances: dict[type, Any] = {
        UnitTestReward: UnitTestReward(dependencies.call_tool),
        JudgeReward: JudgeReward(dependencies, config.judge.role or ""),
    }
    terms = {
        name: RewardTerm(instances[function] if isinstance(function, type) else function, weight)
        for name, (function, weight) in _load_functions(config).items()
    }
    return Scorer(terms, dependencies.tokenizers, role)


def create_reward_tools(config: Config) -> dict[str, Tool]:
    """Return the tools that the rewards call. They run with the other tools, but models cannot see or call them."""
    return {TEST_TOOL_NAME: replace(create_test_tool(), cache=True)} if requires_reward_tools(config) else {}


def requires_reward_tools(config: Config) -> bool:
    """Return whether the team's reward or any role's reward calls a tool."""
    return any("tests" in get_reward_weights(reward_config) for reward_config in _list_reward_configs(config))


def _list_reward_configs(config: Config) -> list[Config]:
    """Return one config for the team's reward, and one for each role's reward."""
    return [config, *get_role_reward_configs(config).values()]


def _load_functions(config: Config) -> dict[str, tuple[Any, float]]:
    """Import the terms of `config.reward`, and return each one's function and weight, keyed by metric name."""
    functions = {}
    for path, weight in get_reward_weights(config).items():
        function = import_object(path, "reward", REWARDS)
        name = path.rpartition(":")[2]
        if name in functions:
            raise UserError(f"Two terms of the reward are named {name}. Rename one, so that their metrics differ.")
        if path not in REWARDS:
            _validate_signature(function, path)
        functions[name] = (function, weight)
    return functions


def _validate_signature(function: Any, import_path: str) -> None:
    try:
        RewardSignature(function)
    except (TypeError, ValueError):
        conventions = ", ".join(convention.value for convention in Convention)
        raise UserError(
            f"The reward {import_path} must be a function of an answer and a task. It may take: {conventions}."
        ) from None
