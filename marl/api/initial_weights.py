"""Starts a new run from the weights in another run's checkpoint.

The weights are copied into the new run, because the other run deletes its old checkpoints as it trains.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.config import Config, load_config
from marl.config.team import PolicyConfig
from marl.errors import UserError
from marl.runs.checkpoint import Checkpoint
from marl.runs.checksums import write_checksums
from marl.runs.fingerprint import hash_fingerprint
from marl.runs.run_directory import INITIAL_WEIGHTS_DIRECTORY_NAME, RunDirectory
from marl.system.atomic_write import remove_path, write_atomically

ADAPTER_FIELDS = {"lora", "lora_alpha", "lora_targets", "adapter"}
"""The settings of a policy that define its adapter."""


@dataclass(frozen=True)
class SavedPolicy:
    """The weights of one policy in a checkpoint."""

    checkpoint: Checkpoint
    name: str
    model: str
    """The current name or path of the model that it was trained from."""
    as_adapter: bool
    """Whether an adapter stays an adapter. Otherwise it is merged into its base model."""

    def get_directory(self, run_path: Path) -> Path:
        """Return the directory of the copy of these weights in the new run at `run_path`."""
        source_hash = hash_fingerprint({"checkpoint": str(self.checkpoint.path)})
        kind = "adapter" if self.as_adapter else "model"
        name = f"{self.checkpoint.path.name}-{source_hash}-{self.name}-{kind}"
        return run_path / INITIAL_WEIGHTS_DIRECTORY_NAME / name

    def __str__(self) -> str:
        return f"the policy {self.name} of {self.checkpoint.path}"


@dataclass(frozen=True)
class InitialWeights:
    """The policies of a new run that start from a checkpoint."""

    planning_config: Config
    """The config with each checkpoint replaced by the model that it was trained from. It can be validated and planned
    before any weights are copied."""
    policies: Mapping[str, SavedPolicy]
    """By the policy's name in the new run. Empty if the config names no checkpoint."""

    def apply(self, config: Config, run_path: Path) -> Config:
        """Return `config`, a planning config, with each of `policies` loading from its copy in the run."""
        if not self.policies:
            return config
        changes: dict[str, Any] = {}
        for name, saved_policy in self.policies.items():
            directory = saved_policy.get_directory(run_path)
            if saved_policy.as_adapter:
                changes |= {f"policies.{name}.lora": None, f"policies.{name}.lora_alpha": None}
                changes[f"policies.{name}.adapter"] = directory
            else:
                changes[f"policies.{name}.model"] = directory
        return load_config(config.model_dump(), [changes])

    def copy_to_run(self, run: RunDirectory) -> None:
        """Write the weights into `run`, in float32, unless it has already trained from them. `run` must be locked."""
        for saved_policy in set(self.policies.values()):
            from learners.export import export_policy

            directory = saved_policy.get_directory(run.path)
            if directory.exists() and run.has_progress():
                continue
            checkpoint = saved_policy.checkpoint
            checkpoint.verify()
            remove_path(directory)
            directory.parent.mkdir(exist_ok=True)
            with write_atomically(directory) as temporary_path:
                merge = not saved_policy.as_adapter
                export_policy(checkpoint, saved_policy.name, temporary_path, "float32", merge, saved_policy.model)
                write_checksums(temporary_path)


def read_checkpoint_recipe(run: RunDirectory) -> dict[str, Any]:
    """Return the settings of a new run that has the settings of `run` and the weights of its pinned checkpoint."""
    checkpoint = run.get_latest_checkpoint()
    settings = run.read_settings()
    # These are derived again, so that an override such as train.loss=gspo also selects its own defaults.
    for key, default in load_config(settings).get_derived_defaults().items():
        section, name = key.split(".")
        if settings[section].get(name) == default:
            del settings[section][name]
    settings["run"]["dir"] = None
    settings["model"] = str(checkpoint.path)
    for name in checkpoint.read_state()["policies"].keys() & settings["policies"].keys():
        settings["policies"][name]["model"] = None
    return settings


def find_initial_weights(config: Config) -> InitialWeights:
    """Resolve each `model`, `policies.*.model` and `policies.*.adapter` that names a checkpoint or a run."""
    policies = dict(config.policies)
    saved_policies = {}
    for name, policy in config.local_policies.items():
        model_run = _find_run(policy.model)
        adapter_run = _find_run(policy.adapter)
        if source_run := adapter_run or model_run:
            policies[name], saved_policy = _resolve_policy(name, policy, source_run, adapter_run is not None)
            if not model_run:
                policies[name].model = policy.model
            if saved_policy:
                saved_policies[name] = saved_policy
    default_run = _find_run(config.model)
    model = default_run.read_settings()["model"] if default_run else config.model
    return InitialWeights(config.model_copy(update={"model": model, "policies": policies}), saved_policies)


def _resolve_policy(
    name: str, policy: PolicyConfig, source_run: RunDirectory, requires_adapter: bool
) -> tuple[PolicyConfig, SavedPolicy | None]:
    """Return the policy `name` for the planning config, and its weights in the checkpoint of `source_run`.

    A policy takes the weights of the policy with its name, or else those of the checkpoint's only policy. It has none
    in the checkpoint if it was frozen in `source_run`.
    """
    checkpoint = source_run.get_latest_checkpoint()
    metadata_by_name = checkpoint.read_state()["policies"]
    source_policies = load_config(source_run.read_settings()).local_policies
    if name in source_policies and name not in metadata_by_name and not requires_adapter:
        frozen_policy = source_policies[name]
        adapter = policy.adapter or (None if policy.lora else frozen_policy.adapter)
        return policy.model_copy(update={"model": frozen_policy.model, "adapter": adapter}), None
    if name not in metadata_by_name and len(metadata_by_name) > 1:
        raise UserError(
            f"{checkpoint.path} has the policies {', '.join(metadata_by_name)}, and none named {name}. "
            f"Use one of those names, or run `marl export` and set policies.{name}.model to one of its directories."
        )
    saved_name = name if name in metadata_by_name else next(iter(metadata_by_name))
    metadata = metadata_by_name[saved_name]
    if requires_adapter and "rank" not in metadata:
        raise UserError(
            f"policies.{name}.adapter is {checkpoint.path}, whose policy {saved_name} is a full model. "
            f"Set policies.{name}.model to it instead."
        )
    adapter_settings = source_policies[saved_name].model_dump(include=ADAPTER_FIELDS)
    has_same_adapter = "rank" in metadata and policy.model_dump(include=ADAPTER_FIELDS) == adapter_settings
    as_adapter = requires_adapter or has_same_adapter
    model = str(source_policies[saved_name].model)
    if "rank" in metadata:
        source_run.validate_base_model(model)
    changes = {"model": model}
    if as_adapter:
        changes |= adapter_settings
    return policy.model_copy(update=changes), SavedPolicy(checkpoint, saved_name, model, as_adapter)


def _find_run(path: str | None) -> RunDirectory | None:
    """Return the run if `path` names a run or one of its checkpoints, and None otherwise."""
    return RunDirectory(path) if path and RunDirectory(path).exists() else None
