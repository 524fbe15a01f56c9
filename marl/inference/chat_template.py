"""Renders messages with a model's chat template, and supplies what the template lacks."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jinja2

from marl.config.team import ChatConfig
from marl.errors import UserError
from marl.inference.messages import REASONING_KEYS, Message, format_json_call
from marl.inference.template_features import (
    CONTENT,
    PROBE_TOOL,
    QUESTION,
    RESULT,
    TemplateFeatures,
    format_template_call,
    get_reply_header,
)
from marl.inference.template_renderer import TemplateRenderer
from marl.records import ParsedToolCall, ToolSpec

PLAIN_TEXT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}\n{{ '\n' if message.role == 'system' }}{% endfor %}"
)
CALL_ID_PATTERN = re.compile(r"[a-zA-Z0-9]{9}")
"""The only call ids that Mistral's templates accept."""
UNKNOWN_TOOL_NAME = "unknown"
VERBATIM_RESULT = f" \n{RESULT}\"'\\<&>é\r\n\n\t "
"""A placeholder that changes if a template strips, quotes, escapes or indents a tool's result."""


class ChatTemplate:
    """A model's chat template. It takes messages whose control tokens are already escaped."""

    def __init__(self, tokenizer: Any, config: ChatConfig, end_tokens: Sequence[str]) -> None:
        self.is_plain_text = config.plain or not tokenizer.chat_template
        options = {"chat_template": PLAIN_TEXT_TEMPLATE} if self.is_plain_text else config.options
        self._renderer = TemplateRenderer(tokenizer, options)
        source = str(options.get("chat_template", tokenizer.chat_template))
        response_template = getattr(tokenizer, "response_template", None)
        self.features = TemplateFeatures(self.apply, source, end_tokens, response_template)
        self._has_tool_template = isinstance(tokenizer.chat_template, dict)

    def apply(self, messages: list[dict[str, Any]], tools: Sequence[ToolSpec], has_generation_prompt: bool) -> str:
        """Apply the template to `messages` as they are."""
        return self._renderer.render_messages(
            messages, [tool.schema() for tool in tools] or None, has_generation_prompt
        )

    def render_prompt(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> str:
        """Return the prompt for the reply to `messages`. If the template cannot show `tools`, a system message does."""
        if not tools:
            return self._render(messages)
        if self.features.tools.renders_tools:
            # A template can still fail on a schema that it does not expect, or omit the tools in some conversations.
            with contextlib.suppress(UserError):
                prompt = self._render(messages, tools)
                if all(tool.name in prompt for tool in tools):
                    return prompt
        return self._render(add_tool_descriptions(messages, tools, self.features.tools.call_example))

    def render_continuation(self, messages: Sequence[Message], calls: Sequence[ParsedToolCall]) -> str:
        """Return the text between a reply that made `calls` and the next one: its end, `messages` and a header."""
        # Rendering the real history would let the template rewrite it: Qwen3's template drops earlier reasoning.
        question = Message("user", QUESTION)
        if not (messages and messages[0].role == "tool" and self.features.tools.renders_calls):
            return self._render([question, Message("assistant", CONTENT), *messages]).partition(CONTENT)[2]
        calls = calls or [ParsedToolCall(UNKNOWN_TOOL_NAME)]
        reply = Message("assistant", "", tool_calls=tuple(replace(call, arguments={"key": CONTENT}) for call in calls))
        tools = [PROBE_TOOL] if self._has_tool_template else []
        rendered = self._render([question, reply, *messages], tools, is_reply_sampled=True)
        call_count = len(calls) if self.features.tools.has_parallel_calls else 1
        tail = rendered.split(CONTENT, call_count)[-1]
        turn_end = self.features.turn_end_pattern.search(tail)
        return tail[turn_end.start() if turn_end else 0 :]

    def render_result_separators(self, result_count: int, calls: Sequence[ParsedToolCall]) -> list[str] | None:
        """Return the texts that `render_continuation` puts around the results, or None if it alters the results."""
        rendered = self.render_continuation([Message("tool", VERBATIM_RESULT)] * result_count, calls)
        separators = rendered.split(VERBATIM_RESULT)
        return separators if len(separators) == result_count + 1 else None

    def render_reply(self, message: Message, open_delimiter: str) -> str:
        """Return the assistant `message` as the model writes it after a prompt that ends with `open_delimiter`."""
        features = self.features
        syntax = features.parser.syntax
        if len(message.tool_calls) > 1 and not features.tools.has_parallel_calls:
            raise UserError(f"A reply has {len(message.tool_calls)} tool calls, but the model's format allows one.")
        inline = features.parser.parse(message.content)
        message = replace(message, content=inline.content, reasoning=message.reasoning or inline.reasoning)
        # A reply with calls can end with another token if a result follows it.
        results = [Message("tool", RESULT)] if message.tool_calls and features.tools.renders_calls else []
        rendered = self._render([Message("user", QUESTION), message, *results], has_generation_prompt=False)
        rendered = rendered.partition(QUESTION)[2]
        header = get_reply_header(features.generation_prompt, features.parser)
        turn_end = features.turn_end_pattern.search(rendered, len(header))
        rendered = rendered[: turn_end.end()] if turn_end else rendered + "".join(features.turn_ends[:1])
        is_usual_prompt = open_delimiter == features.parser.find_open_delimiter(features.generation_prompt)
        if is_usual_prompt and rendered.startswith(features.generation_prompt) and message.reasoning in rendered:
            return rendered.removeprefix(features.generation_prompt)
        # The template drops the reasoning, or renders it differently from its generation prompt.
        reply = rendered.removeprefix(header)
        if syntax.has_channels:
            return reply.removeprefix(open_delimiter)
        if reply.lstrip().startswith((syntax.open, syntax.close)):
            reply = reply.partition(syntax.close)[2].lstrip()
        if not (open_delimiter or message.reasoning):
            return reply
        opening = "" if open_delimiter else f"{syntax.open}\n"
        return f"{opening}{message.reasoning}\n{syntax.close}{reply}"

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec] = (),
        has_generation_prompt: bool = True,
        is_reply_sampled: bool = False,
    ) -> str:
        """Adapt `messages` to the template and apply it. Raise `UserError` if it rejects them."""
        if not self.features.tools.has_parallel_calls and not is_reply_sampled:
            messages = _split_parallel_calls(messages)
        try:
            return self.apply(self._convert_messages(messages), tools, has_generation_prompt)
        except (jinja2.TemplateError, TypeError) as error:
            roles = ", ".join(message.role for message in messages)
            raise UserError(f"The model's chat template rejects messages with the roles {roles}: {error}") from None

    def _convert_messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Return `messages` as template inputs. A role that the template lacks becomes part of a user message."""
        features = self.features
        converted: list[dict[str, Any]] = []
        unanswered_calls: dict[int, ParsedToolCall] = {}
        previous_role = ""
        for message in messages:
            item: dict[str, Any] = {"role": message.role, "content": message.content}
            if message.role == "assistant":
                unanswered_calls = dict(enumerate(message.tool_calls))
                item = self._convert_reply(message)
            elif message.role == "tool" and features.has_tool_role:
                call = _pop_answered_call(unanswered_calls, message)
                item |= {"name": call.name, "tool_call_id": call.id}
            elif message.role == "tool":
                item = {"role": "user", "content": f"<tool_response>\n{message.content}\n</tool_response>"}
            elif message.role == "system" and not (features.has_system_role and previous_role in ("", "system")):
                item["role"] = "user"
            if converted and self._must_merge(converted[-1]["role"], item["role"], {previous_role, message.role}):
                converted[-1]["content"] += f"\n\n{item['content']}"
            else:
                converted.append(item)
            previous_role = message.role
        return converted

    def _must_merge(self, previous_role: str, role: str, original_roles: set[str]) -> bool:
        """Return whether a message of `role` must be appended to the previous one."""
        if previous_role == role == "user":
            return original_roles != {"user"} or not self.features.allows_consecutive_users
        if (previous_role, role) == ("tool", "user"):
            return not self.features.allows_user_after_tool
        return previous_role == role == "system"

    def _convert_reply(self, message: Message) -> dict[str, Any]:
        tool_features = self.features.tools
        item: dict[str, Any] = {"role": "assistant", "content": message.content}
        if message.reasoning:
            item |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        if message.tool_calls and tool_features.renders_calls:
            calls = message.tool_calls if tool_features.has_parallel_calls else message.tool_calls[:1]
            item["tool_calls"] = [
                format_template_call(_normalize_call(call, index), tool_features.needs_text_arguments)
                for index, call in enumerate(calls)
            ]
        elif message.tool_calls:
            item["content"] = "\n".join(filter(None, [message.content, *map(format_json_call, message.tool_calls)]))
        return item


def add_tool_descriptions(messages: Sequence[Message], tools: Sequence[ToolSpec], call_example: str) -> list[Message]:
    """Return `messages` with a system message that describes `tools`, after any leading system messages."""
    schemas = "\n".join(json.dumps(tool.schema(), ensure_ascii=False) for tool in tools)
    description = Message("system", f"You have these tools:\n{schemas}\nTo call one, write {call_example}")
    index = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    return [*messages[:index], description, *messages[index:]]


def _normalize_call(call: ParsedToolCall, index: int) -> ParsedToolCall:
    """Return `call` with a name and an id that every template accepts. `index` is its index in its reply."""
    call_id = call.id if CALL_ID_PATTERN.fullmatch(call.id) else f"call{index:05}"
    return replace(call, name=call.name or UNKNOWN_TOOL_NAME, id=call_id)


def _pop_answered_call(unanswered_calls: dict[int, ParsedToolCall], result: Message) -> ParsedToolCall:
    """Remove the call that `result` answers from `unanswered_calls`, which is by index, and return it normalized."""
    matching_indices = (index for index, call in unanswered_calls.items() if call.id == result.tool_call_id)
    index = next(matching_indices, min(unanswered_calls, default=0))
    return _normalize_call(unanswered_calls.pop(index, ParsedToolCall("")), index)


def _split_parallel_calls(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` with each call of a reply in a reply of its own, followed by its result."""
    split_messages: list[Message] = []
    pending_calls: dict[int, ParsedToolCall] = {}
    for message in messages:
        if len(message.tool_calls) > 1:
            reply = message
            pending_calls = dict(enumerate(message.tool_calls))
        elif message.role == "tool" and pending_calls:
            call = replace(_pop_answered_call(pending_calls, message), id="")
            split_messages += [replace(reply, tool_calls=(call,)), message]
            reply = Message("assistant", "")
        else:
            split_messages.append(message)
    return split_messages
