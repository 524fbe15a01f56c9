"""The base class of every config section."""

from pydantic import BaseModel, ConfigDict


class BaseConfig(BaseModel):
    """A config section that rejects unknown keys, and uses each field's docstring as its description."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )
