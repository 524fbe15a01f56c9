"""Independent PPO: each role has a separate critic, and treats the other roles as part of the environment."""

from marl.algorithms.ppo import PpoAlgorithm
from marl.plugins.algorithms import AlgorithmRequirements
from marl.records import Turn


class Ippo(PpoAlgorithm):
    """The `Algorithm` of `credit.method=ippo`."""

    requirements = AlgorithmRequirements(needs_critic=True, needs_critic_per_role=True, supports_kl_reward=True)

    def split_into_chains(self, turns: list[Turn]) -> list[list[Turn]]:
        """Return one chain for each role."""
        roles = dict.fromkeys(turn.role for turn in turns)
        return [[turn for turn in turns if turn.role == role] for role in roles]
