"""Reads and writes LoRA adapters in PEFT's directory format."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marl.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_KEY_PREFIX = "base_model.model."
ALL_LINEAR = "all-linear"
"""The LoRA target that stands for every linear layer of the decoder."""
EXPERTS = "experts"
"""The LoRA target that stands for both projections of every routed expert."""
EXPERT_PROJECTIONS = {"gate_up_proj": ".base_layer", "down_proj": ""}
"""The experts' weights, each with the suffix that PEFT adds to the module's name. PEFT nests a wrapper for each."""
DECODER_NAME = "language_model."
"""The part of a module's name that differs between a multimodal model's class and its decoder's class."""
UNSUPPORTED_SETTINGS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
)
"""PEFT settings under which an adapter computes more than W + scale * B A on linear layers."""
UNSUPPORTED_INITIALIZATIONS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
"""Values of `init_lora_weights` that also modify W, so that the adapter is wrong on the unmodified base model."""
MAX_RANK = 512


@dataclass(frozen=True)
class AdapterSpec:
    """The hyperparameters of one LoRA adapter. Custom engines receive these in `EngineSpec.adapters`."""

    rank: int
    alpha: float
    folder: str | None = None
    """The PEFT directory that holds the initial weights, or None for a new adapter."""
    targets: tuple[str, ...] = (ALL_LINEAR,)
    """The adapted modules, as in the setting `lora_targets`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def read_adapter_config(directory: str) -> AdapterSpec:
    """Return the spec of the PEFT adapter in `directory`. Raise UserError if it is missing or is not plain LoRA."""
    if not all(Path(directory, name).is_file() for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE)):
        raise UserError(
            f"The adapter {directory} must be a directory that contains {ADAPTER_CONFIG_FILE} and "
            f"{ADAPTER_WEIGHTS_FILE}."
        )
    try:
        config = json.loads(Path(directory, ADAPTER_CONFIG_FILE).read_bytes())
        peft_type, rank, alpha = config["peft_type"], config["r"], config["lora_alpha"]
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"The adapter {directory} must be plain LoRA: its {ADAPTER_CONFIG_FILE} must be a JSON object with "
            "peft_type, r and lora_alpha."
        ) from None

    unsupported = [name for name in UNSUPPORTED_SETTINGS if config.get(name)]
    if str(config.get("init_lora_weights")).startswith(UNSUPPORTED_INITIALIZATIONS):
        unsupported.append("init_lora_weights")
    target_parameters = {name.rpartition(f"{EXPERTS}.")[2] for name in config.get("target_parameters") or ()}
    if target_parameters and target_parameters != EXPERT_PROJECTIONS.keys():
        unsupported.append("target_parameters")
    if peft_type != "LORA":
        unsupported.append("peft_type")
    if rank not in range(1, MAX_RANK + 1):
        unsupported.append("r")
    if unsupported:
        raise UserError(
            f"The adapter {directory} must be plain LoRA with a rank of at most {MAX_RANK}, but it has "
            f"{unsupported[0]}={config[unsupported[0]]}. Merge it into its base model and use the merged model."
        )
    if config.get("use_rslora"):  # Rank-stabilized LoRA scales by alpha / sqrt(rank).
        alpha = alpha * rank**0.5
    return AdapterSpec(rank, alpha, directory, (ALL_LINEAR, EXPERTS) if target_parameters else (ALL_LINEAR,))


def load_adapter_weights(directory: str, destination: Mapping[str, "Tensor"]) -> None:
    """Copy the adapter in `directory` into the tensors of `destination`. Tensors that it lacks are left unchanged."""
    from safetensors.torch import load_file

    names_by_key = {_get_peft_key(name).replace(DECODER_NAME, ""): name for name in destination}
    for key, tensor in load_file(Path(directory, ADAPTER_WEIGHTS_FILE)).items():
        key = key.removeprefix(PEFT_KEY_PREFIX)
        name = names_by_key.get(key.replace(DECODER_NAME, ""), "")
        view = _view_in_peft_order(name, destination[name].data) if name else None
        if view is None or _flatten_experts(name, view.to("meta")).shape != tensor.shape:
            raise UserError(
                f"The adapter {directory} does not match its policy's model, whose LoRA targets have no weight {key} "
                f"of shape {tuple(tensor.shape)}. Use the base model that the adapter was trained on."
            )
        view.copy_(tensor.view(view.shape))


def save_adapter(
    directory: Path,
    spec: AdapterSpec,
    base_model: str,
    weights: Mapping[str, "Tensor"],
    rename_module: Callable[[str], str] | None = None,
) -> None:
    """Write `weights` to `directory` as a PEFT adapter for the model named `base_model`.

    `rename_module` returns the name under which the adapter's reader knows a module.
    """
    import torch
    from safetensors.torch import save_file

    rename_module = rename_module or (lambda name: name)
    tensors = {}
    for name, weight in weights.items():
        matrix = _flatten_experts(name, _view_in_peft_order(name, weight))
        tensors[_get_peft_key(name, rename_module)] = matrix.clone(memory_format=torch.contiguous_format)
    linear_names = {rename_module(name.rpartition(".lora_")[0]) for name, weight in weights.items() if weight.ndim == 2}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "bias": "none",
        "r": spec.rank,
        "lora_alpha": spec.alpha,
        "target_modules": _build_target_modules(linear_names, spec.targets),
    }
    if any(weight.ndim == 3 for weight in weights.values()):
        config["target_parameters"] = [f"{EXPERTS}.{projection}" for projection in EXPERT_PROJECTIONS]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / ADAPTER_CONFIG_FILE).write_text(json.dumps(config, indent=2))
    save_file({PEFT_KEY_PREFIX + key: tensor for key, tensor in tensors.items()}, directory / ADAPTER_WEIGHTS_FILE)


def _build_target_modules(linear_names: Collection[str], targets: Collection[str]) -> list[str]:
    """Return a value of PEFT's `target_modules` that selects the linear layers `linear_names` and nothing else."""
    if set(targets) == {ALL_LINEAR} and not any(DECODER_NAME in name for name in linear_names):
        return sorted({name.rpartition(".")[2] for name in linear_names})
    return sorted(linear_names)  # Short names would also select other layers, such as an encoder's.


def _get_peft_key(name: str, rename_module: Callable[[str], str] = lambda name: name) -> str:
    """Return PEFT's name for the adapter weight `name`, without `PEFT_KEY_PREFIX`."""
    module_name, separator, matrix_name = name.rpartition(".lora_")
    parent_name, _, projection = module_name.rpartition(".")
    if parent_name.endswith(f".{EXPERTS}"):
        return rename_module(parent_name) + EXPERT_PROJECTIONS[projection] + separator + matrix_name
    return rename_module(module_name) + separator + matrix_name


def _view_in_peft_order(name: str, weight: "Tensor") -> "Tensor":
    """Return the experts' B [experts, outputs, rank] as a view [outputs, rank, experts], and other weights as is."""
    return weight.permute(1, 2, 0) if weight.ndim == 3 and ".lora_B." in name else weight


def _flatten_experts(name: str, view: "Tensor") -> "Tensor":
    """Merge the expert and rank dimensions of a result of `_view_in_peft_order`, because PEFT stores matrices."""
    return view.flatten(1) if ".lora_B." in name else view.flatten(0, -2)
