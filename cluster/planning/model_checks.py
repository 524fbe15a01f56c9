"""Refuses models and adapters that cannot be trained or served, from their configs and tensor headers alone."""

from marl.errors import UserError
from marl.models.hub import ModelFiles
from marl.models.peft_format import ALL_LINEAR, AdapterSpec, load_adapter_weights

# The functions import the model classes lazily, because that takes seconds and most runs on a CPU need no check.


def check_trainable(model: ModelFiles, engine_kind: str) -> None:
    """Raise UserError if the learner cannot load `model`, or cannot send its weights to the engines."""
    if model.quantization:
        raise UserError(
            f"The model {model.name} is quantized with {model.quantization}, which cannot be trained. "
            "Use a bfloat16 copy of it; docs/models.md shows how to make one."
        )
    if engine_kind == "vllm":
        _check_checkpoint_layout(model)


def check_adapter(model: ModelFiles, spec: AdapterSpec, engine_kind: str) -> None:
    """Raise UserError if a target of `spec`, or a weight in its directory, is not in the decoder of `model`."""
    if engine_kind != "vllm" and not spec.folder and spec.targets == (ALL_LINEAR,):
        return
    import torch

    from marl.models.lora import compute_adapter_shapes

    shapes = compute_adapter_shapes(model.directory, spec)
    if spec.folder:
        load_adapter_weights(spec.folder, {name: torch.empty(shape, device="meta") for name, shape in shapes.items()})


def check_sequence_parallel(model: ModelFiles, rank_count: int) -> None:
    """Raise UserError unless `rank_count` ranks can share a pack of `model`."""
    if rank_count == 1:
        return
    from learners.model.sequence_parallel import find_incompatibility

    if cause := find_incompatibility(model.directory, rank_count):
        raise UserError(f"learner.sequence_parallel={rank_count} cannot be used with the model {model.name}: {cause}.")


def _check_checkpoint_layout(model: ModelFiles) -> None:
    """Raise UserError unless trained weights can be sent to vLLM under the names and shapes that `model` stores."""
    from safetensors import SafetensorError

    from marl.models.checkpoint_layout import CheckpointLayout

    try:
        mismatched_names = CheckpointLayout(model.directory).find_mismatched_tensors()
    except SafetensorError as error:
        raise UserError(f"The weights of the model {model.name} cannot be read: {error}. Download it again.") from None
    if mismatched_names:
        raise UserError(
            f"The weights of the model {model.name} do not match its config.json: {mismatched_names[0]} is missing or "
            f"has another shape ({len(mismatched_names)} tensors in all). Save it again with transformers."
        )
