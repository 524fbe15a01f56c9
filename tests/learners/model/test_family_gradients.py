"""Each family's gradient on a prefix tree, compared with transformers' gradient on one sample at a time."""

import functools

import pytest
import torch

from learners.model import sharded_model
from tests.learners.family_gradients import LORA, SAMPLES, assert_matches_reference_gradient, compute_tree_gradient
from tests.learners.trees import compute_gradient, compute_reference_gradient, make_random_samples, pack_samples
from tests.tiny_families import FAMILIES

pytestmark = pytest.mark.usefixtures("learner_factory")  # It initializes the process group.


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3-next", "falcon-h1", "mamba", "recurrent-gemma"])
def test_tree_gradient_of_the_full_model_matches_the_reference(model, family):
    gradient = compute_tree_gradient(model(family), None, recomputed_layer_count=1)
    assert_matches_reference_gradient(gradient, model(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_tree_gradient_of_an_adapter_matches_the_reference(model, family):
    gradient = compute_tree_gradient(model(family), LORA, recomputed_layer_count=3)
    assert_matches_reference_gradient(gradient, model(family))


def test_a_hybrid_model_traced_on_cpu_matches_the_reference_and_compiles_once(learner_factory, model, monkeypatch):
    monkeypatch.setattr(sharded_model.DeviceContext, "uses_compilation", True)
    monkeypatch.setattr("torch.compile", functools.partial(torch.compile, backend="eager"))
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    learner = learner_factory("qwen3.5-text")
    compute_gradient(learner, pack_samples(make_random_samples(0)))
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = compute_gradient(learner, pack_samples(SAMPLES))
    assert_matches_reference_gradient(actual, model("qwen3.5-text"))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3.5-text", "gpt-oss", "capped", "gemma4"])
def test_compiled_layers_match_the_reference_gradient(learner_factory, model, family, monkeypatch):
    monkeypatch.setattr(sharded_model, "count_recomputed_layers", lambda *_: 1)
    samples = make_random_samples(2, max_length=90)
    actual = compute_gradient(learner_factory(family, "bfloat16", memory_fraction=0.2), pack_samples(samples))
    for name, expected in compute_reference_gradient(model(family), samples).items():
        # In bfloat16 some tokens select other experts, so the bound is lower than for dense models.
        assert torch.cosine_similarity(actual[name].flatten(), expected.flatten(), dim=0) > 0.9, name
