"""Splits a reply into reasoning, content and tool calls, with transformers' response parser."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from marl.inference.messages import parse_tool_call
from marl.inference.reply_syntax import THINK_TAGS, CallSyntax, ReasoningSyntax
from marl.records import ParsedToolCall, ToolSpec
from marl.text.stop_strings import truncate_at_stop_string

MIN_CHUNK_CHARACTERS = 1024
MALFORMED_CALL = ParsedToolCall("", is_malformed=True)
DECODING_ERRORS = (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError)
"""What decoding an invalid call can raise. `ast.parse` reports deep nesting as `MemoryError`."""


class ParsedReply(NamedTuple):
    """The fields of a `Turn` that are derived from its tokens."""

    text: str
    reasoning: str
    content: str
    tool_calls: tuple[ParsedToolCall, ...] = ()


class Region(NamedTuple):
    """A delimited part of a reply."""

    field: str
    text: str
    value: Any
    is_closed: bool
    """False if the reply ended before the region's closing delimiter."""


class ReplyParser:
    """Parses the replies of one model. The first of `reasoning_syntaxes` is the model's own."""

    def __init__(self, reasoning_syntaxes: Sequence[ReasoningSyntax], call_syntax: CallSyntax) -> None:
        self.reasoning_syntaxes = tuple(reasoning_syntaxes)
        self.syntax = self.reasoning_syntaxes[0]
        self.call_syntax = call_syntax
        self.delimiters = tuple(text for syntax in reasoning_syntaxes for text in (syntax.open, syntax.close))
        openings = (*(syntax.open for syntax in reasoning_syntaxes), self.syntax.content_open)
        self.open_delimiters = tuple(filter(None, openings))
        self._delimiter_pattern = re.compile("|".join(map(re.escape, self.delimiters)))
        own_tags = () if self.syntax.has_channels else self.delimiters
        self.reasoning_tags = (THINK_TAGS.open, THINK_TAGS.close, *own_tags)
        """The delimiters that a prompt may mention. Those of channels also delimit turns."""
        spans = (rf"{re.escape(syntax.open)}.*?(?:({re.escape(syntax.close)})\s*|\Z)" for syntax in reasoning_syntaxes)
        self._reasoning_pattern = re.compile("|".join(spans), re.DOTALL)

    def find_open_delimiter(self, prompt: str) -> str:
        """Return the opening delimiter, of reasoning or of content, that `prompt` ends with, or ""."""
        prompt = prompt.rstrip()
        return next(filter(prompt.endswith, self.open_delimiters), "")

    def append_prefill(self, prompt: str, prefill: str) -> str:
        """Return `prompt` followed by `prefill` as the start of the content, unless it has a reasoning delimiter."""
        opened = self.find_open_delimiter(prompt)
        if self._delimiter_pattern.search(prefill):
            return prompt + (prefill.removeprefix(opened).lstrip("\n") if opened else prefill)
        if opened == self.syntax.content_open:
            return prompt + prefill
        if opened:
            close = next(syntax.close for syntax in self.reasoning_syntaxes if syntax.open == opened)
            prompt += f"\n{close}\n\n" if prompt.endswith("\n") else close
        return prompt + self.syntax.content_open + prefill

    def build_reply_prefix(self, prompt_end: str, prefill: str) -> str:
        """Return the part of the reply that is already in the prompt, which ends with `prompt_end` and `prefill`."""
        if not prefill:
            return self.find_open_delimiter(prompt_end)
        if self._delimiter_pattern.search(prefill):
            return prefill
        return self.syntax.content_open + prefill

    def infer_prefix(self, text: str) -> str:
        """Return the delimiter that an unseen prompt must have ended with, if `text` closes reasoning unopened."""
        for syntax in self.reasoning_syntaxes:
            before_close, has_close, _ = text.partition(syntax.close)
            if has_close and not syntax.has_channels and syntax.open not in before_close:
                return syntax.open
        return ""

    def find_unclosed_reasoning(self, text: str) -> ReasoningSyntax | None:
        """Return the syntax of the reasoning that `text` ends in, or None if it ends outside reasoning."""
        for match in self._reasoning_pattern.finditer(text):
            if match.lastindex is None:
                return next(syntax for syntax in self.reasoning_syntaxes if match[0].startswith(syntax.open))
        return None

    def truncate_at_stop_string(self, text: str, prefix: str, stop: Sequence[str]) -> str:
        """Return `text`, which follows `prefix`, up to its first stop string outside reasoning.

        A stop string that contains a reasoning delimiter, such as `</think>`, applies everywhere.
        """
        if not any(map(text.__contains__, stop)):
            return text
        text = truncate_at_stop_string(text, filter(self._delimiter_pattern.search, stop))
        masked = self._reasoning_pattern.sub(lambda match: "\0" * len(match[0]), prefix + text)
        return text[: len(truncate_at_stop_string(masked[len(prefix) :], stop))]

    def parse(
        self, text: str, prefix: str = "", tools: tuple[ToolSpec, ...] = (), is_truncated: bool = False
    ) -> ParsedReply:
        """Parse the reply `text`, which follows `prefix`. Tool calls are recognized only if there are `tools`."""
        reply = prefix + text
        has_delimiter = self._delimiter_pattern.search(reply)
        has_call = tools and self._templates[True].fields["tool_calls"].open_re.search(reply)
        if not (has_delimiter or has_call or self.syntax.has_channels):
            return ParsedReply(text, "", text)
        try:
            regions = self._split_reply(reply, tools)
        except DECODING_ERRORS:
            return ParsedReply(text, "", "", (MALFORMED_CALL,))
        if not regions and not has_delimiter:  # The model ignored its channels.
            return ParsedReply(text, "", text)
        reasoning = "\n".join(region.value for region in regions if region.field.startswith("reasoning")).strip()
        content = "".join(region.text for region in regions if region.field == "content")
        call_regions = (region for region in regions if region.field == "tool_calls")
        tool_calls = tuple(call for region in call_regions for call in self._parse_calls(region, tools, is_truncated))
        if prefix and prefix not in self.delimiters:
            content = content.removeprefix(self.parse(prefix, "", tools).content)
        return ParsedReply(text, reasoning, content.strip() if tool_calls else content, tool_calls)

    def _split_reply(self, reply: str, tools: tuple[ToolSpec, ...]) -> list[Region]:
        """Return the regions of `reply`. If its content closes reasoning that was never opened, that began at 0."""
        regions = self._find_regions(reply, tools)
        for region in regions:
            if region.field.startswith("reasoning"):
                break
            if region.field == "content" and (prefix := self.infer_prefix(region.text)):
                return self._find_regions(prefix + reply, tools)
        return regions

    def _find_regions(self, reply: str, tools: tuple[ToolSpec, ...]) -> list[Region]:
        from transformers.utils.chat_parsing import ResponseParser

        template = self._templates[bool(tools)]
        parser = ResponseParser(template, prefix="", tools=_get_tool_schemas(tools))
        events = [(event, False) for chunk in _split_before_regions(reply, template) for event in parser.feed(chunk)]
        events += [(event, True) for event in parser.finalize()[1]]
        regions = []
        text = ""
        for event, is_final in events:
            if event["type"] == "region_chunk":
                text += event["text"]
            elif event["type"] == "region_close":
                # `finalize` closes an unclosed region, and also one whose closing delimiter ends the reply.
                regions.append(Region(event["field"], text, event["value"], not (is_final and reply.endswith(text))))
                text = ""
        return regions

    def _parse_calls(self, region: Region, tools: tuple[ToolSpec, ...], is_truncated: bool) -> list[ParsedToolCall]:
        """Return the calls in `region`, or one malformed call."""
        if is_truncated and not region.is_closed:
            return [MALFORMED_CALL]
        values = region.value if isinstance(region.value, list) else [region.value]
        if self.call_syntax.decode:
            try:
                values = self.call_syntax.decode(region.value)
            except DECODING_ERRORS:
                return [MALFORMED_CALL]
        calls = list(map(parse_tool_call, values)) or [MALFORMED_CALL]
        argument_pattern = self.call_syntax.argument_pattern
        if not argument_pattern:
            return calls
        # The parser skips text between argument tags, which would silently drop an argument whose tag is broken.
        if argument_pattern.sub("", region.text).strip():
            return [ParsedToolCall(calls[0].name, is_malformed=True)]
        _convert_containers(calls[0], tools)
        return calls

    @functools.cached_property
    def _templates(self) -> dict[bool, Any]:
        """The response templates without and with tool calls. Loading them imports transformers."""
        return {has_tools: self._load_template(has_tools) for has_tools in (False, True)}

    def _load_template(self, has_tools: bool) -> Any:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        fields: dict[str, Any] = {"content": {}}
        if self.syntax.has_channels:
            open_pattern = self.syntax.content_open_pattern or re.escape(self.syntax.content_open)
            fields["content"] = {"open_pattern": open_pattern, "close": self.syntax.content_close}
        for index, syntax in enumerate(self.reasoning_syntaxes):
            fields[f"reasoning{index}"] = {"open": syntax.open, "close_pattern": rf"{re.escape(syntax.close)}\s*"}
        if has_tools:
            fields["tool_calls"] = self.call_syntax.field
        # The anchor is required, but unused: `build_reply_prefix` finds the start of the reply.
        return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


