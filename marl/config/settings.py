"""Enumerate the settings of the schema, and look up their metadata by key."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from marl.config.metadata import Affects, ExternalName, OptimizerSetting, PathKind
from marl.config.schema import Config

WILDCARD = "*"


class Setting(NamedTuple):
    """A leaf field of the schema."""

    key: str
    """The dotted key, with `*` for the name of a role, a policy, a pool or a tool."""
    field: FieldInfo

    @property
    def affects(self) -> Affects:
        """The fingerprints that include the setting. There is no default, so that none is misclassified silently."""
        declared = self._get_metadata(Affects)
        if len(declared) != 1:
            raise TypeError(f"The setting {self.key} must be annotated with exactly one `Affects`, not {declared}.")
        return declared[0]

    @property
    def is_optimizer_setting(self) -> bool:
        return bool(self._get_metadata(OptimizerSetting))

    @property
    def path_kind(self) -> PathKind | None:
        return next(iter(self._get_metadata(PathKind)), None)

    @property
    def accepts_mapping(self) -> bool:
        """Whether the value may be a mapping with arbitrary keys."""
        return _includes_dict(self.field.annotation)

    @property
    def external_names(self) -> list[ExternalName]:
        return self._get_metadata(ExternalName)

    def _get_metadata[T](self, metadata_type: type[T]) -> list[T]:
        return [item for item in self.field.metadata if isinstance(item, metadata_type)]


def iter_settings(model: type[BaseModel] = Config, prefix: str = "") -> Iterator[Setting]:
    """Yield every setting of `model` and of its nested sections, in declaration order."""
    for name, field in model.model_fields.items():
        annotation: Any = field.annotation
        value_type = (get_args(annotation) or [annotation])[-1]
        if not (isinstance(value_type, type) and issubclass(value_type, BaseModel)):
            yield Setting(prefix + name, field)
        elif value_type is annotation:
            yield from iter_settings(value_type, f"{prefix}{name}.")
        else:
            yield from iter_settings(value_type, f"{prefix}{name}.{WILDCARD}.")


def find_setting(key: str) -> Setting | None:
    """Return the setting that a dotted key names or lies inside, such as `engine.args` for `engine.args.seed`."""
    settings_by_key = _index_settings()
    parts = key.split(".")
    for pattern_parts in (parts[:1], parts[:2], [parts[0], WILDCARD, *parts[2:3]]):
        if setting := settings_by_key.get(".".join(pattern_parts)):
            return setting
    return None


@functools.cache
def _index_settings() -> dict[str, Setting]:
    return {setting.key: setting for setting in iter_settings()}


def _includes_dict(annotation: Any) -> bool:
    return get_origin(annotation) is dict or any(_includes_dict(argument) for argument in get_args(annotation))


def map_strings(value: Any, transform: Callable[[str, str], Any], key: str = "") -> Any:
    """Return a copy of `value`, which is at the dotted `key`, with each string replaced by `transform(key, text)`."""
    if isinstance(value, Mapping):
        prefix = f"{key}." if key else ""
        return {name: map_strings(item, transform, f"{prefix}{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, transform, key) for item in value]
    return transform(key, value) if isinstance(value, str) else value
