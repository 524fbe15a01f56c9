"""Learning rate schedules."""

import pytest

from marl.algorithms.schedules import compute_learning_rate
from marl.config.training import TrainConfig


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup": 2}, pytest.approx([0.5, 1, 1, 0.5])),
    ],
)
def test_learning_rates_match_hand_computed_values(settings, expected):
    config = TrainConfig(lr=1, steps=4, **settings)
    assert [compute_learning_rate(config, step) for step in range(1, 5)] == expected
