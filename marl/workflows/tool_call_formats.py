"""The two formats in which a model calls tools and answers: its own, or labeled plain text."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from marl.agents.agent import Agent
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.messages import Message
from marl.records import ParsedToolCall, ToolSpec, Turn
from marl.text.unicode import replace_surrogates

ANSWER_LABELS = ("answer", "final answer")
PURPOSE_SCHEMA = {"type": "string", "description": "What you want to learn from this call."}


@dataclass(frozen=True)
class PlannedCall:
    """A tool call, and what the model wants to learn from it."""

    call: ParsedToolCall
    purpose: str = ""


@dataclass(frozen=True)
class Action:
    """The tool calls or the answer in a reply. It has neither if the reply was truncated before them."""

    calls: tuple[PlannedCall, ...] = ()
    answer: str | None = None


class ToolCallFormat(Protocol):
    """How a model is prompted to call tools, how its reply is parsed, and how it receives the results."""

    system_prompt: str
    template_tools: tuple[ToolSpec, ...]
    """The tools that the chat template describes to the model."""
    answer_tags: tuple[str, str]
    """The strings before and after a final answer."""

    async def sample_action(
        self, agent: Agent, messages: list[Message], after: list[Turn], prefill: str, reserved_tokens: int
    ) -> Action:
        """Send `messages` to `agent` and parse its reply, leaving `reserved_tokens` of its context unused.

        `after` lists the turns whose output `messages` contains. An empty `prefill` lets the model choose its action.
        """

    def format_results(self, results: Sequence[str]) -> list[Message]:
        """Return the messages that give the model `results`, which holds one text per tool call."""


@functools.lru_cache(16)
def select_tool_call_format(tokenizer: ChatTokenizer, tools: tuple[ToolSpec, ...], prefilled: bool) -> ToolCallFormat:
    """Return the model's own format if it has one, and there are tools and no prefill. Otherwise return plain text."""
    if tools and not prefilled and tokenizer.tool_format:
        return NativeFormat(tools)
    return PlainTextFormat(tools, tokenizer)


class NativeFormat:
    """Tool calls in the syntax of the model's chat template."""

    system_prompt = (
        "Answer the question. Call tools to find out what you do not know, and give the purpose of each call. "
        "When you are sure, write the answer alone, in as few words as possible, between <answer> and </answer>."
    )
    answer_tags = ("<answer>", "</answer>")

    def __init__(self, tools: tuple[ToolSpec, ...]) -> None:
        self.template_tools = tuple(map(_add_purpose_parameter, tools))
        self._tools_with_purpose_parameter = {
            tool.name for tool in tools if "purpose" in json.loads(tool.parameters)["properties"]
        }

    async def sample_action(
        self, agent: Agent, messages: list[Message], after: list[Turn], prefill: str, reserved_tokens: int
    ) -> Action:
        turn = await agent.ask(messages, after=after, reserve=reserved_tokens)
        calls = tuple(map(self._extract_purpose, turn.tool_calls))
        return select_native_action(calls, turn.content, finished=_is_finished(turn))

    def _extract_purpose(self, call: ParsedToolCall) -> PlannedCall:
        """Separate the argument `purpose` from `call`, which keeps it only if its tool has that parameter."""
        arguments = dict(call.arguments)
        purpose = replace_surrogates(str(arguments.pop("purpose", "")))
        if call.name in self._tools_with_purpose_parameter:
            arguments["purpose"] = purpose
        return PlannedCall(replace(call, arguments=arguments), purpose)

    def format_results(self, results: Sequence[str]) -> list[Message]:
        return [Message("tool", result) for result in results]


