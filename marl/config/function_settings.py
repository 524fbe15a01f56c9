"""Replace the function objects in unvalidated settings by import paths."""

import sys
from typing import Any

from marl.config.function_objects import make_import_path
from marl.errors import UserError

PASSED_THROUGH_KEYS = ("options", "engine.args", "chat.options")
"""Their values are arguments of other code, which expects them unchanged."""
MAIN_MODULE_PREFIX = "__main__:"


def replace_functions(value: Any, key: str = "") -> Any:
    """Return `value`, the settings under the dotted `key`, with an import path for each function and `__main__:name`.

    `reward` may be a list of rewards, each with weight 1.
    """
    if key in PASSED_THROUGH_KEYS:
        return value
    if key == "reward" and isinstance(value, list):
        value = dict.fromkeys(value, 1.0) if all(callable(item) or isinstance(item, str) for item in value) else value
    if isinstance(value, dict):
        prefix = f"{key}." if key else ""
        return {
            _replace_function(name, key): replace_functions(item, f"{prefix}{name}") for name, item in value.items()
        }
    return _replace_function(value, key)


def _replace_function(value: Any, key: str) -> Any:
    if isinstance(value, str) and value.startswith(MAIN_MODULE_PREFIX):
        name = value.removeprefix(MAIN_MODULE_PREFIX)
        value = getattr(sys.modules["__main__"], name, None)
        if not callable(value):
            raise UserError(f"{key}: __main__ does not define a function {name}.")
    return make_import_path(value, key) if callable(value) else value
