"""Finds out what a chat template supports, by rendering small conversations with it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marl.inference.messages import REASONING_KEYS
from marl.inference.reply_parser import ReplyParser
from marl.inference.reply_syntax import (
    CALL_SYNTAXES,
    JSON_CALL_EXAMPLE,
    JSON_CALLS,
    REASONING_SYNTAXES,
    THINK_TAGS,
    CallSyntax,
    ReasoningSyntax,
)
from marl.records import ParsedToolCall, ToolSpec

# Placeholders, which can be located in a rendered template.
QUESTION = "MARL0QUESTION0MARK"
REASONING = "MARL0REASONING0MARK"
CONTENT = "MARL0REPLY0MARK"
RESULT = "MARL0RESULT0MARK"
DESCRIPTION = "MARL0DESCRIPTION0MARK"

USER_MESSAGE = {"role": "user", "content": QUESTION}
ASSISTANT_MESSAGE = {"role": "assistant", "content": CONTENT}
PROBE_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
PROBE_TOOL = ToolSpec("probe", DESCRIPTION, json.dumps(PROBE_PARAMETERS | {"required": ["key"]}))
TAG_PATTERN = re.compile(r"<[^<>\s]{2,40}>|\[/?[A-Z_]{2,40}\]")
REASONING_TAG_PATTERN = re.compile(r"([<\[])/?((?:\w+:)?(?:think|thinking|thoughts?|reasoning))([>\]])", re.IGNORECASE)
LAST_DELIMITER_PATTERN = re.compile(r"(?:<[^<>]*>|\[[^\[\]]*\]|[^\s>\]]+)\Z")

Render = Callable[[list[dict[str, Any]], Sequence[ToolSpec], bool], str]
"""Applies a chat template to messages and tools, with or without the generation prompt."""


@dataclass(frozen=True)
class ToolFeatures:
    """How a chat template renders tools, calls and results."""

    syntax: CallSyntax | None = None
    """The model's own syntax for calls, if it has one that can be parsed."""
    renders_tools: bool = False
    renders_calls: bool = False
    needs_text_arguments: bool = False
    """Whether a call's arguments must be passed as JSON text."""
    has_parallel_calls: bool = True
    call_example: str = JSON_CALL_EXAMPLE


class TemplateFeatures:
    """What a chat template supports.

    Args:
        source: The template's source, which is searched for known delimiters.
        end_tokens: The text of the model's EOS tokens.
        response_template: The response template that the tokenizer ships, if any.
    """

    def __init__(
        self, render: Render, source: str, end_tokens: Sequence[str], response_template: Mapping[str, Any] | None
    ) -> None:
        self._render = render
        question = self._try_render([USER_MESSAGE])
        dialogue = self._try_render([USER_MESSAGE, ASSISTANT_MESSAGE, USER_MESSAGE])
        self.renders_text = dialogue.count(QUESTION) >= 2 and CONTENT in dialogue
        self.has_system_role = CONTENT in self._try_render([{"role": "system", "content": CONTENT}, USER_MESSAGE])
        self.generation_prompt = question.rpartition(QUESTION)[2]
        """The text between the last user message and the reply."""
        reasoning_message = ASSISTANT_MESSAGE | dict.fromkeys(REASONING_KEYS, REASONING)
        final_reply = self._try_render([USER_MESSAGE, reasoning_message], has_generation_prompt=False)
        reasoning_syntaxes = _find_reasoning_syntaxes(source + final_reply, final_reply.rpartition(QUESTION)[2])

        turn_separator = dialogue.partition(CONTENT)[2].partition(QUESTION)[0]
        self.turn_ends = _find_turn_ends(final_reply.partition(CONTENT)[2], turn_separator, reasoning_syntaxes[0])
        """The tags with which the template ends a reply."""
        self.turn_tags = frozenset(TAG_PATTERN.findall(turn_separator + self.generation_prompt))
        """The tags that the template puts between messages."""
        self._known_ends = (*self.turn_ends, *end_tokens)
        self.tools = self._find_tool_features(reasoning_syntaxes, response_template)
        self.parser = ReplyParser(reasoning_syntaxes, self.tools.syntax or JSON_CALLS)
        if self.parser.call_syntax.turn_end in source:
            self.turn_ends = tuple(filter(None, (*self.turn_ends, self.parser.call_syntax.turn_end)))
        self.turn_end_pattern = compile_alternatives((*self.turn_ends, *end_tokens))

        exchange = [USER_MESSAGE, ASSISTANT_MESSAGE, {"role": "tool", "content": RESULT}]
        if self.tools.renders_calls:
            exchange = _build_probe_exchange(self.tools.needs_text_arguments, call_count=1)
        self.has_tool_role = RESULT in self._try_render(exchange)
        self.allows_user_after_tool = RESULT in self._try_render([*exchange, USER_MESSAGE])
        self.allows_consecutive_users = bool(self._try_render([USER_MESSAGE, USER_MESSAGE]))
        del self._render  # It is a bound method, which would be pickled with its object.

    def _try_render(
        self, messages: list[dict[str, Any]], tools: Sequence[ToolSpec] = (), has_generation_prompt: bool = True
    ) -> str:
        """Return the rendered conversation, or "" if the template rejects it."""
        try:
            return self._render(messages, tools, has_generation_prompt)
        except Exception:  # A template is a program, and can fail with any error.
            return ""

    def _find_tool_features(
        self, reasoning_syntaxes: Sequence[ReasoningSyntax], response_template: Mapping[str, Any] | None
    ) -> ToolFeatures:
        """Select the first syntax that parses a call as the template renders it."""
        prompt = self._try_render([USER_MESSAGE], [PROBE_TOOL])
        for needs_text_arguments in (False, True):
            rendered = self._try_render(_build_probe_exchange(needs_text_arguments, call_count=1), [PROBE_TOOL])
            reply, has_result, _ = rendered.rpartition(QUESTION)[2].partition(RESULT)
            if not has_result or CONTENT not in reply:
                continue
            for syntax in _iter_call_syntaxes(response_template):
                call_text = self._parse_probe_call(reply, ReplyParser(reasoning_syntaxes, syntax))
                if call_text is None:
                    continue
                two_calls = self._try_render(_build_probe_exchange(needs_text_arguments, call_count=2))
                return ToolFeatures(
                    syntax,
                    renders_tools=DESCRIPTION in prompt,
                    renders_calls=True,
                    needs_text_arguments=needs_text_arguments,
                    has_parallel_calls=two_calls.count(CONTENT) == 2,
                    call_example=call_text.replace(CONTENT, "VALUE").replace("probe", "NAME").replace("key", "KEY", 1),
                )
        if DESCRIPTION in prompt and "<tool_call>" in prompt and '"arguments"' in prompt:
            # The template asks for JSON calls, and expects earlier ones in the content, as SmolLM3's does.
            return ToolFeatures(JSON_CALLS, renders_tools=True)
        return ToolFeatures()

    def _parse_probe_call(self, reply: str, parser: ReplyParser) -> str | None:
        """Return the text of the call in `reply`, which starts with its header, if `parser` parses it correctly."""
        ends = compile_alternatives((*self._known_ends, parser.call_syntax.turn_end))
        turn_end = ends.search(reply, reply.index(CONTENT))
        if not turn_end:
            return None
        reply = reply[: turn_end.start()].removeprefix(get_reply_header(self.generation_prompt, parser))
        parsed = parser.parse(reply, tools=(PROBE_TOOL,))
        calls = [(call.name, call.arguments) for call in parsed.tool_calls]
        return reply.strip() if calls == [("probe", {"key": CONTENT})] and not parsed.content else None


