"""Turns a conversation into the token ids that its role would have read and sampled."""

from dataclasses import dataclass

import numpy as np

from marl.config.team import RoleConfig
from marl.errors import UserError
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.messages import Message
from marl.records import IntArray, ParsedToolCall
from marl.supervised.rows import ConversationRow, RowMessage


@dataclass(frozen=True, slots=True, eq=False)
class EncodedConversation:
    """A conversation as one token sequence."""

    role: str
    tokens: IntArray
    targets: IntArray
    """The indices in `tokens` of the trained tokens, in ascending order."""
    group: str | None = None


def encode_conversation(
    row: ConversationRow, role: str, config: RoleConfig, chat: ChatTokenizer
) -> EncodedConversation:
    """Replay `row` turn by turn, as an agent's conversation grows: each prompt extends the previous prompt and reply.

    Rendering all messages at once would differ, because templates drop or rewrite the reasoning of earlier replies.
    Raise UserError if the result exceeds the role's `max_context`.
    """
    tokens = np.zeros(0, np.int32)
    targets = []
    new_messages: list[Message] = []
    previous_calls: tuple[ParsedToolCall, ...] = ()
    for item in row.messages:
        is_given_history = not len(tokens) and item == RowMessage(item.message)
        if item.message.role != "assistant" or is_given_history:
            new_messages.append(item.message)
            continue
        if len(tokens):
            new_tokens = chat.encode_next_turn(int(tokens[-1]), tuple(new_messages), item.prefill, previous_calls)
        else:
            system = _get_system_prompt(config, new_messages[0])
            new_tokens = chat.encode_first_turn(system, row.tools, tuple(new_messages), item.prefill)
        prompt = np.concatenate([tokens, new_tokens])
        tokens = np.concatenate([prompt, _encode_reply(prompt, item, chat)])
        if item.is_trained:
            targets.append(np.arange(len(prompt), len(tokens), dtype=np.int32))
        if len(tokens) > config.max_context:
            raise UserError(
                f"the conversation has at least {len(tokens):,} tokens, more than roles.{role}.max_context="
                f"{config.max_context}. Raise that setting, or remove the row."
            )
        new_messages = []
        previous_calls = item.message.tool_calls
    return EncodedConversation(role, tokens, np.concatenate(targets), row.group)


def _get_system_prompt(config: RoleConfig, first_message: Message) -> str:
    """Return the role's system prompt, or "" if the conversation already starts with it."""
    system = config.system or ""
    return "" if first_message.role == "system" and first_message.content.startswith(system) else system


def _encode_reply(prompt: IntArray, item: RowMessage, chat: ChatTokenizer) -> IntArray:
    """Return the token ids that the model would sample for `item`, which excludes its prefill."""
    if not item.prefill and item.has_end_token:
        return chat.encode_reply(prompt, item.message)
    tokens = chat.encode(chat.escape_prompt(item.message.content.removeprefix(item.prefill)))
    if not item.has_end_token:
        return tokens
    return np.append(tokens, chat.encode_reply(prompt, item.message)[-1:])
