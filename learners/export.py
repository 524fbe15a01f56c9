"""Converts a sharded checkpoint into directories that transformers, PEFT and vLLM load."""

import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights
from transformers.utils import logging

from learners.checkpoint import load_checkpoint
from marl.errors import UserError
from marl.models.checkpoint_layout import CheckpointLayout
from marl.models.hub import copy_config_and_tokenizer, find_model
from marl.models.loader import get_persistent_tensors
from marl.models.lora import LoraLayers, get_expert_weight
from marl.models.peft_format import ALL_LINEAR, AdapterSpec, save_adapter
from marl.models.structure import create_meta_model, omits_encoders
from marl.runs.checkpoint import Checkpoint


def export_policy(
    checkpoint: Checkpoint,
    name: str,
    output_directory: Path,
    dtype: str | None = None,
    merge: bool = False,
    current_model: str | None = None,
) -> None:
    """Write the policy `name` to `output_directory`, as a transformers model or, for a LoRA policy, a PEFT adapter.

    With `merge`, an adapter is added to its base model and the merged model is written. `dtype` defaults to float32
    for a merged model, and to the run's dtype otherwise. `current_model` is the policy's model in the run's current
    settings. It takes precedence over the checkpoint's, which may have moved or may now have other weights.
    """
    state = checkpoint.read_state()
    config_directory = checkpoint.get_model_directory(name)
    policy = state["policies"][name]
    policy["model"] = current_model or policy["model"]
    is_lora = "rank" in policy
    # Early in training, an adapter's update is smaller than the bfloat16 rounding error of the base weights.
    dtype = dtype or ("float32" if merge and is_lora else state["dtype"])
    logging.disable_progress_bar()

    meta_model = create_meta_model(config_directory)
    # A checkpoint has neither the encoders that the model's class omits, nor the names of the whole model's tensors.
    layout = None
    if omits_encoders(meta_model, config_directory):
        layout = CheckpointLayout(find_model(policy["model"]).directory)

    if is_lora:
        spec = AdapterSpec(policy["rank"], policy["alpha"], targets=tuple(policy.get("targets", [ALL_LINEAR])))
        shapes = LoraLayers(meta_model).get_weight_shapes(spec.rank, spec.targets)
        weights = {key: torch.empty(shape) for key, shape in shapes.items()}
        _load_policy_weights(checkpoint, name, weights)
        if not merge:
            weights = {key: weight.to(getattr(torch, dtype)) for key, weight in weights.items()}
            rename_module = layout.get_stored_module_name if layout else None
            save_adapter(output_directory, spec, policy["model"], weights, rename_module)
            return
        model = _merge_adapter(find_model(policy["model"]).directory, weights, spec.scale, dtype)
    else:
        with no_init_weights():
            model = _create_model_from_config(config_directory, dtype)
        model.tie_weights()
        _load_policy_weights(checkpoint, name, get_persistent_tensors(model))

    copy_config_and_tokenizer(config_directory, output_directory)
    if layout:
        _save_with_encoders(model, layout, dtype, output_directory)
    else:
        _save_model(model, config_directory, output_directory)


@torch.no_grad()
def _merge_adapter(base_directory: str, adapter_weights: dict[str, Tensor], scale: float, dtype: str) -> Any:
    """Return the base model with each adapted weight set to W + scale * B A, computed in float32."""
    model = AutoModelForCausalLM.from_pretrained(base_directory, dtype=getattr(torch, dtype))
    for name, lora_a in adapter_weights.items():
        if not name.endswith(".lora_A.weight"):
            continue
        module_name = name.removesuffix(".lora_A.weight")
        if lora_a.ndim == 3:
            experts_name, _, projection = module_name.rpartition(".")
            weight = get_expert_weight(model.get_submodule(experts_name), projection)
        else:
            weight = model.get_submodule(module_name).weight
        weight.copy_(weight.float() + scale * adapter_weights[f"{module_name}.lora_B.weight"] @ lora_a)
    return model


def _load_policy_weights(checkpoint: Checkpoint, name: str, weights: dict[str, Tensor]) -> None:
    """Load the saved weights of the policy `name` into `weights`, in place."""
    try:
        load_checkpoint({name: {"weights": weights}}, checkpoint.shard_directory, no_dist=True)
    except UserError as error:  # A checkpoint without checksums is damaged.
        raise checkpoint.build_damage_error(f"{error}.") from None


def _create_model_from_config(config_directory: Path, dtype: str) -> Any:
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config_directory), dtype=getattr(torch, dtype))


def _save_with_encoders(decoder: Any, layout: CheckpointLayout, dtype: str, output_directory: Path) -> None:
    """Write the checkpoint of `layout` with the weights of `decoder`, and set `dtype` in the copied config."""
    tensors = layout.build_stored_tensors(get_persistent_tensors(decoder))
    # safetensors rejects tensors that overlap, such as tied embeddings that the checkpoint stores twice.
    addresses = set()
    for name, tensor in tensors.items():
        if tensor.data_ptr() in addresses or tensor.nbytes != tensor.untyped_storage().nbytes():
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        addresses.add(tensor.data_ptr())
    save_torch_state_dict(tensors, output_directory, metadata={"format": "pt"})
    config = AutoConfig.from_pretrained(output_directory)
    config.dtype = dtype
    config.get_text_config().dtype = dtype
    config.save_pretrained(output_directory)


def _save_model(model: Any, config_directory: Path, output_directory: Path) -> None:
    """Write `model` to `output_directory`, with the generation config from `config_directory`."""
    model.save_pretrained(output_directory)
    generation_config = config_directory / "generation_config.json"
    if generation_config.exists():  # save_pretrained has overwritten the copy with default values.
        shutil.copyfile(generation_config, output_directory / generation_config.name)
