"""LoRA policies and critics on one frozen base model, compared with PEFT and autograd."""

import dataclasses
import functools
import json

import numpy as np
import peft
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForCausalLM

from learners.checkpoint import AsyncSave, load_checkpoint
from learners.export import export_policy
from learners.learner import Learner
from learners.messages import LearnerSpec
from learners.model import sharded_model
from learners.packing import build_pack, build_packs, build_sequence_pack, split_by_sample
from learners.rank_context import RankContext
from marl import UserError
from marl.algorithms.base import CriticTarget
from marl.algorithms.ppo import build_critic_samples, make_scoring_sample
from marl.config.training import CriticConfig, TrainConfig
from marl.models.peft_format import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, AdapterSpec, read_adapter_config
from marl.records import Sample
from tests import tiny
from tests.learners.trees import (
    ROLES,
    add_critic_targets,
    compute_gradient,
    compute_sample_logprobs,
    copy_weights,
    make_random_samples,
    pack_samples,
    save_checkpoint,
)

LORA = AdapterSpec(4, 8)
TOKENS = np.arange(3, 30, dtype=np.int32)


@pytest.fixture
def team_factory(learner_factory, model):
    """Return a function that creates one learner for each dict of `LearnerSpec` fields, all on the same rank."""

    def create_learners(*spec_fields, model_directory=None, **train_settings):
        train = TrainConfig(**train_settings)
        specs = [
            LearnerSpec(model_directory or model(), "float32", train, ROLES, 512, seed=seed, **fields)
            for seed, fields in enumerate(spec_fields)
        ]
        rank_context = RankContext(specs)
        return [Learner(spec, rank_context) for spec in specs]

    return create_learners


def export_to_peft(learner, directory):
    """Export the learner's adapter to `directory`/adapter, and load it with PEFT."""
    export_policy(save_checkpoint(learner, directory / "checkpoint"), "a", directory / "adapter")
    base_model = AutoModelForCausalLM.from_pretrained(learner.spec.model)
    return peft.PeftModel.from_pretrained(base_model, directory / "adapter", is_trainable=True)


@torch.no_grad()
def make_on_policy(learner, samples):
    """Return `samples` with the learner's log-probabilities as their rollout log-probabilities."""
    return [
        dataclasses.replace(sample, logprobs=learner.network.predict(build_pack([sample], ROLES))[0].numpy())
        for sample in samples
    ]


@pytest.mark.parametrize("recomputed_layer_count", [0, 2])
def test_lora_gradient_with_entropy_and_kl_matches_peft(team_factory, tmp_path, monkeypatch, recomputed_layer_count):
    monkeypatch.setattr(sharded_model, "count_recomputed_layers", lambda *_: recomputed_layer_count)
    learner, other_learner = team_factory({"adapter": LORA}, {"adapter": AdapterSpec(2, 2)}, kl=0.3, entropy=0.2)
    learner.train_step([pack_samples(make_random_samples(1))], lr=1e-2)
    other_learner.train_step([pack_samples(make_random_samples(1))], lr=1e-2)
    peft_model = export_to_peft(learner, tmp_path)
    reference_model = tiny.load_reference_model(learner.spec.model)
    samples = make_on_policy(learner, make_random_samples(0))
    for sample in samples:
        logprobs = compute_sample_logprobs(peft_model, sample)
        log_ratio = compute_sample_logprobs(reference_model, sample).detach() - logprobs
        logits = peft_model(input_ids=torch.tensor(sample.tokens[None]).long()).logits[0, sample.targets - 1]
        entropy = torch.distributions.Categorical(logits=logits / torch.tensor(sample.temperatures)[:, None]).entropy()
        loss = -torch.tensor(sample.advantages) * logprobs + 0.3 * (log_ratio.exp() - log_ratio) - 0.2 * entropy
        (torch.tensor(sample.weights) * loss).sum().backward()
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): weight.grad
        for name, weight in peft_model.named_parameters()
        if weight.requires_grad
    }
    torch.testing.assert_close(compute_gradient(learner, pack_samples(samples, 30)), expected, rtol=1e-3, atol=2e-6)