def get_reply_header(generation_prompt: str, parser: ReplyParser) -> str:
    """Return `generation_prompt` without the reasoning that it opens or closes."""
    delimiter = compile_alternatives(parser.delimiters[:1] if parser.syntax.has_channels else parser.delimiters)
    return delimiter.split(generation_prompt)[0]


def compile_alternatives(texts: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the non-empty `texts`."""
    return re.compile("|".join(map(re.escape, filter(None, texts))) or "(?!)")  # `(?!)` never matches.


def format_template_call(call: ParsedToolCall, needs_text_arguments: bool) -> dict[str, Any]:
    """Return `call` as an item of a message's `tool_calls`."""
    arguments = json.dumps(call.arguments, ensure_ascii=False) if needs_text_arguments else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _build_probe_exchange(needs_text_arguments: bool, call_count: int) -> list[dict[str, Any]]:
    """Return a question, a reply with `call_count` calls, and their results."""
    calls = [ParsedToolCall("probe", {"key": CONTENT}, id=f"call{index:05}") for index in range(call_count)]
    tool_calls = [format_template_call(call, needs_text_arguments) for call in calls]
    results = [{"role": "tool", "name": call.name, "tool_call_id": call.id, "content": RESULT} for call in calls]
    return [USER_MESSAGE, {"role": "assistant", "content": "", "tool_calls": tool_calls}, *results]


def _iter_call_syntaxes(response_template: Mapping[str, Any] | None) -> Iterator[CallSyntax]:
    """Yield the known syntaxes, which report malformed calls one by one, and then the model's own."""
    yield from CALL_SYNTAXES
    if response_template and (field := response_template["fields"].get("tool_calls")):
        yield CallSyntax("response template", field | {"optional": True})


def _find_reasoning_syntaxes(source: str, reply: str) -> list[ReasoningSyntax]:
    """Return the syntaxes of reasoning that `source` names or that the rendered `reply` shows, the likeliest first."""
    for syntax in REASONING_SYNTAXES:
        if syntax.open in source or (syntax.content_open or syntax.close) in source:
            return [syntax] if syntax.has_channels else [syntax, THINK_TAGS]
    syntaxes = []
    before_reasoning, _, after_reasoning = reply.partition(REASONING)
    close, has_content, _ = after_reasoning.partition(CONTENT)
    opening = LAST_DELIMITER_PATTERN.search(before_reasoning.rstrip())
    if opening and has_content and close.strip() and not REASONING_TAG_PATTERN.search(close):
        syntaxes.append(ReasoningSyntax(opening[0], close.strip()))
    for left, name, right in REASONING_TAG_PATTERN.findall(source):
        syntaxes.append(ReasoningSyntax(f"{left}{name}{right}", f"{left}/{name}{right}"))
    # Any model can be prompted to reason in <think> tags.
    return list(dict.fromkeys([*syntaxes, THINK_TAGS]))


def _find_turn_ends(after_final_reply: str, after_earlier_reply: str, syntax: ReasoningSyntax) -> tuple[str, ...]:
    """Return the tag that follows the last reply of a conversation, and the one that follows an earlier reply."""
    # In a format with channels, a new channel can follow `content_close`, so that does not end the turn.
    suffixes = (after_final_reply.removeprefix(syntax.content_close), after_earlier_reply)
    tags = (match[0] for suffix in suffixes if (match := TAG_PATTERN.match(suffix.lstrip())))
    return tuple(dict.fromkeys(tag for tag in tags if tag != syntax.content_close))
