"""Two real FSDP ranks over gloo. Starting the processes dominates the cost, so one pair computes every case."""

import datetime

import pytest
import torch
import torch.distributed as dist

from learners.checkpoint import AsyncSave, load_checkpoint
from learners.learner import Learner
from learners.messages import LearnerSpec
from learners.packing import build_packs, build_padding_pack
from learners.rank_context import RankContext
from learners.weight_publisher import WeightPublisher
from marl.config.training import CriticConfig, TrainConfig
from marl.inference.weight_transfer import SharedWeightBuffer
from marl.models.peft_format import AdapterSpec
from marl.records import Version
from tests.learners.family_gradients import assert_matches_reference_gradient, compute_tree_gradient
from tests.learners.sequence_parallel_cases import SEQUENCE_PARALLEL_CASES, compute_traced_gradient
from tests.learners.trees import (
    ROLES,
    add_critic_targets,
    compute_gradient,
    compute_reference_gradient,
    copy_weights,
    make_random_samples,
    pack_samples,
)
from tests.tiny_families import FAMILIES

ARCHITECTURES = ("llama", "sliding")
LOSSES = ("ppo", "gspo", "cispo")
LORA = AdapterSpec(3, 6)
SAMPLES = add_critic_targets(make_random_samples(1, count=6, max_length=30))
UNSHARED_PACKS = pack_samples(SAMPLES, 999, share_prefixes=False)
PARTITIONS = {
    "one pack each": build_packs(SAMPLES, ROLES, 999, rank_count=2),
    "larger than a pack": build_packs(SAMPLES, ROLES, 24, rank_count=2),
    "5:1": [UNSHARED_PACKS[:5], UNSHARED_PACKS[5:] + [build_padding_pack()] * 4],
    "1:0": [pack_samples(SAMPLES, 999), [build_padding_pack()]],
}
"""Ways to distribute `SAMPLES`. Each value has the packs of rank 0 and those of rank 1."""


def create_team(model_directory):
    """Return two LoRA policies and a critic that share a base model, by name."""
    train = TrainConfig(kl_gate=9)
    specs = {
        name: LearnerSpec(model_directory, "float32", train, ROLES, 512, adapter=LORA, critic=critic)
        for name, critic in {"idle": None, "adapter": None, "value:": CriticConfig()}.items()
    }
    rank_context = RankContext(list(specs.values()))
    return {name: Learner(spec, rank_context) for name, spec in specs.items()}


def train_team(learners, packs):
    """Run a step in which the policy `idle` has no samples, and return each learner's gradient after it."""
    for name, learner in learners.items():
        learner.train_step([] if name == "idle" else [packs], lr=1e-3)
    return {name: compute_gradient(learner, packs) for name, learner in learners.items()}


def compute_off_policy_gradient(model_directory, loss, packs):
    """Return the gradient of the built-in `loss`, with the samples' log-probabilities as the old policy's."""
    learner = Learner(LearnerSpec(model_directory, "float32", TrainConfig(loss=loss), ROLES, 512))
    for pack in packs:
        learner.accumulate_gradients(pack, {pack: learner._to_device(pack.rollout_logprobs)})
    return compute_gradient(learner, [])


def init_rank(rank, output_directory):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{output_directory}/store", timeout=timeout, rank=rank, world_size=2)


def run_traced_rank(rank, model_directories, output_directory):
    init_rank(rank, output_directory)
    torch.save(compute_traced_gradient(model_directories, 2), output_directory / f"{rank}.pt")
    dist.destroy_process_group()


def run_rank(rank, model_directories, family_directories, output_directory):
    """Compute every case on one rank, and save the results as RANK.pt in `output_directory`."""
    init_rank(rank, output_directory)
    results = {}
    for architecture, model_directory in model_directories.items():
        learner = Learner(LearnerSpec(model_directory, "float32", TrainConfig(), ROLES, 512))
        for partition, rank_packs in PARTITIONS.items():
            results[architecture, partition] = compute_gradient(learner, rank_packs[rank])
    for loss in LOSSES:
        results[loss] = compute_off_policy_gradient(model_directories["llama"], loss, PARTITIONS["5:1"][rank])
    for family, model_directory in family_directories.items():
        results[family] = compute_tree_gradient(model_directory, None, rank, rank_count=2)
        results[family, "sequence_parallel"] = compute_tree_gradient(
            model_directory, None, rank, 2, 1, sequence_parallel=2
        )
    for case, compute_result in SEQUENCE_PARALLEL_CASES.items():
        results[case] = compute_result(model_directories | family_directories, 2)

    publisher = WeightPublisher(learner.weights, "bfloat16")
    results["full_weight_buckets"] = list(publisher.iter_full_weights())
    learner.train_step([PARTITIONS["one pack each"][rank]], lr=1e-5)
    results["delta_buckets"] = list(publisher.iter_deltas())
    results["weights"] = copy_weights(learner)
    AsyncSave({"a": learner.state_dict()}, output_directory / "two-rank-checkpoint").wait()

    team = create_team(model_directories["llama"])
    load_checkpoint(get_state_dicts(team), output_directory / "single-rank-checkpoint")
    results["team_gradients"] = train_team(team, PARTITIONS["1:0"][rank])
    torch.save(results, output_directory / f"{rank}.pt")
    dist.destroy_process_group()


