"""Metadata that a setting declares with `Annotated`.

    episodes: Annotated[int, Affects.RUN, Trl("num_generations")] = 8

Every setting declares exactly one `Affects`. A setting that holds paths also declares its `PathKind`.
"""

import enum
from dataclasses import dataclass
from typing import ClassVar


class Affects(enum.Flag):
    """The fingerprints that include a setting. Changing this for an existing setting renames default directories."""

    NEITHER = 0
    RUN = enum.auto()
    """The run fingerprint: the setting cannot change when a run resumes, unless it is an `OptimizerSetting`."""
    PREDICTIONS = enum.auto()
    """The evaluation fingerprint: stored predictions are not reused after the setting changes."""
    BOTH = RUN | PREDICTIONS


class OptimizerSetting:
    """Marks a setting with `Affects.RUN` that names a default run directory, but may change when the run resumes."""


class PathKind(enum.Enum):
    """What a path in the settings refers to.

    Settings declare `MODEL` and `DATA`. Import paths are recognized by their syntax instead, because they also occur
    in untyped settings such as `options`, and as the keys of `reward`.
    """

    MODEL = enum.auto()
    """The directory of a model or an adapter, or a model name on the Hugging Face Hub."""
    DATA = enum.auto()
    """A file, a directory, a glob, a URL or the name of a synthetic dataset."""
    FILE_IMPORT = enum.auto()
    """`file.py:name`."""
    MODULE_IMPORT = enum.auto()
    """`package.module:name`."""


@dataclass(frozen=True)
class ExternalName:
    """The name of a setting elsewhere. It is suggested when a user writes it, and is never accepted as a key."""

    library: ClassVar[str | None] = None

    name: str
    difference: str = ""
    """How the external setting differs from ours, as a clause that follows its name: "counts completions"."""


class Trl(ExternalName):
    """A parameter of TRL's `GRPOConfig`, `GRPOTrainer` or `ModelConfig`."""

    library = "TRL"


class Verl(ExternalName):
    """A full key of verl's `ppo_trainer.yaml`."""

    library = "verl"


class Synonym(ExternalName):
    """A common term for the setting, which the reference does not list."""
