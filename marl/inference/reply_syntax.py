"""How model families delimit reasoning and tool calls, as fields of transformers' response templates."""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ReasoningSyntax:
    """The delimiters of a reply's reasoning and, in a format with channels, of its content."""

    open: str
    close: str
    content_open: str = ""
    content_close: str = ""
    content_open_pattern: str = ""
    """Matches every header that starts content, if `content_open` is not the only one."""

    @property
    def has_channels(self) -> bool:
        return bool(self.content_open)


@dataclass(frozen=True)
class CallSyntax:
    """The syntax of tool calls."""

    name: str
    field: dict[str, Any]
    """The `tool_calls` field of a response template."""
    decode: Callable[[str], list[Any]] | None = None
    """Converts the text of a field that is not parsed further to calls. It raises `ValueError` for invalid text."""
    turn_end: str = ""
    """The token that ends a reply with calls, if it is not the one that ends other replies."""
    argument_pattern: re.Pattern[str] | None = None
    """Matches one argument, in a syntax whose arguments are tags."""


def decode_json_calls(text: str) -> list[Any]:
    """Return the calls at the start of `text`: a JSON array, or JSON objects with or without separators."""
    calls: list[Any] = []
    end = 0
    while separator := _JSON_START_PATTERN.match(text, end):
        value, end = _JSON_DECODER.raw_decode(text, separator.end())
        calls.extend(value if isinstance(value, list) else [value])
    return calls


def decode_python_calls(text: str) -> list[Any]:
    """Return the calls in `text`: Python calls with literal keyword arguments, in a list or one per line.

    transformers has this parser only from a later release than the oldest that marl supports.
    """
    calls = []
    for statement in _JsonConstants().visit(ast.parse(text)).body:
        expression = getattr(statement, "value", None)
        for call in expression.elts if isinstance(expression, ast.List) else [expression]:
            if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("expected a call with only keyword arguments")
            arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
            calls.append({"name": ast.unparse(call.func), "arguments": json.dumps(arguments)})
    return calls


