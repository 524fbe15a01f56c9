"""Combines the team's reward, the roles' rewards and the workflow's own rewards into `Episode.scores`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from marl.records import ROLE_REWARD_PREFIX, Episode
from marl.rewards.scorer import Scorer, Scores, add_scores

WORKFLOW_REWARD_NAME = "reward/add_reward"
"""The key in `Episode.scores` of the sum that the workflow passed to `team.add_reward` for the whole team."""


def name_workflow_rewards(rewards: Mapping[str | None, float]) -> Scores:
    """Return the sums of `Team.add_reward`, which `rewards` holds by role or under None, as scores."""
    scores = {ROLE_REWARD_PREFIX + role: value for role, value in rewards.items() if role is not None}
    if None in rewards:
        scores |= dict.fromkeys(("reward", WORKFLOW_REWARD_NAME), rewards[None])
    return scores


async def score_roles(role_scorers: Mapping[str, Scorer], episode: Episode, step: int) -> Scores:
    """Return the scores of each role that has a reward and took a turn, without the terms that need the group."""
    scores: Scores = {}
    for role, scorer in role_scorers.items():
        if role_episode := _select_role_answer(episode, role):
            scores |= _rename_for_role(await scorer.score_episode(role_episode, step), role)
    return scores


async def add_group_scores(
    scorer: Scorer, role_scorers: Mapping[str, Scorer], episodes: Sequence[Episode], step: int
) -> list[Episode]:
    """Return `episodes`, none of which has failed, with the terms that score a whole group added to their scores."""
    scores = await scorer.score_group(episodes, step)
    for role, role_scorer in role_scorers.items():
        selected = {
            index: item for index, episode in enumerate(episodes) if (item := _select_role_answer(episode, role))
        }
        role_scores = await role_scorer.score_group(list(selected.values()), step)
        for index, episode_scores in zip(selected, role_scores, strict=True):
            scores[index] |= _rename_for_role(episode_scores, role)
    return [
        replace(episode, scores=add_scores(episode.scores, group_scores))
        for episode, group_scores in zip(episodes, scores, strict=True)
    ]


def _select_role_answer(episode: Episode, role: str) -> Episode | None:
    """Return `episode` with the last reply of `role` as its answer, or None if the role took no turn."""
    last_turn = next((turn for turn in reversed(episode.turns) if turn.role == role), None)
    return replace(episode, answer=last_turn.content) if last_turn else None


def _rename_for_role(scores: Scores, role: str) -> Scores:
    """Rename `reward` to the key of the role's reward, keep its named parts under that key, and drop other scores."""
    return {
        ROLE_REWARD_PREFIX + role + name.removeprefix("reward"): value
        for name, value in scores.items()
        if name.startswith("reward")
    }
