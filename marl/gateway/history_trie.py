"""Finds the recorded reply that a client's message history extends."""

import functools
import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from marl.gateway.records import HistoryMessage

ARGUMENTS_CACHE_SIZE = 4096


@dataclass(slots=True)
class HistoryNode[T]:
    """A node of a trie of messages. It stands for the history on the path from the root."""

    reply: T | None = None
    """Set if the history ends with a sampled reply."""
    children: dict[Hashable, "HistoryNode[T]"] = field(default_factory=dict)

    def find_last_reply(self, messages: Sequence[HistoryMessage]) -> tuple["HistoryNode[T]", int]:
        """Return the node and the length of the longest prefix of `messages` that ends with a sampled reply.

        If there is none, return this node and 0.
        """
        match = (self, 0)
        node = self
        for length, message in enumerate(messages, 1):
            child = node.children.get(_make_key(message))
            if child is None:
                break
            node = child
            if node.reply is not None:
                match = (node, length)
        return match

    def insert(self, messages: Sequence[HistoryMessage], reply: T) -> None:
        """Record `reply` at the end of `messages`, which follow this node's history."""
        node = self
        for message in messages:
            node = node.children.setdefault(_make_key(message), HistoryNode())
        node.reply = reply


def _make_key(message: HistoryMessage) -> Hashable:
    """Return a key that ignores how clients alter a reply when they send it back.

    They drop its reasoning, strip its text, and serialize its calls' arguments again.
    """
    if message.role != "assistant":
        return message
    calls = [(call.name, _normalize_arguments(call.arguments)) for call in message.calls]
    return (message.content.strip(), *calls)


@functools.lru_cache(ARGUMENTS_CACHE_SIZE)
def _normalize_arguments(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments
