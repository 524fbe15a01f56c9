"""Each objective from rewards to the gradient: compared with TRL's and verl's functions, and on a small task."""

import asyncio
import copy
import dataclasses
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from cluster.training.learner_metrics import compute_learner_metrics
from learners.loss import LossOutput, compute_importance_weights, validate_loss_function
from learners.packer import PackedBatch
from learners.packing import build_packs
from marl.algorithms.batch_builder import BatchBuilder
from marl.config import load_config
from marl.config.training import TrainConfig
from marl.errors import UserError
from marl.records import Episode, Group, Task
from tests import tiny
from tests.learners.trees import ROLES, compute_sample_logprobs, make_random_samples, pack_samples
from tests.scripted import make_turn

GROUP_SIZE = 4
MAX_TOKENS = 6
OVERLONG_BUFFER = 4
OBJECTIVES = {
    "grpo": "credit.average=sequence",
    "dr_grpo": "credit.method=dr_grpo",
    "rloo": "credit.method=rloo",
    "dapo": f"train.clip_high=0.28 roles.a.overlong_buffer={OVERLONG_BUFFER} roles.b.overlong_buffer={OVERLONG_BUFFER}",
    "gspo": "train.loss=gspo",
    "cispo": "train.loss=cispo",
    "masked": "train.importance=mask",
    "custom": f"credit.method={__name__}:subtract_mean train.loss={__name__}:compute_reinforce_loss",
}
TRL_SETTINGS = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "rloo": {},
    "dapo": {"epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "masked": {
        "vllm_importance_sampling_mode": "token_mask",
        "vllm_importance_sampling_clip_min": 0.5,
        "vllm_importance_sampling_clip_max": 5.0,
    },
}
OLD_POLICY_NOISE = defaultdict(lambda: 0.3, gspo=1e-3, cispo=1.5)
"""The standard deviation of the log-ratio to the old policy, at which some targets are clipped and others are not."""


def subtract_mean(group):
    rewards = np.array([episode.reward for episode in group.episodes])
    return rewards - rewards.mean()


def compute_reinforce_loss(inputs, config):
    losses = -compute_importance_weights(inputs, config) * inputs.advantages * inputs.policy_logprobs
    return LossOutput(losses, {"probability": inputs.policy_logprobs.exp()})


def make_config(objective, *overrides):
    roles = {role: {"max_tokens": MAX_TOKENS} for role in ROLES}
    settings = {"model": "unused", "workflow": "tests.scripted:ask_once", "roles": roles}
    return load_config(settings, [*OBJECTIVES[objective].split(), *overrides])


def build_minibatches(config, groups):
    return asyncio.run(BatchBuilder(config, None).build_training_batch(groups, step=1)).minibatches["default"]


def make_random_groups(seed):
    """Return groups in which each role has one turn, and the role `b` also has its own reward."""
    rng = np.random.default_rng(seed)
    groups = []
    for group_id in range(3):
        prompts = rng.integers(tiny.VOCAB_SIZE, size=(len(ROLES), 5))
        episodes = []
        for _ in range(GROUP_SIZE):
            replies = [rng.integers(tiny.VOCAB_SIZE, size=rng.integers(1, MAX_TOKENS + 1)) for _ in ROLES]
            turns = tuple(make_turn(role, index, prompts[index], replies[index]) for index, role in enumerate(ROLES))
            episodes.append(
                Episode(Task("", ""), turns, scores={"reward": rng.random(), "reward/role:b": rng.random()})
            )
        groups.append(Group(group_id, tuple(episodes)))
    return groups


def get_reference_rewards(objective, groups, role):
    """Return the rewards of `role`, with shape [episodes], and with TRL's overlong penalty for DAPO."""
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = torch.tensor([episode.reward + episode.scores.get(f"reward/role:{role}", 0) for episode in episodes])
    if objective == "dapo":
        penalize = pytest.importorskip("trl.rewards").get_soft_overlong_punishment(MAX_TOKENS, OVERLONG_BUFFER)
        rewards += torch.tensor(penalize([episode.turns[ROLES.index(role)].tokens for episode in episodes]))
    return rewards


