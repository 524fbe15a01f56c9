"""The engine's choice of experts, from a reply through turns, samples and packs to the learner's gradient."""

import dataclasses
import zlib

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from learners.learner import Learner
from learners.messages import LearnerSpec
from learners.model.routing_replay import RoutingReplay
from marl.config.training import TrainConfig
from marl.models.loader import get_decoder_layers
from tests import tiny
from tests.learners.trees import ROLES, compute_gradient, compute_sample_logprobs, make_random_samples, pack_samples

LAYER_COUNT = 3
EXPERT_WEIGHT_FORMULAS = {
    "qwen3-moe": lambda logits, experts: logits.gather(1, experts).softmax(1),
    "qwen3.5-moe": lambda logits, experts: logits.gather(1, experts).softmax(1),
    "mixtral": lambda logits, experts: logits.gather(1, experts).softmax(1),
    "gpt-oss": lambda logits, experts: logits.gather(1, experts).softmax(1),
    "glm4.5": lambda logits, experts: 2.5 * torch.nn.functional.normalize(logits.gather(1, experts).sigmoid(), p=1),
}


def choose_experts(tokens):
    """Return two of four experts for each token and layer. Like an engine's, they depend only on its prefix."""
    seeds = [zlib.crc32(tokens[: length + 1].tobytes()) for length in range(len(tokens))]
    scores = np.array([np.random.default_rng(seed).random((LAYER_COUNT, 4)) for seed in seeds])
    return scores.argsort(-1)[..., :2].astype(np.uint8)


def compute_forced_gradient(model_directory, samples, compute_expert_weights):
    """Return the gradient of transformers' model, one sample at a time, with each router's output overwritten."""
    model = tiny.load_reference_model.__wrapped__(model_directory)

    def overwrite_choice(router, inputs, outputs):
        experts = torch.tensor(choose_experts(sample.tokens)[: len(outputs[0]), router.layer_index]).long()
        return outputs[0], compute_expert_weights(outputs[0], experts), experts

    for name, module in model.named_modules():
        if type(module).__name__.endswith("Router"):
            module.layer_index = int(name.split(".")[2])
            module.register_forward_hook(overwrite_choice)
    for sample in samples:
        logprobs = compute_sample_logprobs(model, sample)
        importance_weights = (logprobs.detach() - torch.tensor(sample.logprobs)).exp().clamp(max=2)
        (torch.tensor(sample.weights * sample.advantages) * importance_weights * logprobs).sum().neg().backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.usefixtures("learner_factory")  # It initializes the process group.
@pytest.mark.parametrize("family", EXPERT_WEIGHT_FORMULAS)
def test_the_trees_gradient_follows_the_reported_experts(model, family):
    samples = [
        dataclasses.replace(sample, routed_experts=tuple(np.array_split(choose_experts(sample.tokens[:-1]), 2)))
        for sample in make_random_samples(0)[:5]
    ]
    learner = Learner(LearnerSpec(model(family), "float32", TrainConfig(), ROLES, 512))
    # With no memory for activations, every layer runs again during backward, and must choose the same experts.
    learner.sharded_model._device_context = dataclasses.replace(
        learner.rank_context.device_context, activation_budget_bytes=0
    )
    expected = compute_forced_gradient(model(family), samples, EXPERT_WEIGHT_FORMULAS[family])
    torch.testing.assert_close(compute_gradient(learner, pack_samples(samples)), expected, rtol=1e-3, atol=1e-4)

    tokens = samples[0].tokens
    own_logprobs = tiny.compute_reference_logprobs(tiny.load_reference_model(model(family)), tokens)
    assert learner.compute_logprobs(tokens) == pytest.approx(own_logprobs.detach().numpy(), abs=1e-4)


def test_routers_compile_once_and_choose_for_unreported_tokens(model):
    reference_model = tiny.load_reference_model.__wrapped__(model("qwen3-moe"))
    routers = [layer.mlp.gate for layer in get_decoder_layers(reference_model).values()]
    hidden_states = torch.randn(6, 64)
    own_choices = [router(hidden_states)[2] for router in routers]
    reported = choose_experts(np.arange(4)).astype(np.int16)
    RoutingReplay(reference_model).set_routed_experts(reported, 6, torch.device("cpu"))
    counter = CompileCounter()
    for layer_index, router in enumerate(routers):
        choices = torch.compile(router.forward, backend=counter, fullgraph=True)(hidden_states)[2]
        assert choices.tolist() == reported[:, layer_index].tolist() + own_choices[layer_index][4:].tolist()
    assert counter.frame_count == 1


def test_a_layer_reported_as_all_zeros_chooses_its_own_experts(model):
    reference_model = tiny.load_reference_model.__wrapped__(model("qwen3-moe"))
    routers = [layer.mlp.gate for layer in get_decoder_layers(reference_model).values()]
    hidden_states = torch.randn(4, 64)
    own_choices = routers[1](hidden_states)[2]
    reported = choose_experts(np.arange(4)).astype(np.int16)
    reported[:, 1] = 0
    RoutingReplay(reference_model).set_routed_experts(reported, 4, torch.device("cpu"))
    assert routers[0](hidden_states)[2].tolist() == reported[:, 0].tolist()
    assert routers[1](hidden_states)[2].tolist() == own_choices.tolist()
