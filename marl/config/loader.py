"""Build a validated `Config` from a recipe, a YAML file or a mapping, and `key=value` overrides."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from marl.config.credentials import validate_credentials
from marl.config.function_settings import replace_functions
from marl.config.paths import has_matching_file, resolve_relative_paths
from marl.config.schema import DEFAULT_WORKFLOW, Config
from marl.config.settings import map_strings
from marl.config.suggestions import suggest_setting
from marl.config.tools import expand_tool_shorthand
from marl.config.yaml_format import NumberText, parse_number_text, parse_yaml
from marl.errors import UserError, suggest_name
from marl.plugins.workflows import get_built_in_spec

Source = str | Path | Mapping[str, Any]
Overrides = str | Mapping[str, Any]

RECIPE_DIRECTORY = Path(__file__).parent.parent / "recipes"
MAX_BASE_DEPTH = 16
UNTYPED_PREFIXES = ("options.", "engine.args.", "chat.options.")
"""The schema gives no type for these keys, so their values are parsed as JSON or YAML."""
MIN_ROLE_SIMILARITY = 0.6
"""Lower than for other names, because a misspelled role that is not detected is accepted as a new role."""


def list_recipes() -> list[str]:
    """Return the names of the built-in recipes, sorted."""
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.yaml"))


def load_config(source: Source, overrides: Iterable[Overrides] = ()) -> Config:
    """Load `source`, apply `overrides` in order, and validate the result. Raise UserError if it is invalid.

    Each override is a `key=value` string or a mapping of dotted keys. A mapping as a value replaces the previous
    value, and is not merged with it. A function object may stand wherever an import path does.
    """
    settings = _read_source(source, MAX_BASE_DEPTH)
    source_roles = _list_custom_roles(settings)
    for override in overrides:
        assignments = [_parse_override(override)] if isinstance(override, str) else override.items()
        for key, value in assignments:
            _validate_role_name(key, source_roles, _list_custom_roles(settings))
            _assign_value(settings, key, _copy_value(value))
    settings = map_strings(replace_functions(settings), _convert_number_text)
    validate_credentials(settings)
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise UserError("\n".join(_format_error(details) for details in error.errors())) from None


def _list_custom_roles(settings: dict[str, Any]) -> list[str]:
    """Return the names under `roles`, or [] if the workflow has a fixed set of roles."""
    roles = settings.get("roles")
    workflow = str(settings.get("workflow", DEFAULT_WORKFLOW))
    if not isinstance(roles, dict) or get_built_in_spec(workflow).roles:
        return []
    return [str(name) for name in roles]


def _validate_role_name(key: str, source_roles: list[str], current_roles: list[str]) -> None:
    """Raise UserError if `key` is a setting of an unknown role whose name resembles one of `source_roles`.

    Otherwise the misspelling would add a role, with its own engine, and leave the intended role unchanged.
    """
    section, _, remainder = key.partition(".")
    role, _, setting_name = remainder.partition(".")
    if section != "roles" or not setting_name or not current_roles or role in current_roles:
        return
    if hint := suggest_name(role, source_roles, MIN_ROLE_SIMILARITY):
        raise UserError(f"There is no role {role}.{hint} To add a role, first set roles.{role}={{}}.")


def _read_source(source: Source, remaining_depth: int) -> dict[str, Any]:
    """Return the settings of `source` with dotted keys expanded, merged over those of its `base`."""
    settings = _copy_value(source) if isinstance(source, Mapping) else _read_file(str(source))
    for key in [key for key in settings if "." in str(key)]:
        _assign_value(settings, str(key), settings.pop(key))
    base = settings.pop("base", None)
    if base is None:
        return settings
    if remaining_depth == 0:
        raise UserError(f"`base: {base}` is part of a cycle, or of a chain of more than {MAX_BASE_DEPTH} files.")
    inherited = _read_source(str(base), remaining_depth - 1)
    _expand_tools(inherited)
    if "workflow" in settings and settings["workflow"] != inherited.get("workflow", DEFAULT_WORKFLOW):
        inherited.pop("options", None)  # They are the arguments of a different workflow.
    return _merge_settings(inherited, settings)


def _copy_value(value: Any) -> Any:
    """Return a deep copy of `value`, with each `Path` converted to a string.

    An override must modify neither the caller's mapping nor the other uses of a YAML alias.
    """
    if isinstance(value, Mapping):
        return {key: _copy_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy_value(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _expand_tools(settings: dict[str, Any]) -> None:
    """Expand the tool shorthand in place, so that further settings of such a tool can be assigned or merged."""
    if "tools" in settings:
        settings["tools"] = expand_tool_shorthand(settings["tools"])


def _convert_number_text(key: str, text: str) -> Any:
    """Convert a `NumberText` to a number if the schema gives `key` no type, and otherwise to a string."""
    if not isinstance(text, NumberText):
        return text
    return parse_number_text(text) if key.startswith(UNTYPED_PREFIXES) else str.__str__(text)


def _read_file(name: str) -> dict[str, Any]:
    """Parse a recipe or a YAML file. A relative path that matches a file in its directory is resolved to that file."""
    recipes = list_recipes()
    path = RECIPE_DIRECTORY / f"{name}.yaml" if name in recipes else Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} is neither a file nor a recipe. The recipes are {', '.join(recipes)}.")
    try:
        settings = _copy_value(parse_yaml(path.read_bytes()))
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{name} must contain a mapping of settings, as `key: value` lines.")
    if path.parent == Path():
        return settings
    base = settings.get("base")
    if isinstance(base, str) and base not in recipes and has_matching_file(path.parent, base):
        settings["base"] = str(path.parent / base)
    return resolve_relative_paths(settings, path.parent)


def _merge_settings(base: Any, changes: Any) -> Any:
    """Merge two mappings recursively. Any other value in `changes` replaces the value in `base`."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merge_settings(base.get(key), value) for key, value in changes.items()}


