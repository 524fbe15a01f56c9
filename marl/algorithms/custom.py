"""A user's advantage function, which `credit.method` names by import path."""

import dataclasses
import functools
import inspect
import reprlib

import numpy as np

from marl.algorithms.group_relative import GroupRelativeAlgorithm, RoleRewards
from marl.algorithms.normalization import RealArray
from marl.config import Config
from marl.errors import UserError
from marl.plugins.loader import import_object
from marl.records import Group
from marl.system.threads import call_with_timeout


class CustomAdvantages(GroupRelativeAlgorithm):
    """The `Algorithm` that calls `function(group)` or `function(group, role)` once for each group and role."""

    # A function of a single episode, as in REINFORCE or rejection sampling, has a gradient without variance.
    requirements = dataclasses.replace(GroupRelativeAlgorithm.requirements, needs_group_variance=False)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._setting = f"credit.method={config.credit.method}"
        self._function = import_object(config.credit.method, "credit.method")
        try:
            signature = inspect.signature(self._function)
            self._takes_role = "role" in signature.parameters
            signature.bind("group", **self._get_keywords("role"))
        except TypeError:
            raise UserError(f"{self._setting} must be a function of (group) or of (group, role).") from None
        if inspect.iscoroutinefunction(self._function):
            raise UserError(f"{self._setting} must be a plain function, not an `async def` function.")

    def estimate_advantages(self, role_rewards: RoleRewards) -> RealArray:
        """Call the function on the scored episodes, with `episode.reward` set to the role's reward."""
        episodes = tuple(
            dataclasses.replace(episode, scores=episode.scores | {"reward": reward})
            for episode, reward in zip(role_rewards.group.scored_episodes, role_rewards.rewards.tolist(), strict=True)
        )
        group = Group(role_rewards.group.group_id, episodes)
        call = functools.partial(self._function, group, **self._get_keywords(role_rewards.role))
        timeout_seconds = self._config.cluster.hang
        timeout_error = UserError(
            f"{self._setting} did not return within cluster.hang={timeout_seconds:g} s for the rewards "
            f"{reprlib.repr(role_rewards.rewards.tolist())}. Fix the function, or raise cluster.hang."
        )
        result = call_with_timeout(call, timeout_seconds, timeout_error)
        try:
            advantages = np.asarray(result, dtype=np.float64)
        except (TypeError, ValueError):
            advantages = np.empty(0)
        if advantages.shape != (len(episodes),) or not np.isfinite(advantages).all():
            raise UserError(
                f"{self._setting} must return one finite number for each episode, but for the rewards "
                f"{reprlib.repr(role_rewards.rewards.tolist())} it returned {reprlib.repr(result)}."
            )
        return advantages

    def _get_keywords(self, role: str) -> dict[str, str]:
        return {"role": role} if self._takes_role else {}
