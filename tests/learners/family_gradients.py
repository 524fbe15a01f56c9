"""The gradients of full fine-tuning and of an adapter on one random tree, from the learner and from transformers."""

import copy
import functools
from unittest import mock

import torch
from torch.distributed.tensor import distribute_tensor

from learners.learner import Learner
from learners.messages import LearnerSpec
from learners.model import sharded_model
from learners.packing import build_packs
from marl.config.training import TrainConfig
from marl.models.peft_format import AdapterSpec
from tests import tiny
from tests.learners.trees import ROLES, compute_gradient, compute_model_gradient, make_random_samples

SAMPLES = make_random_samples(2, count=4, max_length=16)
LORA = AdapterSpec(2, 4)


def make_adapter_weight(shape):
    return 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def compute_tree_gradient(
    model_directory, adapter, rank=0, rank_count=1, recomputed_layer_count=2, sequence_parallel=1
):
    """Return the learner's gradient on `SAMPLES`: of the full model, or of a random `adapter` unless that is None."""
    learner = Learner(
        LearnerSpec(
            model_directory, "float32", TrainConfig(), ROLES, 512, adapter=adapter, sequence_parallel=sequence_parallel
        )
    )
    if adapter:
        for weight in learner.weights.values():
            random_weight = make_adapter_weight(weight.shape)
            weight.detach().copy_(distribute_tensor(random_weight, weight.device_mesh, weight.placements))
    shares_prefixes = learner.sharded_model.model.shares_prefixes
    assert shares_prefixes == (learner.sharded_model.model.config.model_type != "recurrent_gemma")
    packs = build_packs(SAMPLES, ROLES, 512, rank_count // sequence_parallel, shares_prefixes)[
        rank // sequence_parallel
    ]
    with mock.patch.object(sharded_model, "count_recomputed_layers", return_value=recomputed_layer_count):
        return compute_gradient(learner, packs)


def assert_matches_reference_gradient(gradient, model_directory):
    """Compare the result of `compute_tree_gradient` with transformers' gradient, computed one sample at a time."""
    adapted_modules = tuple(name.removesuffix(".lora_A.weight") for name in gradient if "lora_A" in name)
    expected = _compute_expected_gradient(model_directory, adapted_modules)
    torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-5)


@functools.cache
def _compute_expected_gradient(model_directory, adapted_modules):
    """An adapter's gradient follows by the chain rule from that of the merged weights W + scale * B A."""
    model = copy.deepcopy(tiny.load_reference_model(model_directory))
    factors = {}
    for name in adapted_modules:
        weight = model.get_submodule(name).weight.detach()
        factors[name] = make_adapter_weight((LORA.rank, weight.shape[1])), make_adapter_weight((len(weight), LORA.rank))
        weight += LORA.scale * factors[name][1] @ factors[name][0]
    gradient = compute_model_gradient(model, SAMPLES)
    adapter_gradient = {}
    for name, (lora_a, lora_b) in factors.items():
        adapter_gradient[f"{name}.lora_A.weight"] = LORA.scale * lora_b.T @ gradient[f"{name}.weight"]
        adapter_gradient[f"{name}.lora_B.weight"] = LORA.scale * gradient[f"{name}.weight"] @ lora_a.T
    return adapter_gradient or gradient