def test_all_layers_and_adapters_share_one_compilation_on_the_gpu_code_path(team_factory, monkeypatch, tmp_path):
    model_directory = tiny.save_model(tmp_path, "llama", 0, tiny.CHAT_TEMPLATE, 6)
    (eager_learner,) = team_factory({"adapter": LORA}, model_directory=model_directory)
    packs = pack_samples(make_random_samples(0))
    compile_counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    monkeypatch.setattr(sharded_model.DeviceContext, "uses_compilation", True)
    monkeypatch.setattr(sharded_model, "count_recomputed_layers", lambda *_: 1)
    monkeypatch.setattr("torch.compile", functools.partial(torch.compile, backend=compile_counter, fullgraph=True))
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    first, second = team_factory({"adapter": LORA}, {"adapter": LORA}, model_directory=model_directory)
    actual = compute_gradient(first, packs)
    torch.testing.assert_close(actual, compute_gradient(eager_learner, packs), rtol=1e-3, atol=2e-6)
    compute_gradient(second, packs)
    # The frames are the LM head, the first layer, the later layers, and a layer after warm-up.
    assert compile_counter.frame_count <= 4


def test_learner_without_minibatches_is_unchanged_despite_momentum_and_weight_decay(team_factory):
    learners = team_factory({"adapter": LORA}, {"adapter": LORA}, {}, {"critic": CriticConfig()}, weight_decay=0.1)
    assert len({id(learner.sharded_model) for learner in learners}) == 2
    packs = pack_samples(add_critic_targets(make_random_samples(0)))
    base_model = learners[0].sharded_model
    base_weights = [weight.clone() for weight in base_model.parameters()]
    for active_learner in [*learners, *learners]:
        previous_weights = [copy_weights(learner) for learner in learners]
        for learner in learners:
            learner.train_step([packs] if learner is active_learner else [], lr=1e-2)
        for learner, weights in zip(learners, previous_weights, strict=True):
            is_unchanged = all(map(torch.equal, weights.values(), copy_weights(learner).values()))
            assert is_unchanged == (learner is not active_learner)
    for expected, weight in zip(base_weights, base_model.parameters(), strict=True):
        assert torch.equal(expected, weight)


def test_adapter_exports_separately_and_merged_and_can_initialize_training(team_factory, tmp_path):
    (learner,) = team_factory({"adapter": LORA})
    untrained_logprobs = learner.compute_logprobs(TOKENS)
    learner.train_step([pack_samples(make_random_samples(0))], lr=1e-2)
    expected = pytest.approx(learner.compute_logprobs(TOKENS), abs=1e-4)
    assert untrained_logprobs != expected
    assert untrained_logprobs + learner.compute_reference_log_ratios(build_sequence_pack(TOKENS)) == expected
    assert tiny.compute_reference_logprobs(export_to_peft(learner, tmp_path), TOKENS).detach().numpy() == expected

    export_policy(save_checkpoint(learner, tmp_path / "second-checkpoint"), "a", tmp_path / "merged", merge=True)
    merged_model = tiny.load_reference_model(tmp_path / "merged")
    assert tiny.compute_reference_logprobs(merged_model, TOKENS).detach().numpy() == expected

    (warm_started,) = team_factory({"adapter": read_adapter_config(str(tmp_path / "adapter"))})
    assert warm_started.compute_logprobs(TOKENS) == expected
    assert not warm_started.compute_reference_log_ratios(build_sequence_pack(TOKENS)).any()


@pytest.mark.parametrize(
    "unsupported_setting",
    [{"use_dora": True}, {"init_lora_weights": "pissa_niter_4"}, {"alora_invocation_tokens": [5]}, {"r": 513}],
)
def test_unsupported_lora_variant_is_rejected_with_its_setting(tmp_path, unsupported_setting):
    peft.LoraConfig().save_pretrained(tmp_path)
    (tmp_path / ADAPTER_WEIGHTS_FILE).touch()
    assert read_adapter_config(str(tmp_path)) == AdapterSpec(8, 8, str(tmp_path))
    config_path = tmp_path / ADAPTER_CONFIG_FILE
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | unsupported_setting))
    with pytest.raises(UserError, match=f"has {min(unsupported_setting)}="):
        read_adapter_config(str(tmp_path))


