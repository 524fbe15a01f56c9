"""The registry of algorithms, and the requirements that they declare."""

import pytest

from marl.config import load_config


@pytest.mark.parametrize(
    ("method", "needs_critic", "critic_name"),
    [("grpo", False, "value:"), ("marft", True, "value:"), ("ippo", True, "value:system1")],
)
def test_config_follows_the_requirements_of_its_algorithm(method, needs_critic, critic_name):
    config = load_config({"model": "unused", "credit": {"method": method}})
    assert config.algorithm_requirements.needs_critic == needs_critic
    assert config.get_critic_name("system1") == critic_name
