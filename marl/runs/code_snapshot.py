"""Copy the user's Python files, so that settings that refer to them stay valid in a job, a run or an export."""

import contextlib
import importlib.machinery
import modulefinder
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from marl.config import Config
from marl.config.function_objects import get_function_directory
from marl.config.metadata import PathKind
from marl.config.paths import DATASET_SECTIONS, ConfigPath, map_paths
from marl.data.readers.paths import expand_glob
from marl.errors import UserError
from marl.system.cache import get_cache_directory

PROJECT_PACKAGES = ["marl", "actors", "learners", "cluster", "serve"]


def copy_code(
    settings: dict[str, Any],
    output_directory: Path,
    reference_directory: Path,
    should_copy: Callable[[Path], bool] = lambda _: True,
) -> dict[str, Any]:
    """Copy each `file.py:name` that `settings` refer to, with the sibling modules that it imports.

    Args:
        output_directory: Receives one numbered subdirectory for each source directory.
        reference_directory: The path of `output_directory` as the returned settings will spell it.
        should_copy: Selects the files to copy. References to other files are left unchanged.

    Returns:
        A copy of `settings` that refers to the copied files.
    """
    subdirectory_names: dict[Path, str] = {}

    def copy_file(import_path: str) -> str:
        source, _, object_name = import_path.rpartition(":")
        file = Path(source).expanduser()
        if not should_copy(file):
            return import_path
        file = file.resolve()
        if not file.is_file():
            raise UserError(f"There is no file {source}. Correct the path in {import_path}.")
        subdirectory = subdirectory_names.setdefault(file.parent, str(len(subdirectory_names)))
        _copy_imports(file.parent, lambda finder: finder.run_script(str(file)), output_directory / subdirectory)
        return f"{reference_directory / subdirectory / file.name}:{object_name}"

    return map_paths(settings, lambda path: copy_file(path.value), PathKind.FILE_IMPORT)


def copy_module(module_name: str, output_directory: Path) -> None:
    """Copy a module and its local imports if it is in the working directory. Installed modules are skipped."""
    with contextlib.suppress(ImportError):
        _copy_imports(Path.cwd(), lambda finder: finder.import_hook(module_name), output_directory)


def get_job_directory() -> Path | None:
    """Return the uploaded working directory if this process is a Ray job, and otherwise None."""
    return Path.cwd() if Path.cwd().parent.name == "working_dir_files" else None


def snapshot_job_code(config: Config, output_directory: Path) -> Config:
    """Copy the code and data that are in temporary storage to `output_directory`, and return a config with the copies.

    Ray deletes a job's working directory when the job ends, and function objects and rows from memory are in this
    machine's cache, but the run must remain usable.
    """
    job_directory = get_job_directory()
    temporary_directories = [get_function_directory(), *filter(None, [job_directory])]
    original_settings = config.model_dump()
    settings = copy_code(
        original_settings,
        output_directory,
        output_directory,
        lambda file: any(map(file.is_relative_to, temporary_directories)),
    )

    def copy_temporary_data(path: ConfigPath) -> str:
        pattern = Path(path.value)
        if path.section == "data" and pattern.parent == get_cache_directory():
            return _copy_data(pattern, pattern.parent, output_directory / "data")
        if path.section in DATASET_SECTIONS and job_directory and pattern.is_relative_to(job_directory):
            return _copy_data(pattern, job_directory, output_directory / "data")
        return path.value

    settings = map_paths(settings, copy_temporary_data, PathKind.DATA, PathKind.MODEL)
    return config if settings == original_settings else Config.model_validate(settings)


def _copy_data(pattern: Path, source_directory: Path, output_directory: Path) -> str:
    """Copy what the path or glob `pattern` matches under `source_directory`, and return the pattern of the copies."""
    for source_path in expand_glob(pattern):
        target_path = output_directory / source_path.relative_to(source_directory)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        if source_path.is_dir():
            shutil.copytree(source_path, target_path, dirs_exist_ok=True)
        else:
            shutil.copyfile(source_path, target_path)
    return str(output_directory / pattern.relative_to(source_directory))


class NamespaceModuleFinder(modulefinder.ModuleFinder):
    """A `ModuleFinder` that supports namespace packages (no `__init__.py`), on which the base class fails."""

    def determine_parent(self, caller: Any, level: int = -1) -> Any:
        """Treat a relative import outside a package as absolute, as the `except ImportError` after it usually does.

        The base class would abort the scan, or skip every later import of that name.
        """
        try:
            return super().determine_parent(caller, level)
        except ImportError:
            return caller

    def import_module(self, partname: str, fqname: str, parent: Any) -> Any:
        search_path = (parent.__path__ or []) if parent else self.path
        spec = importlib.machinery.PathFinder.find_spec(partname, search_path)
        if fqname in self.modules or not spec or spec.loader:
            return super().import_module(partname, fqname, parent)
        module = self.add_module(fqname)
        vars(module)["__path__"] = [str(Path(directory, partname)) for directory in search_path]
        return module


def _copy_imports(
    source_directory: Path, scan_imports: Callable[[modulefinder.ModuleFinder], Any], output_directory: Path
) -> None:
    """Copy the modules that `scan_imports` finds under `source_directory`, preserving their relative paths."""
    finder = NamespaceModuleFinder([str(source_directory)], excludes=PROJECT_PACKAGES)
    try:
        scan_imports(finder)
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
    for module in finder.modules.values():
        if source_file := vars(module)["__file__"]:
            target_path = output_directory / Path(source_file).relative_to(source_directory)
            target_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_file, target_path)
