"""MARFT (arXiv 2504.16129): PPO for a team, with a central critic."""

from marl.algorithms.ppo import PpoAlgorithm
from marl.plugins.algorithms import AlgorithmRequirements
from marl.records import Turn


class Marft(PpoAlgorithm):
    """The `Algorithm` of `credit.method=marft`."""

    requirements = AlgorithmRequirements(needs_critic=True, supports_kl_reward=True)

    def split_into_chains(self, turns: list[Turn]) -> list[list[Turn]]:
        """Return a single chain of all roles' turns, so that credit flows from each agent to those before it."""
        return [turns] if turns else []
