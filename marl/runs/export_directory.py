"""Read and write an export: the weights and the other files that a team needs. docs/formats.md describes the format."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.config import Config
from marl.config.credentials import mark_stored_credentials, replace_credentials
from marl.config.data import SearchConfig
from marl.config.metadata import PathKind
from marl.config.paths import ConfigPath, list_paths, map_paths
from marl.data.sources import SYNTHETIC_DATASET_PATTERN
from marl.errors import UserError
from marl.models.hub import ALLOW_PATTERNS
from marl.retrieval.factory import EXPORTED_INDEX_PATH, ensure_index
from marl.retrieval.index import PassageIndex, ProgressCallback, compute_short_hash
from marl.runs import storage
from marl.runs.checksums import CHECKSUMS_FILE_NAME, describe_damage
from marl.runs.code_snapshot import copy_code, copy_module
from marl.runs.tool_caching import fill_tool_caching

FORMAT_VERSION = 1
MANIFEST_NAME = "marl.yaml"
ASSET_DIRECTORY_NAME = "marl.d"
EXCLUDED_SECTIONS = {"run", "tracking", "checkpoint", "critic", "distill", "learner", "pools", "cluster"}
MISSING_FILE_HINT = "Restore it, pass its new path as an override, or export with --weights-only."


@dataclass(frozen=True)
class ExportDirectory:
    """A directory that `marl export` wrote."""

    path: Path

    def exists(self) -> bool:
        return (self.path / MANIFEST_NAME).is_file()

    def read_step(self) -> int:
        """Return the training step of the exported weights."""
        return self._read_manifest()["step"]

    def read_settings(self) -> dict[str, Any]:
        """Return the exported settings, with each path into the export made absolute."""
        settings = mark_stored_credentials(fill_tool_caching(self._read_manifest()["settings"], default=True))
        settings = map_paths(settings, lambda path: str(self.path / path.value), PathKind.FILE_IMPORT)
        return _map_asset_paths(settings, lambda path: str(self.path / path) if path.startswith("./") else path)

    def verify_weights(self) -> None:
        """Raise UserError if a weight file does not match its checksum."""
        if damage := describe_damage(self.path):
            hint = f"If you replaced it on purpose, delete {self.path / CHECKSUMS_FILE_NAME}."
            raise UserError(f"{damage} Restore the file, or export the weights again. {hint}")

    def _read_manifest(self) -> dict[str, Any]:
        return storage.read_manifest(self.path / MANIFEST_NAME, "an export", FORMAT_VERSION, "step", "settings")


def verify_model_checksums(config: Config) -> None:
    """Raise UserError if a model or an adapter in `config` is a damaged export, or a run's damaged initial weights."""
    paths = {Path(path.value).expanduser() for path in list_paths(config.model_dump(), PathKind.MODEL)}
    directories = [path.resolve() for path in paths if path.is_dir()]
    # An export of several policies has a subdirectory for each.
    for directory in {path.parent if ExportDirectory(path.parent).exists() else path for path in directories}:
        ExportDirectory(directory).verify_weights()


def write_team_files(config: Config, step: int, directory: Path, progress: ProgressCallback) -> None:
    """Copy the code, the search index and the models that `config` refers to into `directory`, and write its manifest.

    The paths in the manifest are relative to `directory`, so that the export can be moved.
    """
    settings = replace_credentials(config.model_dump(mode="json", exclude=EXCLUDED_SECTIONS))
    settings = fill_tool_caching(settings, default=False)
    settings["cluster"] = {"gpus": 0} if config.cluster.gpus == 0 else {}
    datasets = list_paths({"data": config.data.model_dump()}, PathKind.DATA)
    if any(_is_local_dataset(dataset.value) for dataset in datasets):  # Questions and gold answers are not exported.
        settings["data"] = {"eval_limit": config.data.eval_limit}
    code_directory = Path(ASSET_DIRECTORY_NAME, "code")
    settings = copy_code(settings, directory / code_directory, code_directory)
    settings = map_paths(settings, lambda path: _export_module(path.value, directory), PathKind.MODULE_IMPORT)
    settings["search"] |= _export_search_index(config.search, directory, progress)
    settings = _export_models(settings, directory)
    storage.write_yaml(directory / MANIFEST_NAME, {"format": FORMAT_VERSION, "step": step, "settings": settings})


