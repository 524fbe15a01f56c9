"""Descriptions of tools for a model, from functions and from OpenAI-style dicts."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from marl.errors import UserError
from marl.plugins.signatures import build_arguments_model
from marl.records import ToolSpec

ToolDefinition = ToolSpec | Mapping[str, Any] | Callable[..., Any]


def build_tool_spec(name: str, function: Callable[..., Any]) -> ToolSpec:
    """Describe `function` to a model, using its docstring and a JSON Schema of its signature."""
    parameters = build_arguments_model(function).model_json_schema()
    for schema in (parameters, *parameters["properties"].values()):
        schema.pop("title", None)
    del parameters["additionalProperties"]
    return ToolSpec(name, inspect.getdoc(function) or "", json.dumps(parameters))


def parse_tools(tools: ToolDefinition | Iterable[ToolDefinition]) -> tuple[ToolSpec, ...]:
    """Return the spec of each of `tools`, or raise `UserError`."""
    if isinstance(tools, (str, Mapping)) or not isinstance(tools, Iterable):
        tools = [tools]
    specs = tuple(map(_parse_tool, tools))
    names = [spec.name for spec in specs]
    if len(set(names)) < len(names):
        raise UserError(f"Several tools have the name {max(names, key=names.count)}. Give each a different name.")
    return specs


def _parse_tool(tool: object) -> ToolSpec:
    if isinstance(tool, ToolSpec):
        return tool
    if isinstance(tool, Mapping):
        return _parse_tool_dict(tool)
    if callable(tool) and hasattr(tool, "__name__"):
        return _describe_function(tool)
    raise UserError(
        "The `tools` of team.agent must be items of team.tools, named functions or OpenAI-style dicts, "
        f"not {type(tool).__name__}."
    )


def _parse_tool_dict(tool: Mapping[str, Any]) -> ToolSpec:
    """Convert a tool of the Chat Completions API, or its `function` alone, as the Responses API and MCP have it."""
    function = tool.get("function", tool)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f'A tool needs a name, as in {{"type": "function", "function": {{"name": ...}}}}: {tool!r:.80}')
    parameters = function.get("parameters") or function.get("input_schema") or function.get("inputSchema") or {}
    try:
        # The keys keep their order, because it is part of the prompt.
        schema = json.dumps({**parameters, "type": "object", "properties": {}} | parameters)
    except (TypeError, ValueError):
        raise UserError(f"The parameters of the tool {function['name']} must be a JSON Schema object.") from None
    return ToolSpec(function["name"], function.get("description") or "", schema)


@functools.lru_cache(256)
def _describe_function(function: Any) -> ToolSpec:
    """Cache `build_tool_spec`, which takes about a millisecond, because a workflow creates agents in every episode."""
    return build_tool_spec(function.__name__, function)
