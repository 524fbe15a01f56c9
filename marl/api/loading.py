"""Load the config and the weights of a run, an export or a recipe, for inference."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from marl.config import Config, Overrides, Source, list_recipes, load_config
from marl.config.datasets import normalize_sources
from marl.errors import UserError
from marl.plugins.workflows import get_built_in_spec
from marl.records import Task
from marl.reporting.console import Console
from marl.rollout.factory import load_workflow
from marl.runs.export_directory import ExportDirectory, verify_model_checksums
from marl.runs.model_directory import open_model_directory
from marl.runs.run_directory import RunDirectory

if TYPE_CHECKING:
    from cluster.planning.plan import Plan


def find_run(source: Source) -> RunDirectory | None:
    """Return `source` as a run if it is a directory other than an export, and None otherwise."""
    directory = _resolve_directory(source)
    return RunDirectory(directory) if directory and not ExportDirectory(directory).exists() else None


def find_export(source: Source) -> ExportDirectory | None:
    """Return `source` as an export if it is one, and None otherwise."""
    directory = _resolve_directory(source)
    return ExportDirectory(directory) if directory and ExportDirectory(directory).exists() else None


def get_source_name(source: Source) -> str:
    """Return the name that stands for `source` in a default directory name."""
    return "run" if isinstance(source, Mapping) else Path(source).stem


def add_workflow_rows(config: Config) -> Config:
    """Return `config` with the workflow's own rows as `data.train`, if it has any and `data.train` is not set."""
    list_rows = get_built_in_spec(config.workflow).list_rows
    if config.data.train or not list_rows:
        return config
    load_workflow(config)  # It validates the options.
    data = config.data.model_copy(update={"train": normalize_sources(list_rows(config.options))})
    return config.model_copy(update={"data": data})


def load_trained_config(source: Source, overrides: tuple[Overrides, ...]) -> tuple[Config, RunDirectory | None]:
    """Return the config of `source` with `overrides` applied, and the run if `source` is one.

    Raise UserError if an override would replace the trained weights, or if a model is damaged or was replaced.
    """
    if export := find_export(source):
        settings = export.read_settings()
        config = load_config(settings, overrides)
        if config.model != load_config(settings).model:
            raise UserError("`model` cannot be overridden for an export. To replace a model, set policies.NAME.model.")
        export.verify_weights()
        return config, None
    run = find_run(source)
    if run is None:
        config = load_config(source, overrides)
        verify_model_checksums(config)
        return config, None

    # The hardware at hand may differ from the training hardware, so only the choice to use no GPU is kept.
    settings = run.read_settings()
    settings["pools"] = {}
    settings["cluster"] = {"gpus": 0} if settings["cluster"]["gpus"] == 0 else {}
    config = load_config(settings, overrides)
    stored_config = load_config(settings, [run.find_same_models(config)])
    policies = config.local_policies
    for name in run.get_latest_checkpoint().read_state()["policies"].keys() & policies.keys():
        if policies[name] != stored_config.local_policies[name]:
            raise UserError(
                f"The trained policy {name} cannot be overridden for a run, except by the new path of the same model. "
                f"To use another model, pass the run's settings instead of the run: {run.path / 'config.yaml'}"
            )
        if policies[name].is_adapter:
            run.validate_base_model(str(policies[name].model))
    verify_model_checksums(config)
    return config, run


@contextlib.contextmanager
def open_inference_plan(
    config: Config, run: RunDirectory | None, tasks: tuple[list[Task], list[Task]], quiet: bool
) -> Iterator["Plan"]:
    """Yield a plan for inference on the (train, eval) `tasks`.

    The trained policies of `run` are exported from its latest checkpoint to a directory that lasts for the block.
    """
    from cluster.planning.plan import make_plan

    with contextlib.ExitStack() as stack:
        if run:
            from learners.export import export_policy

            checkpoint = run.get_latest_checkpoint()
            checkpoint.verify()
            model_directory = stack.enter_context(open_model_directory(run.path))
            policy_names = checkpoint.read_state()["policies"].keys() & config.local_policies.keys()
            weight_directories = {name: model_directory / name for name in policy_names}
            dtype = None if config.dtype == "auto" else config.dtype
            for name, directory in weight_directories.items():
                export_policy(checkpoint, name, directory, dtype, current_model=config.local_policies[name].model)
            config = replace_weight_paths(config, weight_directories)
        yield make_plan(config, tasks, False, Console(quiet))


def replace_weight_paths(config: Config, weight_directories: Mapping[str, Path], merged: bool = False) -> Config:
    """Return a config in which the named policies load from `weight_directories`, and every policy sets its `model`.

    `merged` says that each adapter was merged into its base model.
    """
    policies = {}
    roles = dict(config.roles)
    for role_name, role in config.roles.items():
        policy = config.get_policy(role_name)
        if directory := weight_directories.get(role.policy):
            if policy.is_adapter and merged:  # It no longer shares a base model with the other roles of its pool.
                roles[role_name] = role.model_copy(update={"pool": None})
            path_field = "adapter" if policy.is_adapter and not merged else "model"
            changes = {"lora": None, "lora_alpha": None, "adapter": None, path_field: str(directory)}
            if merged:
                changes["lora_targets"] = None
            policy = policy.model_copy(update=changes)
        policies[role.policy] = policy
    model = next((policy.model for name, policy in policies.items() if name in weight_directories), config.model)
    return config.model_copy(update={"model": model, "policies": policies, "roles": roles})


def _resolve_directory(source: Source) -> Path | None:
    """Return the absolute path of `source` if it names a directory, or a checkpoint of an existing run directory."""
    if isinstance(source, Mapping) or source in list_recipes():
        return None
    return Path(source).expanduser().resolve() if RunDirectory(source).path.is_dir() else None