def _parse_override(override: str) -> tuple[str, Any]:
    """Split `key=value`, and parse the value unless the schema will convert it."""
    key, separator, text = override.partition("=")
    if not separator:
        raise UserError(f"An override must have the form key=value, not {override!r}.")
    # A typed setting receives the raw text, so that run.dir=007 is not the directory 7.
    if not (key.startswith(UNTYPED_PREFIXES) or text.startswith(("[", "{")) or text == "null"):
        return key, text
    with contextlib.suppress(ValueError):
        return key, json.loads(text)  # YAML rejects tabs and misreads surrogate pairs.
    try:
        return key, parse_yaml(text)
    except yaml.YAMLError:  # The message omits the text, which may be a secret.
        raise UserError(f"The value of {key} is not valid YAML. Check its brackets, quotes and keys.") from None


def _assign_value(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key` in `settings`, creating the sections that are missing."""
    _expand_tools(settings)
    *section_names, name = key.split(".")
    section = settings
    for section_name in section_names:
        if section.get(section_name) is None:
            section[section_name] = {}
        section = section[section_name]
        if not isinstance(section, dict):
            raise UserError(f"Unknown setting {key}: {section_name} is a value, not a section.{suggest_setting(key)}")
    section[name] = value


def _format_error(details: Any) -> str:
    """Format one of pydantic's validation errors as a one-line message."""
    key = ".".join(str(part) for part in details["loc"])
    if details["type"] == "extra_forbidden":
        # Pydantic reports only the first unknown component of a key. The others are nested in the value.
        value = details["input"]
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key += f".{name}"
        return f"Unknown setting {key}.{suggest_setting(key)}"
    if details["type"] == "missing":
        return f"The setting {key} is required."
    if details["type"] == "value_error":
        location = f" in {key}" if key else ""
        return f"Bad settings{location}: {details['ctx']['error']}."
    reason = details["msg"][0].lower() + details["msg"][1:]
    return f"Bad value {details['input']!r} for {key}: {reason}."