class PlainTextFormat:
    """Tool calls as labeled lines, for any model: `Search:` and `Purpose:`, answered by `Note:`, until `Answer:`."""

    template_tools: tuple[ToolSpec, ...] = ()
    answer_tags = ("Answer:", "\n")

    def __init__(self, tools: tuple[ToolSpec, ...], tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._main_parameters = {tool.name: get_main_parameter(tool) for tool in tools}
        usage = "".join(
            f"\n\n{tool.description} To use it, write:\n{tool.name.capitalize()}: {_format_argument_template(tool)}\n"
            "Purpose: what you want to learn"
            for tool in tools
        )
        self.system_prompt = (
            f"Answer the question.{usage}\n\nWhen you are sure, write:\nAnswer: as few words as possible"
        )

    async def sample_action(
        self, agent: Agent, messages: list[Message], after: list[Turn], prefill: str, reserved_tokens: int
    ) -> Action:
        stop = ("\n",) if prefill else ("\nNote:", "\nQuestion:")
        turn = await agent.ask(messages, prefill=prefill, stop=stop, after=after, reserve=reserved_tokens)
        action = parse_plain_text_action(prefill + turn.content, self._main_parameters, finished=_is_finished(turn))
        if prefill and action.calls:
            # A prefilled reply stops after one line, so the purpose takes a second turn.
            purpose_turn = await agent.ask(prefill="Purpose:", stop=stop, reserve=reserved_tokens)
            return Action(calls=(replace(action.calls[0], purpose=purpose_turn.content.strip()),))
        return action

    def format_results(self, results: Sequence[str]) -> list[Message]:
        return [Message("user", "\n".join(f"Note: {self._tokenizer.escape(result)}" for result in results))]


def _is_finished(turn: Turn) -> bool:
    """Return whether the model ended its reply, and wrote more than reasoning."""
    return turn.stop != "length" and bool(turn.content.strip() or turn.tool_calls or not turn.reasoning)


def select_native_action(calls: tuple[PlannedCall, ...], content: str, finished: bool = True) -> Action:
    """Return the action of a reply with `calls` and `content`. `finished` is False if the reply is incomplete.

    Valid calls take precedence over a tagged answer, which takes precedence over malformed calls. A finished reply
    with none of these is itself the answer.
    """
    if not all(planned.call.is_malformed for planned in calls):
        return Action(calls=calls)
    before_closing_tag, closing_tag, _ = content.rpartition("</answer>")
    if closing_tag:
        return Action(answer=before_closing_tag.rpartition("<answer>")[2].strip())
    if not finished:
        return Action()
    if calls:
        return Action(calls=calls)
    return Action(answer=content.rpartition("<answer>")[2].strip())


def parse_plain_text_action(text: str, main_parameters: dict[str, str], finished: bool = True) -> Action:
    """Return the first call or answer in the content of a reply in the plain-text format.

    `main_parameters` maps each tool's name to its `get_main_parameter`. A reply without a call or an `Answer:` is
    itself the answer, unless `finished` is False because the reply is incomplete.
    """
    tool_names = {name.lower(): name for name in main_parameters}
    sections = _split_labeled_sections(text, (*tool_names, "purpose", *ANSWER_LABELS))
    for (label, body), (next_label, next_body) in zip(sections, [*sections[1:], ("", "")], strict=False):
        if label in ANSWER_LABELS:
            return Action(answer=_get_first_line(body))
        if tool_name := tool_names.get(label):
            purpose = _get_first_line(next_body) if next_label == "purpose" else ""
            parameter = main_parameters[tool_name]
            arguments = {parameter: body} if parameter else _parse_json_object(body)
            return Action(calls=(PlannedCall(ParsedToolCall(tool_name, arguments), purpose),))
    return Action(answer=text.strip()) if finished else Action()


def _split_labeled_sections(text: str, labels: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return the lowercase label and the body of each section of `text` that starts with a line `LABEL:`."""
    markup_pattern, section_pattern = _compile_label_patterns(labels)
    text = markup_pattern.sub(lambda match: match["code"] or f"{match['label']}:{match['body'] or ''}", text)
    _, *parts = section_pattern.split(text)
    return [
        (label.lower(), (code_block or following_text).strip())
        for label, code_block, following_text in zip(parts[0::3], parts[1::3], parts[2::3], strict=True)
    ]


@functools.lru_cache(16)
def _compile_label_patterns(labels: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the patterns of a label in Markdown, such as `**Search:** x` or `## Answer: x`, and of a plain label."""
    label_pattern = "|".join(map(re.escape, labels))
    line_start = r"^[ \t]*(?:(?:#{1,6}|[-*>]|\d+\.)[ \t]+)?"
    label = rf"(?P<emphasis>[*_`]{{0,3}})(?P<label>{label_pattern})"
    # The emphasis ends before the colon, after it, or at the end of the line.
    rest = r"(?:(?P=emphasis):|:(?P=emphasis)|:(?P<body>.*)(?P=emphasis)[ \t.]*$)"
    markup_pattern = re.compile(rf"(?aim)(?P<code>```(?s:.*?)```)|{line_start}{label}{rest}")
    # A code block right after a label is its body. It is matched as a whole, so that no line in it counts as a label.
    return markup_pattern, re.compile(rf"(?aims)^[ \t]*({label_pattern}):((?:\s*```.*?```)?)")


def _get_first_line(body: str) -> str:
    """Return the first line of `body`, without bold markers around all of it."""
    line = body.partition("\n")[0].strip()
    bold = re.fullmatch(r"\*\*([^*]+)\*\*\.?", line)
    return bold[1] if bold else line


def get_main_parameter(tool: ToolSpec) -> str:
    """Return the parameter that receives the text after the tool's label, or "" if that text must be a JSON object.

    It is the only required parameter, or the first one if none is required, unless it is an array or an object.
    """
    schema = json.loads(tool.parameters)
    candidates = schema.get("required") or list(schema["properties"])[:1]
    if len(candidates) != 1 or schema["properties"].get(candidates[0], {}).get("type") in ("array", "object"):
        return ""
    return candidates[0]


def _format_argument_template(tool: ToolSpec) -> str:
    """Return the placeholder that follows the tool's label in the system prompt."""
    if parameter := get_main_parameter(tool):
        return f"the {parameter}"
    properties = json.loads(tool.parameters)["properties"]
    return "{" + ", ".join(f'"{name}": <{schema.get("type", "value")}>' for name, schema in properties.items()) + "}"


def _parse_json_object(text: str) -> dict[str, Any]:
    """Return the JSON object at the first brace of `text`, or {}, for which the tool reports its missing arguments."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))[0]
    except (ValueError, RecursionError):
        return {}


def _add_purpose_parameter(tool: ToolSpec) -> ToolSpec:
    """Return `tool` with a required parameter named `purpose`."""
    schema = json.loads(tool.parameters)
    schema["properties"].setdefault("purpose", PURPOSE_SCHEMA)
    schema["required"] = list(dict.fromkeys([*schema.get("required", []), "purpose"]))
    return replace(tool, parameters=json.dumps(schema))