class _JsonConstants(ast.NodeTransformer):
    """Replaces the names `true`, `false` and `null` with their values."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


# strict=False, because models write literal newlines in strings that contain code.
_JSON_DECODER = json.JSONDecoder(strict=False)
_JSON_START_PATTERN = re.compile(r"[\s,;]*(?=[\[{])")
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_NAME = r"(?P<name>[\w.-]*)"
"""It can be empty, so that a call without a name is reported as malformed instead of being taken for content."""


def _build_named_field(open_pattern: str, close_pattern: str, **options: Any) -> dict[str, Any]:
    """Return a field for calls whose header holds the name. By default the body is their arguments in JSON."""
    return {"open_pattern": open_pattern, "close_pattern": close_pattern, "transform": _NAMED_CALL, **options}


def _build_xml_syntax(
    name: str, open_pattern: str, close_pattern: str, key_pattern: str, value_end: str, turn_end: str = ""
) -> CallSyntax:
    """Return the syntax of calls whose arguments are tags: `key_pattern`, the value, and `value_end`."""
    # A value stops at the next key, so that a reply that repeats an unclosed tag takes linear time.
    next_key = key_pattern.partition("(?P<key>")[0]
    tag_pattern = rf"{key_pattern}(?P<value>(?:(?!{next_key}).)*?){value_end}"
    field = _build_named_field(
        open_pattern, close_pattern, content="xml-inline", content_args={"tag_pattern": tag_pattern}
    )
    return CallSyntax(name, field, turn_end=turn_end, argument_pattern=re.compile(tag_pattern, re.DOTALL))


_TOOL_CALL_CLOSE = r"</tool_call>|(?=<tool_call>)"
_BARE_JSON_CALL = r'(?=\{\s*(?:"type":\s*"function",\s*)?"name"\s*:\s*"[^"]*"\s*,\s*"(?:arguments|parameters)"\s*:)'
_DEEPSEEK_OPEN = "(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>"
_DEEPSEEK_CLOSE = r"<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?"

JSON_CALL_EXAMPLE = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
JSON_CALLS = CallSyntax(
    "JSON",  # Qwen2.5, Qwen3 and Hermes with the tags, and Llama 3 without them.
    {"open_pattern": rf"<tool_call>|<\|python_tag\|>|{_BARE_JSON_CALL}", "close_pattern": _TOOL_CALL_CLOSE},
    decode_json_calls,
)
CALL_SYNTAXES = (
    JSON_CALLS,
    _build_xml_syntax(
        "Qwen XML",
        rf"<tool_call>\s*(?:<function=)?{_NAME}>?",
        rf"(?:</function>\s*)?(?:{_TOOL_CALL_CLOSE})|</function>\s*\Z",
        r"<parameter=(?P<key>[^<>\n]+)>\n?",
        r"\n?</parameter>",
    ),
    _build_xml_syntax(
        "GLM XML",
        rf"<tool_call>\s*{_NAME}",
        _TOOL_CALL_CLOSE,
        r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
        "</arg_value>",
        turn_end="<|observation|>",
    ),
    CallSyntax(
        "Gemma 4",
        _build_named_field(
            rf"<\|tool_call>(?:call:)?{_NAME}",
            r"<tool_call\|>|(?=<\|tool_call>)",
            content="json",
            content_args={"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True, "allow_non_json": True},
        ),
        turn_end="<|tool_response>",
    ),
    CallSyntax(
        "Harmony",
        _build_named_field(rf"to=(?:functions\.)?{_NAME}[^{{\n]{{0,80}}?<\|message\|>", r"<\|(?:call|end)\|>"),
        turn_end="<|call|>",
    ),
    CallSyntax(
        "LFM",
        {"open_pattern": r"<\|tool_call_start\|>", "close_pattern": r"<\|tool_call_end\|>"},
        decode_python_calls,
    ),
    CallSyntax("OLMo", {"open_pattern": "<function_calls>", "close_pattern": "</function_calls>"}, decode_python_calls),
    CallSyntax(
        "Mistral JSON", {"open_pattern": r"\[TOOL_CALLS\]", "close_pattern": r"(?=\[TOOL_CALLS\])"}, decode_json_calls
    ),
    CallSyntax("Mistral", _build_named_field(rf"\[TOOL_CALLS\]{_NAME}(?:\[ARGS\])?", r"(?=\[TOOL_CALLS\])")),
    CallSyntax(
        "DeepSeek V3",
        _build_named_field(
            rf"{_DEEPSEEK_OPEN}(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\s*```json)?",
            rf"(?:```)?{_DEEPSEEK_CLOSE}",
        ),
    ),
    _build_xml_syntax(
        "DeepSeek DSML",
        rf'(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke (?:name=")?{_NAME}"?>?',
        r"</｜DSML｜ ?invoke>\s*(?:</｜DSML｜ ?\w*calls>)?",
        r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="\w+">',
        "</｜DSML｜ ?parameter>",
    ),
    _build_xml_syntax(
        "MiniCPM XML",
        rf'<function name="{_NAME}"?>?',
        "</function>",
        r'<param name="(?P<key>[^"]+)">(?:<!\[CDATA\[)?',
        r"(?:\]\]>)?</param>",
    ),
    _build_xml_syntax(
        "Muse XML",
        rf'<atem:invoke (?:name=")?{_NAME}"?>?',
        "</atem:invoke>",
        r'<atem:parameter name="(?P<key>[^"]+)">',
        "</atem:parameter>",
    ),
    CallSyntax(
        "Inkling",
        {"open_pattern": r"<\|content_invoke_tool_json\|>", "close_pattern": r"<\|end_message\|>"},
        decode_json_calls,
    ),
)
"""A model uses the first of these that parses the calls that its chat template renders."""

THINK_TAGS = ReasoningSyntax("<think>", "</think>")
BRACKETED_THINK_TAGS = ReasoningSyntax("[THINK]", "[/THINK]")
REASONING_SYNTAXES = (
    ReasoningSyntax(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        content_open="<|channel|>final<|message|>",
        content_close="<|end|>",
        content_open_pattern=r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
    ),
    ReasoningSyntax(" to=self<|message|>", "<|eom|>", " to=user<|message|>", "<|eom|>"),
    ReasoningSyntax("<|content_thinking|>", "<|end_message|>", "<|content_text|>", "<|end_message|>"),
    ReasoningSyntax("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ReasoningSyntax("<|channel>thought", "<channel|>"),
)
"""The delimiters that are not a pair of tags, and so cannot be read from a chat template."""
