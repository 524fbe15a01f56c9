"""The parts of a fake engine that answers the comparisons of MARINE's judge."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from marl.engine import Reply, Request
from marl.inference.messages import Message
from marl.inference.openai_client import ENDPOINT_REPLY_PARSER
from marl.inference.reply_parser import ParsedReply
from marl.records import IntArray, StopReason


class WholeTextTokenizer:
    """A fake `ChatTokenizer` that encodes each text as one token, because a simulation makes thousands of calls."""

    is_plain_text = False
    end_tokens = ()

    def __init__(self) -> None:
        self.texts: list[str] = []

    def encode(self, text: str) -> IntArray:
        self.texts.append(text)
        return np.array([len(self.texts) - 1], np.int32)

    def encode_first_turn(self, system: str, tools: Any, messages: Sequence[Message], *options: Any) -> IntArray:
        return self.encode(messages[0].content)

    def decode(self, tokens: Sequence[int] | IntArray) -> str:
        return "".join(self.texts[token] for token in tokens)

    def parse_reply(self, prompt: IntArray, tokens: IntArray, stop_reason: StopReason, *options: Any) -> ParsedReply:
        return ENDPOINT_REPLY_PARSER.parse(self.decode(tokens[:-1] if stop_reason == "end" else tokens))

    def size(self, text: str) -> int:
        return 1

    def truncate(self, text: str, max_tokens: int) -> str:
        return text

    def escape(self, text: str) -> str:
        return text


def parse_options(prompt: str) -> list[str]:
    """Return the two options of the last comparison in `prompt`, whose system prompt may hold examples."""
    return re.findall(r"^Option: (.*)$", prompt, re.MULTILINE)[-2:]


def build_choice_reply(request: Request, log_odds: float) -> Reply:
    """Return the greedy reply of a model that gives `log_odds` to the first of `request.allowed_tokens`."""
    token = request.allowed_tokens[0 if log_odds >= 0 else 1]
    logprob = -np.logaddexp(0, -abs(log_odds))
    return Reply(np.array([token], np.int32), np.array([logprob], np.float32), "length")
