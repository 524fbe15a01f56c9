"""A digest of a function object that is equal in every process, unlike its pickle, which has file names and ids."""

import contextlib
import dis
import hashlib
import pickle
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any


class FunctionHasher:
    """Hashes a function's bytecode and the values that it uses. What can be imported is hashed by name."""

    def __init__(self) -> None:
        self.module_names: set[str] = set()
        """The modules that the hashed values refer to."""
        self._digests: dict[int, tuple[Any, str]] = {}
        """By id. Holding the object keeps its id from being reused."""

    def hash_value(self, value: Any) -> str:
        if type(value) in (str, bytes, int, float, complex, bool, type(None)):
            return repr(value)
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "cycle"
            parts = list(map(self.hash_value, self._list_parts(value)))
            if isinstance(value, set | frozenset):
                parts.sort()
            digest = hashlib.blake2b(ascii((type(value).__name__, parts)).encode(), digest_size=8).hexdigest()
            self._digests[id(value)] = value, digest
        return self._digests[id(value)][1]

    def _list_parts(self, value: Any) -> list[Any]:
        """Return the values that define `value`."""
        if isinstance(value, list | tuple | set | frozenset):
            return list(value)
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, ModuleType):
            self.module_names.add(value.__name__)
            return [value.__name__]
        if isinstance(value, CodeType):
            self.module_names.update(
                item.argval for item in dis.get_instructions(value) if item.opname == "IMPORT_NAME"
            )
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, FunctionType | type) and _is_importable(value):
            return [sys.modules[value.__module__], value.__qualname__]
        if isinstance(value, FunctionType):
            names = sorted(set(_iter_names(value.__code__)))
            used_globals = {name: value.__globals__[name] for name in names if name in value.__globals__}
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, used_globals]
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The variable has no value.
                    parts.append(cell.cell_contents)
            return parts
        if isinstance(value, type):
            members = sorted(vars(value).items())
            return [value.__bases__, *(item for item in members if callable(item[1]) or not item[0].startswith("__"))]
        if isinstance(value, property):
            return [value.fget]
        if callable(getattr(value, "__wrapped__", None)):
            return [value.__wrapped__]
        with contextlib.suppress(TypeError, pickle.PicklingError):
            return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]
        return []


def _is_importable(value: FunctionType | type) -> bool:
    return value.__module__ != "__main__" and getattr(sys.modules.get(value.__module__), value.__name__, None) is value


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
