"""Full fine-tuning on one rank, compared with transformers and autograd."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import torch

from learners.checkpoint import AsyncSave, load_checkpoint
from learners.export import export_policy
from learners.model import sharded_model
from learners.model.memory_estimate import count_recomputed_layers, estimate_resident_bytes
from learners.packing import build_pack, build_padding_pack
from marl.models.dimensions import ModelDimensions
from tests import tiny
from tests.learners.trees import (
    ROLES,
    compute_gradient,
    compute_reference_gradient,
    compute_sample_logprobs,
    copy_weights,
    make_random_samples,
    pack_samples,
    save_checkpoint,
)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_tree_gradient_matches_per_sample_gradient_for_any_pack_count(learner_factory, model, architecture):
    learner = learner_factory(architecture)
    assert learner.sharded_model.model.shares_prefixes
    for seed, max_length in [(0, 14), (1, 14), (2, 90)]:
        samples = make_random_samples(seed, max_length=max_length)
        expected = compute_reference_gradient(model(architecture), samples)
        pack_counts = set()
        for capacity in (1000, 3 * max_length, max_length, 2):
            packs = pack_samples(samples, capacity)
            pack_counts.add(len(packs))
            torch.testing.assert_close(compute_gradient(learner, packs), expected, rtol=1e-4, atol=2e-6)
        assert len(pack_counts) > 1


def test_activation_recomputation_and_chunked_lm_head_preserve_the_gradient(learner_factory, model, monkeypatch):
    monkeypatch.setattr(sharded_model, "count_recomputed_layers", lambda *_: 2)
    learner = learner_factory()
    learner.sharded_model._lm_head._chunk_size = 7
    samples = make_random_samples(0)
    expected = compute_reference_gradient(model(), samples)
    torch.testing.assert_close(compute_gradient(learner, pack_samples(samples)), expected, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("architecture", ["llama", "gpt-oss"])
def test_gpu_code_path_traced_on_cpu_matches_reference_gradient(learner_factory, model, architecture, monkeypatch):
    """Cover padding, compiled layers with FSDP and recomputation, FlexAttention and the LM head, without kernels."""
    monkeypatch.setattr(sharded_model.DeviceContext, "uses_compilation", True)
    monkeypatch.setattr(sharded_model, "count_recomputed_layers", lambda *_: 1)
    monkeypatch.setattr("torch.compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    learner = learner_factory(architecture)
    learner.sharded_model._lm_head._chunk_size = 20
    samples = make_random_samples(0)
    expected = compute_reference_gradient(model(architecture), samples)
    torch.testing.assert_close(compute_gradient(learner, pack_samples(samples, 40)), expected, rtol=1e-4, atol=2e-6)
    with torch.compiler.set_stance("fail_on_recompile"):
        compute_gradient(learner, pack_samples(samples, 50))


@pytest.mark.parametrize("architecture", ["llama", "qwen3-moe"])
def test_the_parity_check_and_first_step_need_no_compilation_after_start_up(learner_factory, architecture, monkeypatch):
    eager_learner = learner_factory(architecture)
    torch.compiler.reset()
    monkeypatch.setattr(sharded_model.DeviceContext, "uses_compilation", True)
    monkeypatch.setattr("torch.compile", functools.partial(torch.compile, backend="eager", fullgraph=True))
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    learner = learner_factory(architecture)
    learner.compile_layers()
    packs = [pack for length in (14, 60) for pack in pack_samples(make_random_samples(0, max_length=length))]
    if architecture == "qwen3-moe":
        packs = [
            dataclasses.replace(pack, routed_experts=np.full((len(pack.tokens), 2, 2), -1, np.int16)) for pack in packs
        ]
    probe = np.arange(3, 30, dtype=np.int32)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert learner.compute_logprobs(probe) == pytest.approx(eager_learner.compute_logprobs(probe))
        actual = compute_gradient(learner, [*packs, build_padding_pack()])
    torch.testing.assert_close(actual, compute_gradient(eager_learner, packs), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3", "sliding"])
def test_compiled_flex_attention_matches_reference_gradient(learner_factory, model, architecture, monkeypatch):
    # One of the two layers is recomputed, so both code paths run.
    monkeypatch.setattr(sharded_model, "count_recomputed_layers", lambda *_: 1)
    learner = learner_factory(architecture, "bfloat16", memory_fraction=0.2)
    learner.sharded_model._lm_head._chunk_size = 100
    samples = make_random_samples(2, max_length=90)
    actual = compute_gradient(learner, pack_samples(samples))
    expected = compute_reference_gradient(model(architecture), samples)
    for name, gradient in actual.items():
        assert torch.cosine_similarity(gradient.flatten(), expected[name].flatten(), dim=0) > 0.98, name


@pytest.mark.gpu
def test_checkpoint_round_trip_on_gpu(learner_factory, tmp_path):
    learner = learner_factory("qwen3", "bfloat16", memory_fraction=0.2)
    resumed = learner_factory("qwen3", "bfloat16", memory_fraction=0.2)
    learner.train_step([pack_samples(make_random_samples(2, max_length=90))], lr=1e-3)
    AsyncSave({"a": learner.state_dict()}, tmp_path).wait()
    load_checkpoint({"a": resumed.state_dict()}, tmp_path)
    torch.testing.assert_close(copy_weights(resumed), copy_weights(learner), rtol=0, atol=0)


def test_samples_in_a_pack_do_not_affect_each_other(learner_factory, model):
    learner = learner_factory("sliding")
    first_sample, *other_samples = make_random_samples(3)
    reversed_sample = dataclasses.replace(first_sample, tokens=first_sample.tokens[::-1].copy())
    reference_model = tiny.load_reference_model(model("sliding"))
    with torch.no_grad():
        expected = torch.cat([compute_sample_logprobs(reference_model, sample) for sample in other_samples])
        for sample in (first_sample, reversed_sample):
            logprobs, _ = learner.sharded_model.predict(build_pack([sample, *other_samples], ROLES))
            torch.testing.assert_close(logprobs[len(first_sample.targets) :], expected, rtol=0, atol=1e-4)


def test_logits_are_not_saved_for_backward(learner_factory):
    learner = learner_factory()
    (pack,) = pack_samples(make_random_samples(0))
    saved_shapes = set()

    def record_shape(tensor):
        saved_shapes.add(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_shape, lambda tensor: tensor):
        learner.accumulate_gradients(pack)
    assert {shape for shape in saved_shapes if tiny.VOCAB_SIZE in shape} == {(tiny.VOCAB_SIZE, 64)}


def test_small_updates_are_preserved_by_bfloat16_compute_and_checkpoints(learner_factory, tmp_path):
    learner = learner_factory(dtype="bfloat16")
    packs = pack_samples(make_random_samples(0))
    initial_weights = copy_weights(learner)
    learner.train_step([packs], lr=1e-6)
    name = "model.layers.0.mlp.up_proj.weight"
    assert (copy_weights(learner)[name] != initial_weights[name]).float().mean() > 0.99
    pending_save = AsyncSave({"a": learner.state_dict()}, tmp_path)
    learner.train_step([packs], lr=1e-6)  # This step overlaps the write.
    pending_save.wait()
    resumed = learner_factory(dtype="bfloat16")
    resumed.compute_logprobs(np.arange(5, dtype=np.int32))
    load_checkpoint({"a": resumed.state_dict()}, tmp_path)
    resumed.train_step([packs], lr=1e-6)
    torch.testing.assert_close(copy_weights(resumed), copy_weights(learner), rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_export_matches_trained_model_and_keeps_embeddings_tied(learner_factory, model, tmp_path, architecture):
    learner = learner_factory(architecture)
    learner.train_step([pack_samples(make_random_samples(0))], lr=1e-2)
    export_policy(save_checkpoint(learner, tmp_path / "checkpoint"), "a", tmp_path / "export")
    exported_model = tiny.load_reference_model(tmp_path / "export")
    base_model = tiny.load_reference_model(model(architecture))
    tokens = np.arange(3, 30, dtype=np.int32)
    trained_logprobs = learner.compute_logprobs(tokens)
    exported_logprobs = tiny.compute_reference_logprobs(exported_model, tokens).detach().numpy()
    base_logprobs = tiny.compute_reference_logprobs(base_model, tokens).detach().numpy()
    assert exported_logprobs == pytest.approx(trained_logprobs, abs=1e-4)
    assert abs(base_logprobs - trained_logprobs).mean() > 0.05
    for network in (exported_model, learner.sharded_model.model):
        assert (network.lm_head.weight is network.model.embed_tokens.weight) == (architecture == "llama")


def test_non_finite_step_is_skipped_and_does_not_affect_the_next(learner_factory):
    learner = learner_factory()
    control = learner_factory()
    samples = make_random_samples(0)
    non_finite_sample = dataclasses.replace(samples[0], advantages=samples[0].advantages * np.inf)
    assert not math.isfinite(learner.train_step([pack_samples([non_finite_sample])], lr=1e-2).grad_norms[0])
    learner.train_step([pack_samples(samples)], lr=1e-2)
    control.train_step([pack_samples(samples)], lr=1e-2)
    torch.testing.assert_close(copy_weights(learner), copy_weights(control), rtol=0, atol=0)


def test_gradient_is_clipped_to_max_grad_norm(learner_factory):
    learner = learner_factory(max_grad_norm=1e-3)
    assert learner.train_step([pack_samples(make_random_samples(0))], lr=0).grad_norms[0] > 0.1
    momentum = torch.cat([state["exp_avg"].full_tensor().flatten() for state in learner.optimizer.state.values()])
    assert momentum.norm() == pytest.approx(0.1 * 1e-3, rel=1e-2)


def test_later_minibatches_are_clipped_against_the_old_policy(learner_factory):
    packs = pack_samples(make_random_samples(0))
    one_minibatch = learner_factory().train_step([packs], lr=1e-2).metric_sums
    two_minibatches = learner_factory().train_step([packs, packs], lr=1e-2).metric_sums
    assert one_minibatch["clip_fraction"].sum() == 0 < two_minibatches["clip_fraction"].sum()
    assert two_minibatches["logprob_gap"].sum() == pytest.approx(2 * one_minibatch["logprob_gap"].sum())


def test_reference_model_is_loaded_only_for_a_kl_term_and_stays_frozen(learner_factory):
    assert learner_factory().base_model is None
    learner = learner_factory(kl=0.1)
    packs = pack_samples(make_random_samples(0))
    first_kl, second_kl = (learner.train_step([packs], lr=1e-2).metric_sums["kl"].sum() for _ in range(2))
    assert first_kl == pytest.approx(0, abs=1e-6)
    assert second_kl > 0.1


def test_only_as_many_layers_are_recomputed_as_memory_requires():
    qwen = ModelDimensions(1_720_574_976, 28, 2048, 6144, 151_936, 2048, 1024, 1_409_410_048)
    budget_bytes = (72 << 30) - estimate_resident_bytes([(qwen, True)], 72 << 30, 1, 2)
    short_pack_layers = count_recomputed_layers(qwen, 8192, budget_bytes, 2, compiled=True)
    long_pack_layers = count_recomputed_layers(qwen, 32768, budget_bytes, 2, compiled=True)
    assert 0 == short_pack_layers < long_pack_layers < 28
    assert count_recomputed_layers(qwen, 8192, -1, 2, compiled=True) == 28


def test_in_place_checkpoint_has_the_state_from_before_the_next_update(learner_factory, tmp_path):
    learner = learner_factory()
    expected_weights = copy_weights(learner)
    pending_save = AsyncSave({"a": learner.state_dict()}, tmp_path, in_place=True)
    learner.train_step([pack_samples(make_random_samples(0))], 1e-2, pending_save.wait_until_released)
    pending_save.wait()
    load_checkpoint({"a": learner.state_dict()}, tmp_path)
    torch.testing.assert_close(copy_weights(learner), expected_weights, rtol=0, atol=0)