def get_state_dicts(learners):
    return {name: learner.state_dict() for name, learner in learners.items()}


@pytest.fixture(scope="module")
def single_rank_team(learner_factory, model):
    team = create_team(model())
    train_team(team, PARTITIONS["1:0"][0])
    return team


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def rank_results(model, single_rank_team, output_directory):
    """The results of `run_rank` on each of two ranks."""
    AsyncSave(get_state_dicts(single_rank_team), output_directory / "single-rank-checkpoint").wait()
    model_directories = {architecture: model(architecture) for architecture in ARCHITECTURES}
    family_directories = {family: model(family) for family in FAMILIES}
    torch.multiprocessing.spawn(run_rank, (model_directories, family_directories, output_directory), nprocs=2)
    return [torch.load(output_directory / f"{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("partition", PARTITIONS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_two_ranks_match_the_reference_gradient(rank_results, model, architecture, partition):
    expected = compute_reference_gradient(model(architecture), SAMPLES)
    torch.testing.assert_close(rank_results[0][architecture, partition], expected, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_has_the_same_gradient_on_one_and_two_ranks(rank_results, model, loss):
    expected = compute_off_policy_gradient(model(), loss, pack_samples(SAMPLES, 999))
    torch.testing.assert_close(rank_results[0][loss], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_match_the_reference_gradient_of_each_family(rank_results, model, family):
    assert_matches_reference_gradient(rank_results[0][family], model(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_sequence_parallelism_matches_the_reference_gradient_of_each_family(rank_results, model, family):
    assert_matches_reference_gradient(rank_results[0][family, "sequence_parallel"], model(family))


@pytest.mark.parametrize("case", SEQUENCE_PARALLEL_CASES)
def test_sequence_parallelism_gives_each_rank_the_result_of_one_rank(rank_results, model, case):
    expected = SEQUENCE_PARALLEL_CASES[case]({name: model(name) for name in (*ARCHITECTURES, *FAMILIES)}, 1)
    for results in rank_results:
        torch.testing.assert_close(results[case], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("learner_factory")  # It initializes the process group.
def test_sequence_parallelism_in_compiled_layers_gives_the_gradient_of_one_rank(model, tmp_path):
    model_directories = {"llama": model()}
    torch.multiprocessing.spawn(run_traced_rank, (model_directories, tmp_path), nprocs=2)
    expected = compute_traced_gradient(model_directories, 1)
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), expected, rtol=1e-3, atol=1e-5)


def test_deltas_of_both_ranks_reconstruct_the_full_model(rank_results):
    weights = rank_results[0]["weights"]
    buffer = SharedWeightBuffer("bfloat16", {name: tuple(weight.shape) for name, weight in weights.items()})
    for step, key in enumerate(("full_weight_buckets", "delta_buckets")):
        deltas = [delta for results in rank_results for bucket in results[key] for delta in bucket]
        weight_file = buffer.apply_deltas(Version(1, step), buffer.version, deltas)
    expected = {name: weight.bfloat16() for name, weight in weights.items()}
    torch.testing.assert_close(dict(weight_file.tensors(weight_file.map())), expected, rtol=0, atol=0)


def test_two_rank_checkpoint_loads_on_one_rank(rank_results, output_directory, learner_factory):
    learner = learner_factory(ARCHITECTURES[-1])
    load_checkpoint({"a": learner.state_dict()}, output_directory / "two-rank-checkpoint")
    torch.testing.assert_close(copy_weights(learner), rank_results[0]["weights"], rtol=0, atol=0)
    assert {float(state["step"]) for state in learner.optimizer.state.values()} == {1}


def test_single_rank_checkpoint_of_adapters_and_critic_resumes_on_two_ranks(rank_results, single_rank_team):
    expected = train_team(single_rank_team, PARTITIONS["1:0"][0])
    torch.testing.assert_close(rank_results[0]["team_gradients"], expected, rtol=1e-3, atol=2e-6)