def compute_trl_loss(objective, tensors):
    """Call `GRPOTrainer._compute_loss` on the given log-probabilities."""
    trainer_class = pytest.importorskip("trl").GRPOTrainer
    trainer = SimpleNamespace(
        _get_per_token_logps_and_entropies=lambda *_, **__: (tensors.policy, torch.zeros_like(tensors.old), None),
        _metrics={"train": defaultdict(list)},
        _entropy_bonus_enabled=False,
        accelerator=SimpleNamespace(num_processes=1, device="cpu", gather=lambda x: x, reduce=lambda x, reduction: x),
        args=SimpleNamespace(delta=None, steps_per_generation=1),
        model=SimpleNamespace(training=True),
        aux_loss_enabled=False,
        beta=0.0,
        current_gradient_accumulation_steps=1,
        epsilon_low=0.2,
        epsilon_high=0.2,
        importance_sampling_level="token",
        loss_type="dapo",
        max_completion_length=MAX_TOKENS,
        off_policy_mask_threshold=None,
        top_entropy_quantile=1.0,
        use_vllm=True,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_min=None,
        vllm_importance_sampling_clip_max=2.0,
    )
    vars(trainer).update(TRL_SETTINGS[objective])
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], tensors.mask) | {
        "advantages": tensors.advantages[:, 0],
        "old_per_token_logps": tensors.old,
        "sampling_per_token_logps": tensors.rollout,
        "num_items_in_batch": tensors.mask.sum(),
    }
    return trainer_class._compute_loss(trainer, None, inputs)


def compute_verl_loss(objective, tensors):
    """Call verl's importance weights and policy loss on the given log-probabilities."""
    core_algos = pytest.importorskip("verl.trainer.ppo.core_algos")
    correction = pytest.importorskip("verl.trainer.ppo.rollout_corr_helper")
    loss_mode, aggregation, clip_low, clip_high = {
        "grpo": ("vanilla", "seq-mean-token-mean", 0.2, 0.2),
        "dr_grpo": ("vanilla", "seq-mean-token-sum-norm", 0.2, 0.2),
        "dapo": ("vanilla", "token-mean", 0.2, 0.28),
        "gspo": ("gspo", "seq-mean-token-mean", 3e-4, 4e-4),
        "cispo": ("cispo", "token-mean", 1.0, 4.0),
    }.get(objective, ("vanilla", "token-mean", 0.2, 0.2))
    config = core_algos.ActorConfig(
        strategy="fsdp",
        rollout_n=GROUP_SIZE,
        ppo_micro_batch_size_per_gpu=1,
        clip_ratio_low=clip_low,
        clip_ratio_high=clip_high,
        clip_ratio_c=1e9,  # marl has no dual clip.
        global_batch_info={"loss_scale_factor": MAX_TOKENS},
    )
    threshold = "0.5_5" if objective == "masked" else 2.0
    weights, _ = correction.compute_rollout_correction_weights(
        tensors.old - tensors.rollout, tensors.mask, "token", threshold
    )
    compute_loss = core_algos.get_policy_loss_fn(loss_mode)
    return compute_loss(tensors.old, tensors.policy, tensors.advantages, tensors.mask, aggregation, config, weights)[0]


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("library", ["formula", "verl"])
def test_advantages_of_each_role_match_the_reference(objective, library):
    groups = make_random_groups(0)
    [samples] = build_minibatches(make_config(objective), groups)
    is_standardized = objective not in ("dr_grpo", "rloo", "custom")
    for role in ROLES:
        rewards = get_reference_rewards(objective, groups, role)
        if library == "verl":
            core_algos = pytest.importorskip("verl.trainer.ppo.core_algos")
            estimate = core_algos.get_adv_estimator_fn("rloo" if objective == "rloo" else "grpo")
            group_ids = np.arange(len(rewards)) // GROUP_SIZE
            mask = torch.ones(len(rewards), 1)
            expected, _ = estimate(rewards[:, None], mask, group_ids, norm_adv_by_std_in_grpo=is_standardized)
        else:
            rewards = rewards.view(-1, GROUP_SIZE)
            leave_one_out_means = (rewards.sum(1, keepdim=True) - rewards) / (GROUP_SIZE - 1)
            expected = rewards - (leave_one_out_means if objective == "rloo" else rewards.mean(1, keepdim=True))
            expected /= rewards.std(1, keepdim=True) if is_standardized else 1
        if is_standardized:  # TRL and verl divide by the sample's standard deviation, and marl by the population's.
            expected *= (GROUP_SIZE / (GROUP_SIZE - 1)) ** 0.5
        actual = [sample.advantages[0] for sample in samples if sample.role == role]
        assert actual == pytest.approx(expected.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize("objective", TRL_SETTINGS)
@pytest.mark.parametrize("compute_library_loss", [compute_trl_loss, compute_verl_loss])
def test_loss_and_gradient_match_the_library_for_any_packs(learner_factory, model, objective, compute_library_loss):
    config = make_config(objective)
    [samples] = build_minibatches(config, make_random_groups(1))
    reference_model = tiny.load_reference_model(model())
    reference_model.zero_grad()
    generator = torch.Generator().manual_seed(0)
    policy = [compute_sample_logprobs(reference_model, sample) for sample in samples]
    noise = OLD_POLICY_NOISE[objective]
    old = [values.detach() + noise * torch.randn(len(values), generator=generator) for values in policy]
    # In GSPO, marl and verl weight each token's gradient by its own importance weight, and TRL by the sequence's mean.
    varies_by_token = (objective, compute_library_loss) != ("gspo", compute_trl_loss)
    rollout = [values + 1.2 * torch.randn(len(values) if varies_by_token else 1, generator=generator) for values in old]
    samples = [dataclasses.replace(sample, logprobs=rollout[index].numpy()) for index, sample in enumerate(samples)]

    def pad_role(arrays, role):
        rows = [torch.as_tensor(array) for array, sample in zip(arrays, samples, strict=True) if sample.role == role]
        return pad_sequence(rows, batch_first=True)

    advantages = [sample.advantages for sample in samples]
    masks = [torch.ones_like(values) for values in old]
    arrays = {"policy": policy, "old": old, "rollout": rollout, "advantages": advantages, "mask": masks}
    role_tensors = [SimpleNamespace(**{name: pad_role(arrays[name], role) for name in arrays}) for role in ROLES]
    expected_losses = torch.stack([compute_library_loss(objective, tensors) for tensors in role_tensors])
    expected_losses.sum().backward()
    expected_gradient = {name: weight.grad for name, weight in reference_model.named_parameters()}

    learner = learner_factory(**config.train.model_dump())
    for capacity, rank_count in [(999, 1), (12, 5)]:
        packs = [pack for rank_packs in build_packs(samples, ROLES, capacity, rank_count) for pack in rank_packs]
        totals = defaultdict(float)
        for pack in packs:
            pack_old = [old[index] if index >= 0 else torch.zeros(1) for index in dict.fromkeys(pack.sample_indices)]
            device = learner.rank_context.device_context.device
            for name, sums in learner.accumulate_gradients(pack, {pack: torch.cat(pack_old).to(device)}).items():
                totals[name] += sums.cpu()
        gradient = {name: weight.grad.full_tensor().cpu() for name, weight in learner.weights.items()}
        learner.optimizer.zero_grad()
        torch.testing.assert_close(totals["loss"], expected_losses.detach(), rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(gradient, expected_gradient, rtol=1e-3, atol=2e-5)
        for name in ("clip_fraction", "capped_fraction"):
            assert 0 < totals[name].sum() < totals["targets"].sum()


@torch.no_grad()
def sample_groups(policy_model, group_count):
    """Return groups of a task in which `a` must write low token ids, and `b` high ones. An odd id ends a reply."""
    episode_count = group_count * GROUP_SIZE
    tokens = torch.arange(len(ROLES)).repeat(episode_count)[:, None]
    logprobs = []
    for _ in range(3):
        distribution = torch.distributions.Categorical(logits=policy_model(tokens, use_cache=False).logits[:, -1])
        tokens = torch.cat([tokens, distribution.sample()[:, None]], dim=1)
        logprobs.append(distribution.log_prob(tokens[:, -1]))
    turns = []
    for (index, *reply), reply_logprobs in zip(tokens.tolist(), torch.stack(logprobs, dim=1).numpy(), strict=True):
        length = next((position + 1 for position, token in enumerate(reply) if token % 2), len(reply))
        turn = make_turn(ROLES[index], index, [index], reply[:length])
        turns.append(dataclasses.replace(turn, logprobs=reply_logprobs[:length]))
    episodes = []
    for first, second in zip(turns[::2], turns[1::2], strict=True):
        scores = {"reward/role:a": float(first.tokens[0] < 256), "reward/role:b": float(second.tokens[0] >= 256)}
        episodes.append(Episode(Task("", ""), (first, second), scores=scores | {"reward": 0.0}))
    return [Group(index, tuple(episodes[index::group_count])) for index in range(group_count)]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_learns_a_task_for_two_roles(learner_factory, model, objective):
    config = make_config(objective, "train.minibatches=2")
    learner = learner_factory(**config.train.model_dump())
    policy_model = copy.deepcopy(tiny.load_reference_model(model()))
    torch.manual_seed(0)
    mean_scores = []
    for _ in range(12):
        groups = sample_groups(policy_model, group_count=16)
        scores = [episode.scores for group in groups for episode in group.episodes]
        mean_scores.append([np.mean([row[f"reward/role:{role}"] for row in scores]) for role in ROLES])
        if min(mean_scores[-1]) > 0.8:
            break
        learner.train_step([pack_samples(samples) for samples in build_minibatches(config, groups)], lr=1e-2)
        weights = {name: weight.full_tensor() for name, weight in learner.weights.items()}
        policy_model.load_state_dict(weights, strict=False)
    assert max(mean_scores[0]) < 0.65
    assert min(mean_scores[-1]) > 0.8


@pytest.mark.parametrize(("minibatch_count", "epoch_count"), [(4, 1), (4, 2)])
def test_reported_loss_is_a_mean_over_optimizer_steps(learner_factory, minibatch_count, epoch_count):
    def report_loss(**settings):
        learner = learner_factory(loss=f"{__name__}:compute_reinforce_loss", **settings)
        samples = make_random_samples(0)
        packs = pack_samples(samples)
        stats = learner.train_step([packs] * learner.spec.train.minibatches, lr=0)
        metrics = compute_learner_metrics({"p": learner.spec}, {}, PackedBatch([], {}, 0), [{"p": stats}], 1, 1)
        return metrics["a/loss"], metrics["a/probability"]

    assert report_loss(minibatches=minibatch_count, epochs=epoch_count) == pytest.approx(report_loss())


def test_adam_settings_reach_the_optimizer(learner_factory):
    [parameter_group] = learner_factory(adam_beta1=0.5, adam_beta2=0.9, adam_epsilon=1e-15).optimizer.param_groups
    assert (parameter_group["betas"], parameter_group["eps"]) == ((0.5, 0.9), 1e-15)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda inputs, config: inputs.policy_logprobs, "must return a learners.loss.LossOutput, not Tensor"),
        (lambda inputs, config: LossOutput(inputs.policy_logprobs.mean()), "one element for each token"),
        (lambda inputs, config: LossOutput(inputs.policy_logprobs, {"x": 1.0}), "must return `x` as a tensor"),
        (lambda inputs, config: LossOutput(inputs.old_logprobs), "has no gradient"),
    ],
)
def test_invalid_custom_loss_is_rejected(monkeypatch, function, expected):
    monkeypatch.setitem(globals(), "compute_reinforce_loss", function)
    with pytest.raises(UserError, match=expected):
        validate_loss_function(TrainConfig(loss=f"{__name__}:compute_reinforce_loss"))