def _map_asset_paths(settings: dict[str, Any], transform: Callable[[str], str]) -> dict[str, Any]:
    """Apply `transform` to the paths of models, adapters and search files, which an export may contain."""
    # The model of a policy on an endpoint is a name at that server, even if it looks like a path.
    policies = settings.get("policies", {})
    endpoint_model_keys = {f"policies.{name}.model" for name, policy in policies.items() if policy.get("endpoint")}

    def transform_asset(path: ConfigPath) -> str:
        is_asset = path.section != "data" and path.key not in endpoint_model_keys
        return transform(path.value) if is_asset else path.value

    return map_paths(settings, transform_asset, PathKind.MODEL, PathKind.DATA)


def _is_local_dataset(source: str) -> bool:
    return not (SYNTHETIC_DATASET_PATTERN.fullmatch(source) or "://" in source)


def _export_models(settings: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Copy each local model, adapter and encoder into `directory` once, and return settings that name the copies."""
    relative_paths: dict[Path, str] = {}

    def export_model(name: str) -> str:
        source = Path(name)
        if not source.is_absolute():  # It is on the Hub, or has been copied already.
            return name
        if source.is_relative_to(directory):
            return f"./{source.relative_to(directory)}"
        if source not in relative_paths:
            relative_paths[source] = f"./{ASSET_DIRECTORY_NAME}/models/{len(relative_paths)}"
            _copy_model_files(source, directory / relative_paths[source])
        return relative_paths[source]

    return _map_asset_paths(settings, export_model)


def _copy_model_files(source: Path, destination: Path) -> None:
    if not source.is_dir():
        raise UserError(f"The team needs the model directory {source}, which does not exist. {MISSING_FILE_HINT}")
    destination.mkdir(parents=True)
    for pattern in ALLOW_PATTERNS:
        for file in source.glob(pattern):
            shutil.copyfile(file, destination / file.name)


def _export_search_index(config: SearchConfig, directory: Path, progress: ProgressCallback) -> dict[str, str]:
    """Copy the index of the corpus into `directory`, and return the `search` settings that change."""
    changes = {}
    if config.kind == "bm25" or not config.corpus:  # The encoder is unused, so it must not be copied.
        changes["encoder"] = SearchConfig().encoder
    if not config.corpus:
        return changes
    try:
        index_directory = ensure_index(config, progress)
    except UserError as error:
        raise UserError(f"search.corpus: {str(error).rstrip('.')}. {MISSING_FILE_HINT}") from None
    assert index_directory
    shutil.copytree(index_directory, directory / EXPORTED_INDEX_PATH)
    if config.kind != "bm25":
        from marl.retrieval import dense

        vector_index_path = config.faiss or dense.get_vector_index_path(config, PassageIndex(index_directory))
        changes["faiss"] = f"./{ASSET_DIRECTORY_NAME}/vectors.faiss"
        shutil.copyfile(vector_index_path, directory / changes["faiss"])
    return changes | {"corpus": f"./{EXPORTED_INDEX_PATH}"}


def _export_module(import_path: str, directory: Path) -> str:
    """Copy the module of `package.module:name` if it is in the working directory, and return its new import path.

    The new path names a generated file that imports the copy. The path of an installed module is returned unchanged.
    """
    module, _, name = import_path.partition(":")
    module_root = Path(ASSET_DIRECTORY_NAME, "modules")
    copy_module(module, directory / module_root)
    copied_path = directory / module_root / module.replace(".", "/")
    if not (copied_path.is_dir() or copied_path.with_suffix(".py").exists()):
        return import_path
    entry_path = module_root / f"entry_{compute_short_hash(import_path)}.py"
    (directory / entry_path).write_text(f"from {module} import {name}\n", encoding="utf-8")
    return f"{entry_path}:{name}"
