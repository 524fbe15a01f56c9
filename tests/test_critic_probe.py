import numpy as np
import pytest
import torch
from transformers import AutoModel

from benchmarks.critic_probe import RoleStep, compute_features, estimate_oracle_score, score_probe


def test_features_equal_those_of_separate_forward_passes(model):
    backbone = AutoModel.from_pretrained(model(), dtype=torch.float32)
    prompts = [(5, 6, 7), (5, 6, 8, 9), (5, 7), (10, 6, 7)]
    for prompt, features in compute_features(backbone, prompts).items():
        with torch.no_grad():
            expected = backbone(torch.tensor([prompt])).last_hidden_state[0, -1]
        np.testing.assert_allclose(features[-1], expected, atol=1e-4)


def test_probe_explains_only_what_its_layer_determines():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4, 200, 2, 8))
    steps = [
        RoleStep([], step_features[:, 0, 0] + index, step_features) for index, step_features in enumerate(features)
    ]
    assert score_probe(steps, [2, 3], layer_index=0, penalty=0.1) > 0.99
    assert score_probe(steps, [2, 3], layer_index=1, penalty=0.1) == pytest.approx(0, abs=0.1)


def test_oracle_explains_the_variance_between_prompts():
    def estimate_score(prompts, rewards):
        return estimate_oracle_score([RoleStep([(token,) for token in prompts], np.array(rewards), np.zeros(0))])

    assert estimate_score([1, 1, 2, 2], [0, 0, 1, 1]) == 1
    assert estimate_score([1, 1, 1, 1], [0, 0, 1, 1]) == pytest.approx(0)
    assert estimate_score([1, 2], [0, 1]) is None
