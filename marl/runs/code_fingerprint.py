"""The code fingerprint: digests of the user's files that the settings name, and of the local modules they import."""

import contextlib
import hashlib
import importlib.util
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable
from modulefinder import ModuleFinder
from pathlib import Path

from marl.config import Config
from marl.config.function_objects import FILE_TEMPLATE
from marl.config.metadata import PathKind
from marl.config.paths import ConfigPath, list_paths
from marl.plugins.loader import import_object
from marl.rewards import GRADER_VERSION
from marl.runs.code_snapshot import PROJECT_PACKAGES, NamespaceModuleFinder
from marl.runs.function_digest import FunctionHasher

CodeFingerprint = dict[str, dict[str, str]]
"""The digest of each module, by setting and then by module name. It is empty for what release 0.1.0 stored."""
GRADERS_KEY = "graders"
"""The entry that holds `GRADER_VERSION`."""
EXCLUDED_PACKAGES = [*PROJECT_PACKAGES, "ray", "torch", "transformers", "vllm"]
"""Scanning an editable installation of one of these libraries would take a minute."""
GENERATED_FILE_HEADER = FILE_TEMPLATE.partition("\n")[0].encode()


def compute_code_fingerprint(config: Config) -> CodeFingerprint:
    """Return the fingerprint of the code that `config` names. It does not change when the files move."""
    digests: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    # A mapper is identified by the tasks that it returns, and the engine may change like any hardware.
    settings = config.model_dump(mode="json", exclude={"data", "engine"})
    for path in list_paths(settings, PathKind.FILE_IMPORT, PathKind.MODULE_IMPORT):
        for name, digest in _hash_import_path(path).items():
            digests[path.key][name].add(digest)  # Two files of a weighted reward may have the same name.
    fingerprint = {
        key: {name: ",".join(sorted(values)) for name, values in modules.items()} for key, modules in digests.items()
    }
    return fingerprint | {GRADERS_KEY: {"version": GRADER_VERSION}}


def describe_code_change(old: CodeFingerprint, new: CodeFingerprint) -> str | None:
    """Return what differs between two fingerprints, as in "the code of reward (helpers)", or None if nothing does."""
    changes = []
    if old.get(GRADERS_KEY) != new.get(GRADERS_KEY):
        changes.append("the definition of em, f1 and the other built-in rewards")
    for key in sorted((old.keys() | new.keys()) - {GRADERS_KEY}) if old else ():
        changed_modules = {name for name, _ in old.get(key, {}).items() ^ new.get(key, {}).items()}
        if changed_modules:
            changes.append(f"the code of {key} ({', '.join(sorted(changed_modules))})")
    return " and ".join(changes) or None


def _hash_import_path(path: ConfigPath) -> dict[str, str]:
    """Return the digest of each module that `path` depends on. Text that only resembles an import path has none."""
    source = path.value.rpartition(":")[0]
    if path.kind is PathKind.MODULE_IMPORT:
        return _hash_module(source)
    file = Path(source).expanduser().resolve()
    if not file.is_file():
        return {}
    if not file.read_bytes().startswith(GENERATED_FILE_HEADER):
        digests = _hash_imports([file.parent], lambda finder: finder.run_script(str(file)))
        digests.pop("__main__", None)
        return digests | {file.stem: _hash_file(file)}
    hasher = FunctionHasher()
    try:
        digest = hasher.hash_value(import_object(path.value, path.key))
    except RecursionError:
        digest = _hash_file(file)

    def import_modules(finder: ModuleFinder) -> None:
        for name in sorted(hasher.module_names):
            with contextlib.suppress(ImportError):
                finder.import_hook(name)

    return _hash_imports([], import_modules) | {path.value.rpartition(":")[2]: digest}


def _hash_module(name: str) -> dict[str, str]:
    """Return the digests of a local module and its local imports, or that of an installed module alone."""
    if name.partition(".")[0] in EXCLUDED_PACKAGES:
        return {}
    directories = []
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).is_file():
            file = Path(spec.origin)
            if _is_installed(file):
                return {name: _hash_file(file)}
            # An editable installation need not be on `sys.path`.
            directories = list(file.parents[name.count(".") + (file.stem == "__init__") :][:1])
    return _hash_imports(directories, lambda finder: finder.import_hook(name))


def _hash_imports(directories: list[Path], scan_imports: Callable[[ModuleFinder], object]) -> dict[str, str]:
    """Return the digest of each module that `scan_imports` finds in `directories` or in another local directory."""
    local_directories = [path for path in map(Path, sys.path) if not _is_installed(path.absolute())]
    search_path = dict.fromkeys(str(path.absolute()) for path in (*directories, Path.cwd(), *local_directories))
    finder = NamespaceModuleFinder(list(search_path), excludes=EXCLUDED_PACKAGES)
    with contextlib.suppress(ImportError, SyntaxError):  # Importing the code reports these.
        scan_imports(finder)
    files = {name: vars(module)["__file__"] for name, module in finder.modules.items()}
    return {name: _hash_file(Path(file)) for name, file in files.items() if file}


def _is_installed(path: Path) -> bool:
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _hash_file(path: Path) -> str:
    return hashlib.blake2b(path.read_bytes(), digest_size=8).hexdigest()
