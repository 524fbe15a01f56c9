"""Imports the workflows, tools, rewards and engines that a config names by import path."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from marl.errors import UserError, suggest_name

_files_being_imported: set[str] = set()


def make_absolute(import_path: str) -> str:
    """Return `file.py:name` with an absolute file path. Any other import path is returned unchanged."""
    source, _, name = import_path.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{name}" if source.endswith(".py") else import_path


def import_object(import_path: str, setting: str, built_in: Mapping[str, str] | None = None) -> Any:
    """Import and return the object that `import_path` names, or raise `UserError`.

    Args:
        import_path: `file.py:name`, `package.module:name` or a key of `built_in`.
        setting: The name of the setting that holds `import_path`, for error messages.
        built_in: The import paths of the built-in objects, by name.
    """
    built_in = built_in or {}
    source, _, name = make_absolute(built_in.get(import_path, import_path)).rpartition(":")
    if not source:
        choices = ", ".join([*built_in, "file.py:name"])
        raise UserError(f"{setting} must be {choices} or package.module:name, not {import_path!r}.")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise UserError(f"{setting}: there is no file {source}.")
    try:
        module = _import_file(source, Path(source).stat().st_mtime_ns) if is_file else importlib.import_module(source)
    except (ImportError, SyntaxError) as error:
        raise UserError(f"{setting}: {source} cannot be imported: {error}.") from None
    if not hasattr(module, name):
        raise UserError(f"{setting}: {source} does not define {name}.{suggest_name(name, vars(module))}")
    return getattr(module, name)


@functools.cache
def _import_file(file_path: str, mtime_ns: int) -> ModuleType:
    """Execute `file_path` as a module. `mtime_ns` is part of the cache key, so that a notebook sees an edited file."""
    if file_path in _files_being_imported:
        raise UserError(f'{file_path} calls marl at import time. Move that call under `if __name__ == "__main__":`.')
    # The directory goes last, so that the file can import sibling modules but they shadow no installed package.
    sys.path.append(str(Path(file_path).parent))
    spec = importlib.util.spec_from_file_location(f"marl_user_{Path(file_path).stem}", file_path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    _files_being_imported.add(file_path)
    try:
        spec.loader.exec_module(module)
    finally:
        _files_being_imported.remove(file_path)
    return module
