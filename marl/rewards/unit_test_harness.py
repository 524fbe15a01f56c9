"""The script that runs a program and one test inside the sandbox. It exits with 0 only if the test completes.

It reads `[program, test]` as JSON from stdin. The test runs in this process, which is the sandbox's first process, and
the program runs in a child. The program can neither read the test nor change the exit code: this process is not
traceable, and accepts only data from it. Built-in values cross by value, and any other object of the program by proxy.
"""

import array
import builtins
import collections
import contextlib
import ctypes
import datetime
import decimal
import fractions
import functools
import importlib
import io
import json
import operator
import os
import pickle
import sys
import types
from collections.abc import Callable, ItemsView, KeysView
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

PR_SET_DUMPABLE = 4
CONTAINER_TYPES = (list, tuple, set, frozenset, collections.deque, bytes, bytearray)
MAPPING_TYPES = (collections.Counter, collections.OrderedDict, dict)
TEXT_PARSERS: dict[type, Callable[[str], Any]] = {
    complex: complex,
    decimal.Decimal: decimal.Decimal,
    fractions.Fraction: fractions.Fraction,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
}
CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    **{value_type.__name__: value_type for value_type in (*CONTAINER_TYPES, range, datetime.timedelta)},
    **{value_type.__name__: parse for value_type, parse in TEXT_PARSERS.items()},
    **{mapping.__name__: lambda items, mapping=mapping: mapping(dict(items)) for mapping in MAPPING_TYPES},
    "dict_keys": lambda keys: dict.fromkeys(keys).keys(),
    "dict_items": lambda items: dict(items).items(),
    "array": array.array,
    "namedtuple": lambda fields, items: collections.namedtuple("Result", fields, rename=True)(*items),
    "ndarray": lambda items, dtype: importlib.import_module("numpy").array(items, dtype),
    "scalar": lambda value: value,
    "module": importlib.import_module,
}
"""The only functions that a message from the program can make the test's process call."""
PEER_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub")
"""They apply only between two proxies. The program must not decide whether its object equals an expected value."""
OTHER_OPERATORS = ("call", "getitem", "setitem", "delitem", "contains", "mul", "truediv", "matmul", "neg", "abs")
FUNCTIONS = (bool, len, iter, next, str, repr, hash, int, float, reversed, setattr)


class ProgramServer:
    """Runs in the child, and applies the functions that the test sends to the program's objects."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}

    def serve(self, connection: Connection) -> None:
        sys.modules["solution"] = solution = types.ModuleType("solution")
        self._objects[0] = vars(solution)
        while True:
            unpickler = RequestUnpickler(io.BytesIO(connection.recv_bytes()))
            unpickler.objects = self._objects
            function, arguments, keywords, input_text = unpickler.load()
            sys.stdin = io.StringIO(input_text)
            sys.stdout = output = io.StringIO()
            result = error = None
            try:
                result = function(*arguments, **keywords)
            except Exception as exception:
                error = (type(exception), str(exception))
            call_arguments = arguments[1:] if function is operator.call else ()
            mutable_arguments = [value if isinstance(value, list | dict | set) else None for value in call_arguments]
            reply = self._encode([result, error, mutable_arguments, output.getvalue()])
            connection.send_bytes(json.dumps(reply).encode())

    def _encode(self, value: Any) -> Any:
        """Return `value` as a JSON scalar, or as `[constructor name, *encoded arguments]`."""
        if value is None or isinstance(value, bool | int | float | str):
            return value
        name, *arguments = self._reduce(value)
        return [name, *map(self._encode, arguments)]

    def _reduce(self, value: Any) -> tuple[Any, ...]:
        """Return the name of the constructor that rebuilds `value`, followed by its arguments."""
        if type(value) is list:
            return "items", *value
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "namedtuple", list(value._fields), list(value)
        for value_type in (*CONTAINER_TYPES, *MAPPING_TYPES, *TEXT_PARSERS):
            if isinstance(value, value_type):
                items: Any = value.items() if isinstance(value, dict) else value
                return value_type.__name__, str(value) if value_type in TEXT_PARSERS else list(items)
        if isinstance(value, KeysView | ItemsView):
            return "dict_keys" if isinstance(value, KeysView) else "dict_items", list(value)
        if isinstance(value, array.array):
            return "array", value.typecode, value.tolist()
        if isinstance(value, range):
            return "range", value.start, value.stop, value.step
        if isinstance(value, datetime.timedelta):
            return "timedelta", value.days, value.seconds, value.microseconds
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return ("ndarray", value.tolist(), str(value.dtype)) if value.ndim else ("scalar", value.item())
        if isinstance(value, types.ModuleType):
            return "module", value.__name__
        self._objects[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            return "exception", id(value), value.__name__, None if value is Exception else value.__base__
        return "proxy", id(value)


class ProgramClient:
    """Runs in the test's process, and sends requests to the `ProgramServer`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._constructors: dict[str, Any] = {
            **CONSTRUCTORS,
            "items": lambda *items: list(items),
            "proxy": functools.cache(functools.partial(Proxy, self)),
            "exception": functools.cache(_create_exception_class),
        }

    def apply(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Return `function(*arguments, **keywords)` as the child computes it, with its output and its mutations."""
        request = io.BytesIO()
        input_text = sys.stdin.getvalue() if isinstance(sys.stdin, io.StringIO) else ""
        RequestPickler(request).dump((function, arguments, keywords, input_text))
        self._connection.send_bytes(request.getvalue())
        result, error, new_arguments, output = self._decode(json.loads(self._connection.recv_bytes()))
        print(output, end="")
        for argument, new_argument in zip(arguments[1:], new_arguments, strict=False):
            if isinstance(argument, list):
                argument[:] = new_argument
            elif isinstance(argument, dict | set):
                argument.clear()
                argument.update(new_argument)
        if error:
            raise error[0](error[1])
        return result

    def _decode(self, data: Any) -> Any:
        return self._constructors[data[0]](*map(self._decode, data[1:])) if isinstance(data, list) else data


class Proxy:
    """A reference to an object in the program's process."""

    def __init__(self, client: ProgramClient, object_id: int) -> None:
        vars(self).update(proxy_client=client, proxy_id=object_id)

    def __getattr__(self, name: str) -> Any:
        return self.proxy_client.apply(getattr, self, name)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, Proxy) and self.proxy_client.apply(isinstance, instance, self)


