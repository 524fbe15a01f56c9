"""Loading on the meta device, compared with transformers' `from_pretrained`. test_two_ranks.py covers real shards."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from learners.model.shard_loader import ShardLoader
from marl.errors import UserError
from tests.tiny_families import FAMILIES, RECURRENT_FAMILIES, save_family_model


def load_tensors(model_directory, dtype=torch.float32):
    loader = ShardLoader(str(model_directory), dtype, dtype)
    assert all(parameter.is_meta for parameter in loader.model.parameters())
    loader.load_shards(torch.device("cpu"))
    return dict(loader.model.named_parameters()), dict(loader.model.named_buffers())


def assert_matches_transformers(model_directory, dtype=torch.float32):
    """A tied parameter is listed once, so this also compares which parameters are tied."""
    expected = AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype)
    expected_parameters = {name: parameter.to(dtype) for name, parameter in expected.named_parameters()}
    actual = load_tensors(model_directory, dtype)
    torch.testing.assert_close(actual, (expected_parameters, dict(expected.named_buffers())), rtol=0, atol=0)


def copy_with_tensors(model_directory, output_directory, changes):
    """Copy a model, and replace the stored tensors in `changes`. None removes a tensor."""
    shutil.copytree(model_directory, output_directory, dirs_exist_ok=True)
    tensors = load_file(Path(model_directory, "model.safetensors")) | changes
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(tensors, output_directory / "model.safetensors", metadata={"format": "pt"})
    return output_directory


@pytest.mark.parametrize("family", [*FAMILIES, *RECURRENT_FAMILIES])
def test_parameters_and_buffers_match_transformers(model, family):
    assert_matches_transformers(model(family), torch.bfloat16)


def test_experts_are_stacked_in_numeric_order_across_files(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "mixtral", FAMILIES["mixtral"] | {"num_local_experts": 12})
    single_file_model = AutoModelForCausalLM.from_pretrained(save_family_model(tmp_path / "single", "mixtral"))
    single_file_model.save_pretrained(tmp_path / "split", max_shard_size="200KB")
    assert_matches_transformers(tmp_path / "split")


@pytest.mark.parametrize("offset", [0, 1])
def test_embeddings_that_are_stored_twice_are_tied_only_if_equal(model, tmp_path, offset):
    embeddings = load_file(Path(model(), "model.safetensors"))["model.embed_tokens.weight"]
    assert_matches_transformers(copy_with_tensors(model(), tmp_path, {"lm_head.weight": embeddings + offset}))


@pytest.mark.parametrize(("tensor", "cause"), [(None, "is missing"), (torch.ones(1), r"has the shape \[1\] instead")])
def test_a_missing_or_misshapen_weight_is_refused(model, tmp_path, tensor, cause):
    with pytest.raises(UserError, match=f"model.norm.weight {cause}"):
        load_tensors(copy_with_tensors(model(), tmp_path, {"model.norm.weight": tensor}))
