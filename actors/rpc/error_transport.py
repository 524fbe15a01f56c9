"""Sends an exception to another process with its class, arguments and attributes. Training and serving both use it.

Plain pickling is not enough: it calls `__init__` with `args`, which fails for a custom signature, it cannot import a
class from a user's `file.py`, and it drops the traceback.
"""

import contextlib
import functools
import importlib
import pickle
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from marl.errors import BadCall, Outage, UserError
from marl.plugins.loader import import_object
from marl.rollout.episode_scope import EpisodeAborted


class ClassReference(NamedTuple):
    """Identifies a class in another process."""

    module_name: str
    file: str | None
    qualified_name: str


@dataclass(frozen=True)
class SerializedError:
    """An exception in a form that any process can unpickle."""

    classes: tuple[ClassReference, ...]
    """The exception's class, then its base classes in method resolution order."""
    message: str
    arguments: bytes | None
    """The pickled arguments of its built-in base class, or None if they cannot be pickled."""
    attributes: dict[str, bytes]
    """Pickled separately, so that one attribute that cannot be pickled does not lose the others."""
    traceback: str | None
    pickled_error: bytes | None
    """The whole exception, if its class has its own `__reduce__`, as pydantic's ValidationError does."""


class TransportedError(Exception):
    """Wraps an exception so that it is unpickled as that exception, by `deserialize_error`."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(str(error))
        self._serialized = serialize_error(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return deserialize_error, (self._serialized,)


@contextlib.contextmanager
def wrap_errors() -> Iterator[None]:
    """Raise any exception of the block as a `TransportedError`. Use it only where the exception leaves the process."""
    try:
        yield
    except Exception as error:
        raise TransportedError(error) from error


def transport_errors[**P, T](method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Apply `wrap_errors` to an actor's method. The caller finds the exception in `RayTaskError.cause`."""

    @functools.wraps(method)
    async def call_method(*arguments: P.args, **keywords: P.kwargs) -> T:
        with wrap_errors():
            return await method(*arguments, **keywords)

    return call_method


def serialize_error(error: BaseException) -> SerializedError:
    """Describe `error` in built-in types. The traceback is included unless the error is an expected one."""
    classes = tuple(
        ClassReference(cls.__module__, getattr(sys.modules.get(cls.__module__), "__file__", None), cls.__qualname__)
        for cls in type(error).__mro__
        if issubclass(cls, BaseException)
    )
    if isinstance(error, BaseExceptionGroup):
        arguments: Any = (error.message, [TransportedError(member) for member in error.exceptions])
    else:
        arguments = _get_builtin_base(type(error)).__reduce__(error)[1]  # Unlike `args`, it has OSError's filename.
    pickled_values = {name: _try_pickle(value) for name, value in vars(error).items()}
    attributes = {name: data for name, data in pickled_values.items() if data}
    is_expected = isinstance(error, UserError | Outage | BadCall | EpisodeAborted)
    traceback_text = None if is_expected else "".join(traceback.format_exception(error))
    has_custom_reduce = type(error).__reduce__ is not _get_builtin_base(type(error)).__reduce__
    pickled_error = _try_pickle(error) if has_custom_reduce else None
    return SerializedError(classes, str(error), _try_pickle(arguments), attributes, traceback_text, pickled_error)


def deserialize_error(serialized: SerializedError) -> BaseException:
    """Rebuild the exception without calling its `__init__`.

    A class that cannot be imported or instantiated here, such as one defined inside a function, is replaced by its
    nearest base class that can. The remote traceback becomes a note.
    """
    error: BaseException = RuntimeError(serialized.message)
    for reference in serialized.classes:
        with contextlib.suppress(Exception):
            error = _instantiate_error(_find_class(reference), serialized)
            break
    if serialized.traceback:
        error.add_note(f"Raised in an actor:\n{serialized.traceback.rstrip()}")
    return error


def _instantiate_error(cls: type[BaseException], serialized: SerializedError) -> BaseException:
    """Create an instance of `cls` with the arguments, attributes and message of `serialized`."""
    arguments = (serialized.message,)
    if serialized.arguments:
        with contextlib.suppress(Exception):
            arguments = pickle.loads(serialized.arguments)
    base = _get_builtin_base(cls)
    try:
        error = base.__new__(cls, *arguments)
        base.__init__(error, *arguments)
    except TypeError:  # A class from an extension module can be created only by its own code.
        if serialized.pickled_error is None:
            raise
        error = pickle.loads(serialized.pickled_error)
    for name, data in serialized.attributes.items():
        with contextlib.suppress(Exception):
            vars(error)[name] = pickle.loads(data)
    # A base class lacks a custom `__str__`. If `__str__` raises for a missing attribute, the next base class is tried.
    if str(error) != serialized.message:
        error.args = (serialized.message,)
    return error


def _find_class(reference: ClassReference) -> type[BaseException]:
    """Find the class by its source file, since processes can import one file under different module names."""
    names = reference.qualified_name.split(".")
    modules = _find_modules(reference.file) if reference.file else []
    if modules:
        outer_objects = [getattr(module, names[0]) for module in modules]
    else:
        try:
            outer_objects = [getattr(importlib.import_module(reference.module_name), names[0])]
        except (ImportError, AttributeError):
            outer_objects = [import_object(f"{reference.file}:{names[0]}", "An exception's class")]
    classes = tuple(dict.fromkeys(functools.reduce(getattr, names[1:], outer) for outer in outer_objects))
    if len(classes) == 1:
        return classes[0]
    # This process imported the file twice, as `file.py:name` and by `import`. An `except` may name either class.
    return type(names[-1], classes, {"__module__": classes[0].__module__})


def _find_modules(file: str) -> list[Any]:
    """Return the imported modules whose source is `file`."""
    # Reading `__dict__` avoids the `__getattr__` of lazy modules, which can start an import.
    return [module for module in list(sys.modules.values()) if getattr(module, "__dict__", {}).get("__file__") == file]


def _get_builtin_base(cls: type[BaseException]) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def _try_pickle(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None