def _split_before_regions(reply: str, template: Any) -> Iterator[str]:
    """Yield `reply` in pieces that end before an opening delimiter, and so never inside one.

    After each delimiter the parser searches all of its input, which takes quadratic time if a long reply repeats one.
    """
    patterns = (field.open_re for field in template.fields.values() if field.open_re)
    chunk_start = delimiter_end = 0
    for start, end in sorted(match.span() for pattern in patterns for match in pattern.finditer(reply)):
        if start >= max(delimiter_end, chunk_start + MIN_CHUNK_CHARACTERS):
            yield reply[chunk_start:start]
            chunk_start = start
        delimiter_end = max(delimiter_end, end)
    yield reply[chunk_start:]


@functools.lru_cache(256)
def _get_tool_schemas(tools: tuple[ToolSpec, ...]) -> list[dict[str, Any]]:
    """Return the schemas by which the parser converts arguments that a syntax writes as plain text."""
    return [tool.schema()["function"] for tool in tools]


@functools.lru_cache(256)
def _find_container_parameters(tools: tuple[ToolSpec, ...]) -> list[tuple[str, str]]:
    """Return the names of the tool and of the parameter, for each parameter that takes an object or an array."""
    return [
        (function["name"], name)
        for function in _get_tool_schemas(tools)
        for name, schema in function["parameters"].get("properties", {}).items()
        if re.search(r'"\$ref"|"type": "(object|array)"', json.dumps(schema))
    ]


def _convert_containers(call: ParsedToolCall, tools: tuple[ToolSpec, ...]) -> None:
    """Decode the objects and arrays that the parser left as text: Python literals, and those of a `$ref` schema."""
    for tool_name, name in _find_container_parameters(tools):
        text = call.arguments.get(name)
        if tool_name != call.name or not isinstance(text, str) or not text.startswith(("{", "[")):
            continue
        for decode in (json.loads, ast.literal_eval):
            with contextlib.suppress(*DECODING_ERRORS):
                call.arguments[name] = json.loads(json.dumps(decode(text)))
                break
