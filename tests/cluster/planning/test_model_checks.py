"""Models and adapters that the plan refuses before any weights load."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import marl
from cluster.planning.model_checks import check_trainable
from marl import UserError
from marl.models.checkpoint_layout import CheckpointLayout
from marl.models.hub import find_model
from marl.models.lora import compute_adapter_shapes
from marl.models.peft_format import AdapterSpec, save_adapter


def run_dry(model_directory, *overrides):
    settings = {
        "model": str(model_directory),
        "workflow": "tests.scripted:ask_once",
        "roles": {"a": {}},
        "cluster": {"gpus": 0},
    }
    return marl.train(settings, "data.train=encyclopedia", *overrides, dry_run=True, quiet=True)


def copy_model(source, destination, edit_tensors=lambda tensors: tensors, **config_changes):
    shutil.copytree(source, destination)
    config = json.loads((destination / "config.json").read_text())
    (destination / "config.json").write_text(json.dumps(config | config_changes))
    save_file(edit_tensors(load_file(f"{source}/model.safetensors")), destination / "model.safetensors")
    return str(destination)


def test_a_dry_run_refuses_quantized_models_unknown_targets_and_foreign_adapters(model, tmp_path):
    quantized = copy_model(model("gpt-oss"), tmp_path / "mxfp4", quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(UserError, match="quantized with mxfp4"):
        run_dry(quantized)
    with pytest.raises(UserError, match=r"lora_targets has up_proj.*Choose from all-linear, q_proj.*experts"):
        run_dry(model("mixtral"), "policies.default={lora: 4, lora_targets: [q_proj, up_proj]}")
    with pytest.raises(UserError, match="lora_targets has experts"):
        run_dry(model("qwen3.5"), "policies.default={lora: 4, lora_targets: [experts]}")

    spec = AdapterSpec(2, 4, targets=("experts",))
    weights = {name: torch.ones(shape) for name, shape in compute_adapter_shapes(model("qwen3-moe"), spec).items()}
    save_adapter(tmp_path / "adapter", spec, "base", weights)
    assert "with the adapter" in run_dry(model("qwen3-moe"), f"policies.default.adapter={tmp_path}/adapter").plan
    with pytest.raises(UserError, match="does not match its policy's model"):
        run_dry(model("mixtral"), f"policies.default.adapter={tmp_path}/adapter")


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", ["learner.sequence_parallel=3"], "2 attention heads cannot be divided among 3 ranks.*divisor of 2"),
        ("bamba", ["learner.sequence_parallel=2"], "its BambaMixer layers need the whole sequence"),
        ("recurrent-gemma", ["learner.sequence_parallel=2"], "layers that need the whole sequence"),
        ("llama", ["learner.sequence_parallel=2", "learner.ranks=3"], r"sequence_parallel \(2\) must divide ranks"),
    ],
)
def test_a_dry_run_refuses_sequence_parallelism_that_cannot_work(model, family, overrides, message):
    with pytest.raises(UserError, match=message):
        run_dry(model(family), *overrides)


def test_sequence_parallelism_raises_the_default_rank_count(model):
    assert "learner: 2 on CPU" in run_dry(model("qwen3.5"), "learner.sequence_parallel=2").plan


@pytest.mark.parametrize("removed_name", ["model.norm.weight", "model.layers.1.mlp.experts.2.up_proj.weight"])
def test_a_checkpoint_with_a_missing_tensor_is_refused(model, tmp_path, removed_name):
    def remove_tensor(tensors):
        return {name: tensor for name, tensor in tensors.items() if name != removed_name}

    with pytest.raises(UserError, match=f"{removed_name} is missing"):
        check_trainable(find_model(copy_model(model("qwen3-moe"), tmp_path / "model", remove_tensor)), "vllm")


def test_a_stored_copy_of_tied_embeddings_is_updated_too(model, tmp_path):
    def add_lm_head(tensors):
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}

    directory = copy_model(model("llama"), tmp_path / "model", add_lm_head)
    check_trainable(find_model(directory), "vllm")
    embeddings = torch.zeros(512, 64)
    tensors = CheckpointLayout(directory).build_stored_tensors({"model.embed_tokens.weight": embeddings})
    assert tensors.keys() == {"model.embed_tokens.weight", "lm_head.weight"}
    assert tensors["lm_head.weight"] is embeddings
