"""Weight transfer from a `WeightPublisher` to a `SharedWeightBuffer`."""

import dataclasses

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from learners.weight_publisher import WeightPublisher
from marl.inference.weight_transfer import BLOCK_SIZE, SharedWeightBuffer
from marl.records import Version

SHAPES = {"odd": (7,), "large": (700, 301), "block_aligned": (2, BLOCK_SIZE)}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def weights(request, learner_factory):
    """Random sharded tensors. The `learner_factory` fixture initializes the process group."""
    torch.manual_seed(0)
    mesh = init_device_mesh(request.param, (1,))
    return {name: distribute_tensor(torch.randn(shape), mesh, [Shard(0)]) for name, shape in SHAPES.items()}


def flatten_buckets(buckets):
    return [delta for bucket in buckets for delta in bucket]


@pytest.mark.parametrize(("dtype", "bucket_blocks"), [("bfloat16", 1024), ("float32", 1024), ("bfloat16", 3)])
def test_deltas_are_lossless_and_never_larger_than_the_full_weights(weights, dtype, bucket_blocks, monkeypatch):
    monkeypatch.setattr("learners.weight_publisher.BUCKET_BLOCKS", bucket_blocks)
    publisher = WeightPublisher(weights, dtype)
    buffer = SharedWeightBuffer(dtype, SHAPES)
    byte_counts = []
    for step, changed_fraction in enumerate([0, 0, 0.02, 0.3, 1]):
        for weight in weights.values():
            weight.to_local().add_(torch.rand_like(weight.to_local()) < changed_fraction)
        deltas = flatten_buckets(publisher.iter_deltas() if step else publisher.iter_full_weights())
        assert max(len(delta.values) for delta in deltas) <= bucket_blocks * BLOCK_SIZE
        file = buffer.apply_deltas(Version(1, step), buffer.version, deltas)
        for name, tensor in file.tensors(file.map()):
            assert torch.equal(tensor, weights[name].full_tensor().to(tensor))
        byte_counts.append(sum(delta.nbytes for delta in deltas))
    full, none_changed, few_changed, many_changed, all_changed = byte_counts
    if dtype == "float32":
        assert set(byte_counts) == {full}
    else:
        assert none_changed < 100 < few_changed < 0.05 * full < many_changed < all_changed == full


def test_buffer_works_without_os_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # Conda's Python builds lack it.
    file = SharedWeightBuffer("bfloat16", SHAPES).file
    assert {name: tensor.shape for name, tensor in file.tensors(file.map())} == SHAPES


def test_deltas_with_a_wrong_base_version_or_checksum_are_rejected(weights):
    publisher = WeightPublisher(weights, "bfloat16")
    buffer = SharedWeightBuffer("bfloat16", SHAPES)
    buffer.apply_deltas(Version(1, 5), None, flatten_buckets(publisher.iter_full_weights()))
    weights["large"].to_local()[3, 3] = 9
    deltas = flatten_buckets(publisher.iter_deltas())
    with pytest.raises(RuntimeError, match="computed against"):
        buffer.apply_deltas(Version(2, 6), Version(2, 5), deltas)
    corrupted = [dataclasses.replace(delta, values=delta.values + 1) for delta in deltas]
    with pytest.raises(RuntimeError, match="checksum"):
        buffer.apply_deltas(Version(1, 6), Version(1, 5), corrupted)
    assert buffer.version is None
