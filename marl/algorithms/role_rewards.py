"""What a role earns beside the team's reward: its individual reward, and DAPO's overlong penalty."""

from marl.algorithms.normalization import has_variance
from marl.config import Config
from marl.records import ROLE_REWARD_PREFIX, Episode, Group


def compute_role_reward(episode: Episode, role: str, config: Config) -> float:
    """Return the individual reward of `role` plus the overlong penalty of its longest reply in `episode`."""
    reward = episode.scores.get(ROLE_REWARD_PREFIX + role, 0.0)
    role_config = config.roles[role]
    if role_config.overlong_buffer:
        length = max((len(turn.tokens) for turn in episode.turns if turn.role == role), default=0)
        penalty = compute_overlong_penalty(length, role_config.max_tokens, role_config.overlong_buffer)
        reward += config.credit.overlong_penalty * penalty
    return reward


def has_reward_variance(group: Group) -> bool:
    """Return whether the team's reward, or its sum with a role's individual reward, varies within `group`."""
    episodes = group.scored_episodes
    roles = {turn.role for episode in episodes for turn in episode.turns}
    return has_variance([episode.reward for episode in episodes]) or any(
        has_variance(list_role_returns(group, role)) for role in roles
    )


def list_role_returns(group: Group, role: str) -> list[float]:
    """Return the team's reward plus that of `role`, for each scored episode of `group` in which `role` took a turn."""
    return [
        episode.reward + episode.scores.get(ROLE_REWARD_PREFIX + role, 0.0)
        for episode in group.scored_episodes
        if any(turn.role == role for turn in episode.turns)
    ]


def compute_overlong_penalty(length: int, max_tokens: int, buffer_tokens: int) -> float:
    """Return min(0, -(length - (max_tokens - B)) / B) for B = `buffer_tokens`, and at least -1 (arXiv 2503.14476)."""
    excess_tokens = min(length, max_tokens) - (max_tokens - buffer_tokens)
    return min(0.0, -excess_tokens / buffer_tokens)
