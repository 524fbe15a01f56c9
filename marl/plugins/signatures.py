"""Validates values against a function's signature: a workflow's options, or a model's arguments for a tool."""

import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PydanticUserError, ValidationInfo, create_model

from marl.errors import UserError


def _validate_role(role: str, info: ValidationInfo) -> str:
    """Raise `ValueError` if `role` is not in the validation context, which holds the configured roles."""
    if info.context is not None and role not in info.context:
        raise ValueError(f"{role} is not a role. Add it under `roles`, which has {', '.join(info.context)}")
    return role


Role = Annotated[str, AfterValidator(_validate_role)]
"""The type of a workflow option that names a role. An unknown role is rejected before the run starts."""


class Arguments(BaseModel):
    """The base class of the models that `build_arguments_model` returns."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    def to_kwargs(self) -> dict[str, Any]:
        """Return the validated values by parameter name."""
        return {str(field.alias): getattr(self, name) for name, field in type(self).model_fields.items()}


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function` without evaluating its annotations.

    From Python 3.14, an annotation can name a type that is imported only under `TYPE_CHECKING`.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)


def build_arguments_model(function: Callable[..., Any], skip: int = 0) -> type[Arguments]:
    """Return a pydantic model of the named parameters of `function`, without the first `skip` parameters."""
    try:
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())
        return _create_model(parameters[skip:])
    except (NameError, PydanticUserError) as error:
        function_name = getattr(function, "__name__", function)
        cause = str(error).partition(". ")[0]
        raise UserError(f"Annotate the parameters of {function_name} with JSON-compatible types: {cause}.") from None


def _create_model(parameters: list[inspect.Parameter]) -> type[Arguments]:
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        # The parameter's name is only an alias, because it could collide with an attribute of `BaseModel`.
        fields[f"argument{index}"] = (annotation, Field(default, alias=parameter.name))
    return create_model("Arguments", __base__=Arguments, **fields)
