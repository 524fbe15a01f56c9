"""Computations whose result must not depend on how many ranks share each pack. test_two_ranks.py runs them.

Each takes the model directories by name and the size of a sequence group, which is also the number of ranks.
"""

import dataclasses
import functools
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from learners.learner import Learner
from learners.messages import LearnerSpec
from learners.model.attention import PrefixTree, SdpaAttention
from learners.model.sequence_parallel import SequenceGroup, SequenceParallelAttention
from learners.model.sharded_model import DeviceContext
from learners.packing import build_padding_pack
from learners.rank_context import RankContext
from marl.config.training import CriticConfig, TrainConfig
from marl.models.loader import AttentionOptions
from marl.models.peft_format import AdapterSpec
from tests.learners.trees import ROLES, add_critic_targets, compute_gradient, make_random_samples, pack_samples

LORA = AdapterSpec(3, 6)


def make_packs(seed):
    """Return packs of random trees, and one whose only target leaves the second rank without any."""
    return [*pack_samples(add_critic_targets(make_random_samples(seed, 6, 30)), 60), build_padding_pack()]


def build_spec(model_directory, group_size, train=None, **fields):
    train = train or TrainConfig()
    return LearnerSpec(model_directory, "float32", train, ROLES, 512, sequence_parallel=group_size, **fields)


def compute_attention(_, group_size):
    """Cover key heads that the ranks divide, and three key heads of which the ranks share one."""
    group = SequenceGroup.create(group_size)
    (pack,) = pack_samples(make_random_samples(0))
    tree = PrefixTree(pack.positions, pack.subtree_end).pad_to_length(128)
    attend = SdpaAttention(tree, torch.device("cpu"))
    if group_size > 1:
        attend = SequenceParallelAttention(attend, group)
    generator = torch.Generator().manual_seed(0)
    outputs = []
    for head_counts in [(8, 4, 4), (6, 3, 3)]:
        inputs = [torch.randn(1, count, 128, 8, generator=generator)[:, :, group.local_tokens] for count in head_counts]
        options = AttentionOptions(window=9, sinks=torch.randn(head_counts[0], generator=generator))
        output = attend(None, *inputs, options)[0]
        outputs.append(group.gather_rows(output, torch.arange(128)[group.local_tokens], 128))
    return outputs


def compute_gspo_gradients(model_directories, group_size):
    """The ratio of an off-policy sample is a sum over targets that different ranks compute."""
    train = TrainConfig(loss="gspo", entropy=0.1, clip_low=0.9, clip_high=9)
    learner = Learner(build_spec(model_directories["sliding"], group_size, train))
    gradients = []
    for seed in range(4):
        for pack in make_packs(seed):
            learner.accumulate_gradients(pack, {pack: torch.tensor(pack.rollout_logprobs)})
        gradients.append(compute_gradient(learner, []))
    return gradients


def train_and_score_team(model_directories, group_size):
    """Take a step with an adapter and a critic, and then score with them, the reference model and a teacher."""
    train = TrainConfig(kl=0.1, kl_gate=9)
    policy_spec = build_spec(model_directories["llama"], group_size, train, adapter=LORA)
    critic_spec = dataclasses.replace(policy_spec, critic=CriticConfig())
    teacher_spec = build_spec(model_directories["qwen3"], group_size, is_teacher=True)
    rank_context = RankContext([policy_spec, critic_spec, teacher_spec])
    policy, critic = (Learner(spec, rank_context) for spec in (policy_spec, critic_spec))
    packs = make_packs(0)
    results = []
    for learner in (policy, critic):
        stats = learner.train_step([packs, packs], lr=1e-3)
        metric_totals = torch.tensor(np.stack(list(stats.metric_sums.values())))
        dist.all_reduce(metric_totals)
        results += [stats.grad_norms, metric_totals, compute_gradient(learner, packs)]
    for pack in packs:
        teacher_logprobs = rank_context.base_models[teacher_spec.model].predict(pack)[0]
        results += [critic.compute_values(pack), policy.compute_reference_log_ratios(pack), teacher_logprobs]
    return results


def compute_replayed_gradient(model_directories, group_size):
    (pack,) = pack_samples(make_random_samples(0))
    routed_experts = np.random.default_rng(0).random((len(pack.tokens), 2, 4)).argsort(-1)[..., :2].astype(np.int16)
    learner = Learner(build_spec(model_directories["qwen3-moe"], group_size))
    return compute_gradient(learner, [dataclasses.replace(pack, routed_experts=routed_experts)])


def compute_traced_gradient(model_directories, group_size):
    """Cover the GPU's path without its kernels: the exchanges are traced into each layer's graph."""
    with (
        mock.patch.object(DeviceContext, "uses_compilation", group_size > 1),
        mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True)),
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),
    ):
        return compute_gradient(Learner(build_spec(model_directories["llama"], group_size)), make_packs(0))


SEQUENCE_PARALLEL_CASES = {
    "grouped heads": compute_attention,
    "sequence ratios": compute_gspo_gradients,
    "team": train_and_score_team,
    "routing replay": compute_replayed_gradient,
}