class RequestPickler(cloudpickle.Pickler):
    """Pickles the test's values, functions and classes by value, and proxies as their ids."""

    def persistent_id(self, value: Any) -> int | None:
        return value.proxy_id if isinstance(value, Proxy) else None


class RequestUnpickler(pickle.Unpickler):
    """Resolves the ids that `RequestPickler` wrote."""

    objects: dict[int, Any]

    def persistent_load(self, object_id: int) -> Any:
        return self.objects[object_id]


def _define_proxy_method(name: str, function: Callable[..., Any]) -> None:
    def forward_call(self: Proxy, *arguments: Any, **keywords: Any) -> Any:
        if name in PEER_OPERATORS and not isinstance(arguments[0], Proxy):
            return NotImplemented
        return self.proxy_client.apply(function, self, *arguments, **keywords)

    setattr(Proxy, f"__{name}__", forward_call)


def _create_exception_class(object_id: int, name: str, base: type | None) -> type:
    """Return the built-in exception class `name`, or else a new class of that name."""
    built_in = getattr(builtins, name, None)
    if isinstance(built_in, type) and issubclass(built_in, Exception):
        return built_in
    return type(name, (base if isinstance(base, type) and issubclass(base, Exception) else Exception,), {})


def _list_names(code: types.CodeType) -> set[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    nested_code = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*map(_list_names, nested_code))


def run_test(client: ProgramClient, program: str, test_source: str) -> None:
    """Run `program` in the child, and then the test here, with the program's definitions of the names that it uses."""
    test = compile(test_source, "test.py", "exec")
    namespace = Proxy(client, 0)
    client.apply(exec, program, namespace)
    names = {name for name in _list_names(test).intersection(client.apply(list, namespace)) if name[:2] != "__"}
    # The function under test may be named like a built-in. Otherwise the test's built-ins are not the program's.
    sys.modules["solution"] = solution = types.ModuleType("solution")
    for name in names - vars(builtins).keys() or names:
        setattr(solution, name, client.apply(operator.getitem, namespace, name))
    exec(test, vars(solution) | {"__name__": "test"})


def main() -> None:
    sys.set_int_max_str_digits(0)
    if ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("prctl(PR_SET_DUMPABLE) failed")
    test_connection, program_connection = Pipe()
    if os.fork() == 0:  # This precedes reading stdin, so that the child's memory does not contain the test.
        test_connection.close()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        with contextlib.suppress(BaseException):
            ProgramServer().serve(program_connection)
        os._exit(1)
    program_connection.close()
    for name in (*PEER_OPERATORS, *OTHER_OPERATORS):
        _define_proxy_method(name, getattr(operator, name))
    for function in FUNCTIONS:
        _define_proxy_method(function.__name__, function)
    try:
        run_test(ProgramClient(test_connection), *json.load(sys.stdin))
    except BaseException:  # This includes SystemExit, whose code could be 0.
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