@pytest.mark.parametrize("scale", [1, 0.2])
def test_action_level_sample_has_the_clipped_gradient_of_its_sequence_ratio(team_factory, scale):
    (learner,) = team_factory({})
    rng = np.random.default_rng(0)
    samples = [
        dataclasses.replace(
            sample,
            logprobs=sample.logprobs + np.float32(rng.normal(0, 0.06 / scale)),
            advantages=np.full_like(sample.weights, (-1) ** index),
            weights=np.full_like(sample.weights, 0.1),
            sequence_ratio_scale=scale,
        )
        for index, sample in enumerate(make_on_policy(learner, make_random_samples(0)))
    ]
    reference_model = tiny.load_reference_model(learner.spec.model)
    reference_model.zero_grad()
    clipped_count = 0
    for sample in samples:
        log_ratios = compute_sample_logprobs(reference_model, sample) - torch.tensor(sample.logprobs)
        ratio = (scale * log_ratios.sum()).exp()
        unclipped_objective = ratio * sample.advantages[0]
        clipped_objective = ratio.clamp(0.8, 1.2) * sample.advantages[0]
        (-0.1 / scale * torch.minimum(unclipped_objective, clipped_objective)).backward()
        clipped_count += bool(clipped_objective < unclipped_objective)
    assert 0 < clipped_count < len(samples)
    (pack,) = pack_samples(samples)
    learner.accumulate_gradients(pack, {pack: torch.tensor(pack.rollout_logprobs)})
    expected = {name: weight.grad for name, weight in reference_model.named_parameters()}
    torch.testing.assert_close(compute_gradient(learner, []), expected, rtol=1e-3, atol=1e-4)


def test_policy_change_triggers_clipping_and_kl_gate_but_rollout_noise_does_not(team_factory):
    (learner,) = team_factory({"adapter": LORA}, kl_gate=0.01, epochs=3)
    rng = np.random.default_rng(0)
    ones = np.ones(256, np.float32)
    targets = np.arange(4, 260, dtype=np.int32)
    samples = [
        Sample("a", rng.integers(400, size=260, dtype=np.int32), targets, ones, ones, ones, ones / 256, 1.0)
        for _ in range(8)
    ]
    # A normal distribution's standard deviation is 1.2533 times its mean absolute deviation.
    noise = rng.normal(0, 0.04 * 1.2533, (8, 256)).astype(np.float32)
    assert (abs(noise.sum(1)) > 0.2).sum() > 4
    noisy_samples = [
        dataclasses.replace(sample, logprobs=sample.logprobs + sample_noise)
        for sample, sample_noise in zip(make_on_policy(learner, samples), noise, strict=True)
    ]

    small_update = learner.train_step([pack_samples(noisy_samples)], lr=1e-7)
    totals = {name: role_sums.sum() for name, role_sums in small_update.metric_sums.items()}
    assert totals["logprob_gap"] / totals["targets"] == pytest.approx(0.04, rel=0.1)
    assert totals["clip_fraction"] == 0
    assert small_update.gated_step_count == 0

    large_update = learner.train_step([pack_samples(noisy_samples)], lr=1e-2)
    assert large_update.metric_sums["clip_fraction"].sum() > 0
    assert large_update.gated_step_count == 2


@pytest.mark.parametrize("adapter", [None, LORA])
def test_critic_learns_the_return_of_each_context_and_resumes(team_factory, adapter, tmp_path):
    spec_fields = {"critic": CriticConfig(clip=9), "adapter": adapter}
    (critic,) = team_factory(spec_fields, epochs=60)
    (resumed,) = team_factory(spec_fields)
    returns = [1.0, -1.0, 0.5]
    critic_targets = [
        CriticTarget(
            scoring_sample=make_scoring_sample("a", np.array([7, 90 - index], np.int32), np.zeros(1, np.int32)),
            values=np.zeros(1),
            returns=np.array([context_return]),
        )
        for index, context_return in enumerate(returns)
    ]
    samples = build_critic_samples(critic_targets)

    def compute_values(learner):
        packs = [pack for rank_packs in build_packs(samples, ROLES, 3, rank_count=4) for pack in rank_packs]
        return np.concatenate(split_by_sample(packs, [learner.compute_values(pack) for pack in packs])).tolist()

    assert compute_values(critic) == [0, 0, 0]
    critic.train_step([pack_samples(samples)], lr=3e-3)
    assert compute_values(critic) == pytest.approx(returns, abs=0.1)
    AsyncSave({"value:": critic.state_dict()}, tmp_path).wait()
    load_checkpoint({"value:": resumed.state_dict()}, tmp_path)
    assert compute_values(resumed) == compute_values(critic)
