"""Each family's trained weights: in the layout of its checkpoint, in an export, and as an adapter that PEFT loads."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from actors.engines.hf.multi_lora import MultiLoraWeights
from learners.export import export_policy
from learners.learner import Learner
from learners.messages import LearnerSpec
from marl.config.training import TrainConfig
from marl.models.checkpoint_layout import CheckpointLayout
from marl.models.peft_format import AdapterSpec, read_adapter_config
from tests import tiny
from tests.learners.trees import ROLES, copy_weights, make_random_samples, pack_samples, save_checkpoint
from tests.tiny_families import FAMILIES

TOKENS = np.arange(3, 30, dtype=np.int32)

pytestmark = pytest.mark.usefixtures("learner_factory")  # It initializes the process group.


def train_one_step(model_directory, adapter=None):
    learner = Learner(LearnerSpec(model_directory, "float32", TrainConfig(), ROLES, 512, adapter=adapter))
    samples = make_random_samples(0)[:2]
    learner.train_step([pack_samples(samples, share_prefixes=False)], lr=1e-2)
    return learner


def load_whole_model(directory):
    """Load `directory` with the class that saved it, which includes its encoders, and assert that it is complete."""
    (class_name,) = json.loads(Path(directory, "config.json").read_text())["architectures"]
    model, report = getattr(transformers, class_name).from_pretrained(directory, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def approximate_logprobs(model):
    return pytest.approx(tiny.compute_reference_logprobs(model, TOKENS).detach().numpy(), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_published_and_exported_weights_have_the_checkpoints_layout(model, tmp_path, family):
    learner = train_one_step(model(family))
    assert not [name for name in learner.weights if "vision" in name]
    export_policy(save_checkpoint(learner, tmp_path / "checkpoint"), "a", tmp_path / "export")
    assert learner.compute_logprobs(TOKENS) == approximate_logprobs(load_whole_model(tmp_path / "export"))

    layout = CheckpointLayout(model(family))
    assert layout.find_mismatched_tensors() == []
    weights = copy_weights(learner)
    published = layout.build_stored_tensors(weights)
    assert published.keys() == load_file(Path(model(family), "model.safetensors")).keys()
    exported = load_file(tmp_path / "export" / "model.safetensors")
    # transformers drops the multi-token prediction layer of a text-only model.
    assert published.keys() - exported.keys() == ({"model.layers.2.enorm.weight"} if family == "glm4.5" else set())
    assert all(torch.equal(tensor, published[name]) for name, tensor in exported.items())
    weight_addresses = {weight.untyped_storage().data_ptr() for weight in weights.values()}
    expert_tensors = [tensor for name, tensor in published.items() if ".experts." in name]
    assert all(tensor.untyped_storage().data_ptr() in weight_addresses for tensor in expert_tensors)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3.5-moe", ("all-linear", "experts")),
        ("gemma4", ("q_proj", "mlp.down_proj")),
        ("gpt-oss", ("experts",)),
        ("mixtral", ("v_proj", "experts")),
    ],
)
def test_an_adapter_matches_peft_its_merge_and_the_engine(model, tmp_path, family, targets):
    learner = train_one_step(model(family), AdapterSpec(3, 6, targets=targets))
    logprobs = learner.compute_logprobs(TOKENS)
    assert logprobs != approximate_logprobs(tiny.load_reference_model(model(family)))
    assert all(weight.any() for weight in copy_weights(learner).values())

    checkpoint = save_checkpoint(learner, tmp_path / "checkpoint")
    export_policy(checkpoint, "a", tmp_path / "adapter")
    export_policy(checkpoint, "a", tmp_path / "merged", merge=True)
    peft_model = peft.PeftModel.from_pretrained(load_whole_model(model(family)), tmp_path / "adapter")
    assert logprobs == approximate_logprobs(peft_model)
    assert logprobs == approximate_logprobs(load_whole_model(tmp_path / "merged"))

    # In a batch that mixes adapters, the last token of the second adapter cannot affect the earlier ones.
    engine_model = tiny.load_reference_model.__wrapped__(model(family))
    spec = read_adapter_config(str(tmp_path / "adapter"))
    adapters = MultiLoraWeights(engine_model, {"new": dataclasses.replace(spec, rank=2, folder=None), "trained": spec})
    adapter_names = ["trained"] * (len(TOKENS) - 1) + ["new"]
    adapters.select_adapters([adapters.get_adapter_id(name) for name in adapter_names])
    assert logprobs == approximate_logprobs(engine_model)


def test_the_layout_ignores_a_config_class_that_vllm_registered(model, monkeypatch):
    directory = model("qwen3.5")
    config_class = type("Qwen3_5Config", (transformers.PreTrainedConfig,), {"__module__": "vllm.configs"})
    monkeypatch.setitem(transformers.CONFIG_MAPPING._extra_content, "qwen3_5", config_class)
    assert CheckpointLayout(directory).find_mismatched_tensors() == []


def test_a_float32_run_does_not_round_the_float32_tensors_of_a_bfloat16_checkpoint(model, tmp_path):
    directory = shutil.copytree(model("qwen3.5-text"), tmp_path / "model")
    tensors = load_file(directory / "model.safetensors")
    tensors = {name: tensor if name.endswith("A_log") else tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(tensors, directory / "model.safetensors")
    config = transformers.AutoConfig.from_pretrained(directory, dtype="bfloat16")
    config.save_pretrained(directory)
    learner = Learner(LearnerSpec(str(directory), "float32", TrainConfig(), ROLES, 512))
    name = "model.layers.0.linear_attn.A_log"
    assert torch.equal(copy_weights(learner)[name], tensors[name])
