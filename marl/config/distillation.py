"""Settings for on-policy distillation."""

from typing import Annotated

from pydantic import Field

from marl.config.base import BaseConfig
from marl.config.metadata import Affects, PathKind, Synonym


class DistillConfig(BaseConfig):
    teacher: Annotated[str | dict[str, str] | None, Affects.RUN, PathKind.MODEL, Synonym("teacher_model")] = None
    """The frozen teacher of on-policy distillation: one model for all trained roles, or a mapping from roles to models.
    It must have the student's tokenizer. With `credit.method=distill` it is the only signal, and with any other method
    its advantage is added to the reward's."""
    weight: Annotated[float, Affects.RUN] = Field(default=1, gt=0)
    """The coefficient of the teacher's advantage, which is each token's log-ratio of the teacher to the student."""
