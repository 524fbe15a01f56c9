"""An agent's conversation as chat messages, from which `marl sft` rebuilds the tokens that the agent saw."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.messages import Message
from marl.records import ToolSpec, Turn


class Exchange(NamedTuple):
    """One turn, with the arguments of `Agent.ask` that it does not store."""

    messages: tuple[Message, ...]
    """Without the context that `Team.sub` prepends."""
    stop: tuple[str, ...]
    turn: Turn
    is_inherited: bool = False
    """Whether it belongs to the agent that this one is a fork of."""


@dataclass(frozen=True)
class Transcript:
    """The inputs and replies of one agent."""

    role: str
    system: str
    tools: tuple[ToolSpec, ...]
    exchanges: list[Exchange] = field(default_factory=list)

    def build_row(self, chat: ChatTokenizer, unread_indices: Container[int]) -> dict[str, Any] | None:
        """Return the conversation as a row for `marl sft`, or None if no reply is worth training on.

        A reply gets the weight 0 if it is truncated, is inherited, has a malformed call or is in `unread_indices`.
        """
        messages = [_format_message(Message("system", self.system))] if self.system else []
        has_trained_reply = False
        for index, exchange in enumerate(self.exchanges):
            turn = exchange.turn
            inputs = exchange.messages if index else exchange.messages or (Message("user", ""),)
            messages += [*map(_format_message, inputs), _format_reply(exchange, chat)]
            if (
                turn.stop == "length"
                or exchange.is_inherited
                or turn.index in unread_indices
                or _has_malformed_call(turn)
            ):
                messages[-1]["weight"] = 0
            else:
                has_trained_reply = True
        if not has_trained_reply:
            return None
        row = {"role": self.role, "messages": messages}
        return row | {"tools": [tool.schema() for tool in self.tools]} if self.tools else row


def _format_reply(exchange: Exchange, chat: ChatTokenizer) -> dict[str, Any]:
    """Return a complete reply as its parts, which any model can render, and any other reply as its raw text."""
    turn = exchange.turn
    if turn.stop == "end" and not turn.prefill and not _has_malformed_call(turn):
        return _format_message(Message("assistant", turn.content, turn.reasoning, turn.tool_calls))
    text = turn.text
    if turn.stop == "string":  # An endpoint reports neither tokens nor the stop string that matched.
        text = chat.decode(turn.tokens.tolist()) if len(turn.tokens) else text + exchange.stop[0]
    message: dict[str, Any] = {"role": "assistant", "content": turn.prefill + text}
    if turn.prefill:
        message["prefill"] = turn.prefill
    if turn.stop != "end" and text:
        message["end_token"] = False
    return message


def _format_message(message: Message) -> dict[str, Any]:
    """Return `message` in OpenAI's format."""
    tool_calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | ({"id": call.id} if call.id else {})
        for call in message.tool_calls
    ]
    fields = {"reasoning_content": message.reasoning, "tool_calls": tool_calls, "tool_call_id": message.tool_call_id}
    return {"role": message.role, "content": message.content} | {name: value for name, value in fields.items() if value}


def _has_malformed_call(turn: Turn) -> bool:
    return any(call.is_malformed for call in turn.tool_calls)
