"""A client for roles on an OpenAI-compatible chat endpoint, which exchanges text and has an unknown tokenizer."""

import asyncio
import copy
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from marl.config.team import PolicyConfig
from marl.errors import ContextFull, Outage, UserError
from marl.inference.chat_template import add_tool_descriptions
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.messages import Message, format_json_call, get_reasoning, parse_tool_call
from marl.inference.reply_parser import ParsedReply, ReplyParser
from marl.inference.reply_syntax import BRACKETED_THINK_TAGS, JSON_CALL_EXAMPLE, JSON_CALLS, THINK_TAGS
from marl.network.retry import call_with_backoff
from marl.records import ParsedToolCall, StopReason, ToolSpec, Usage
from marl.text.unicode import replace_surrogates

MAX_CONCURRENT_REQUESTS = 64
"""The limit for one policy in one rollout worker."""
REQUEST_TIMEOUT_SECONDS = 600
BYTES_PER_TOKEN = 3
"""Exact at one token per Chinese character, and overestimates the token count of English text."""
MESSAGE_OVERHEAD_TOKENS = 4
EMPTY_MESSAGE = "Go on."
"""Replaces empty content, which some services reject."""
INCOMPLETE_FINISH_REASONS = ("content_filter", "error", "abort")
"""The values of `finish_reason` with which the service, and not the model, ends a reply."""

COMMON_TURN_TOKEN_PATTERN = re.compile(r"<[|｜][^\s<>]{1,40}[|｜]>|<(start|end)_of_turn>|\[/?INST\]|</s>")
COMMON_CONTROL_TOKEN_PATTERN = re.compile(rf"{COMMON_TURN_TOKEN_PATTERN.pattern}|</?think>")
CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _](length|size|window)|maximum model length|prompt is too long|input token count", re.IGNORECASE
)
CONTENT_FILTER_PATTERN = re.compile(
    r"content[ _](filter|policy|management)|usage policy|data_inspection", re.IGNORECASE
)
EXHAUSTED_OUTPUT_PATTERN = re.compile(r"(max_\w*tokens|output limit)[^.]* (was|were) reached", re.IGNORECASE)
"""A reasoning model may report with status 400, instead of `finish_reason`, that its reasoning used all the tokens."""
OPTIONAL_PARAMETER_PATTERNS = {
    "response_format": r"response[ _]format|json[ _]schema",
    "seed": r"seed",
    "top_k": r"top[ _]?k",
    "top_p": r"top[ _]?p",
    "temperature": r"temperature",
    "max_tokens": r"max_(completion_)?tokens",
}
"""How an error message may refer to each parameter that a request can do without. Each service has its own wording."""
INVALID_REQUEST_STATUSES = (400, 422)
REASONING_PROBE = "What is 1 + 1? Reply with the number only."
REASONING_PROBE_MAX_TOKENS = 2048

ENDPOINT_REPLY_PARSER = ReplyParser((THINK_TAGS, BRACKETED_THINK_TAGS), JSON_CALLS)
"""For the reasoning and the calls that a service leaves in a message's content."""

_logger = logging.getLogger("marl")

ApiMessage = dict[str, str]
"""A message of the Chat Completions API, with the keys `role` and `content`."""


class TokenEstimator(ChatTokenizer):
    """Estimates token counts without a tokenizer. It has no template, so workflows use plain-text tool calls."""

    def __init__(self) -> None:
        self.is_plain_text = False
        self.tool_format = None
        self._control_token_pattern = COMMON_CONTROL_TOKEN_PATTERN
        self._turn_token_pattern = COMMON_TURN_TOKEN_PATTERN

    def size(self, text: str) -> int:
        return math.ceil(len(self.escape(text).encode()) / BYTES_PER_TOKEN)

    def escape(self, text: str) -> str:
        """Escape control tokens, and replace lone surrogates, which a service's tokenizer rejects."""
        return replace_surrogates(super().escape(text))


@dataclass(frozen=True)
class EndpointCompletion:
    """The parsed response to one chat completion request."""

    text: str
    is_truncated: bool
    """Whether generation stopped at `max_tokens`."""
    usage: Usage
    cached_tokens: int
    reasoning: str = ""
    """The reasoning that the service returned separately from `text`."""
    tool_calls: tuple[ParsedToolCall, ...] = ()
    """The calls that the service parsed out of `text`."""

    @property
    def may_be_unfinished_reasoning(self) -> bool:
        """Whether the reply is truncated, and nothing in it shows where reasoning starts or ends."""
        has_delimiter = any(delimiter in self.text for delimiter in ENDPOINT_REPLY_PARSER.delimiters)
        return self.is_truncated and bool(self.text) and not (self.reasoning or self.tool_calls or has_delimiter)

    def parse(self, tools: tuple[ToolSpec, ...], prefill: str, stop: Sequence[str]) -> tuple[ParsedReply, StopReason]:
        """Return the reply after `prefill` and before the first of the `stop` strings, and why it ended."""
        parser = ENDPOINT_REPLY_PARSER
        full_text = self.text
        reasoning = self.reasoning
        if reasoning:
            full_text = full_text.lstrip("\n")
        if prefill:
            whole_reply = parser.parse(full_text)
            reasoning = reasoning or whole_reply.reasoning
            before, separator, after = whole_reply.content.partition(prefill.strip() or prefill)
            full_text = (after if separator else before).lstrip("\n")
        text = parser.truncate_at_stop_string(full_text, parser.infer_prefix(full_text), stop)
        stop_reason: StopReason = "length" if self.is_truncated else "end"
        if text != full_text:
            stop_reason = "string"
        parsed = parser.parse(text, "", tools, is_truncated=stop_reason == "length")
        # The history is sent as text, so it must show the calls that the service parsed.
        text += "".join(map(format_json_call, self.tool_calls))
        tool_calls = parsed.tool_calls + self.tool_calls
        return ParsedReply(text, reasoning or parsed.reasoning, parsed.content, tool_calls), stop_reason


class OpenAIChatClient:
    """Sends chat completion requests for one policy, with retries and a concurrency limit."""

    def __init__(self, policy: PolicyConfig) -> None:
        from marl.network.http_client import parse_service_url

        url = parse_service_url(policy.endpoint or "")
        # Neither message repeats the setting's value, which may be a secret.
        if url.userinfo or re.search(rb"key|token|secret", url.query, re.IGNORECASE):
            raise UserError(
                "policies.*.endpoint contains credentials, which would be stored with the run. "
                "Put the API key in an environment variable, and set key_env to its name."
            )
        api_key = os.environ.get(policy.key_env, "").strip() if policy.key_env else None
        if api_key == "":
            raise UserError("The environment variable that policies.*.key_env names is not set. Set it to the API key.")
        base_path = url.path.rstrip("/").removesuffix("/chat/completions")
        self.tokenizer = TokenEstimator()
        self._url = str(url.copy_with(path=f"{base_path}/chat/completions"))
        self._model = policy.model
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._unsupported_parameters: set[str] = set()
        self._truncation_parameters: dict[str, float] = {}
        self._probe_lock = asyncio.Lock()
        self._probe_replies: list[str] = []
        """Empty until `_is_reasoning_opened_by_template` has run. A list, so that bound clients share it."""

    def bind_truncation(self, top_p: float, top_k: int) -> "OpenAIChatClient":
        """Return a client that sends `top_p` and `top_k` unless they are 1 and 0. It shares this one's limits."""
        client = copy.copy(self)
        client._truncation_parameters = ({"top_p": top_p} if top_p < 1 else {}) | ({"top_k": top_k} if top_k else {})
        return client

    def build_messages(self, messages: Sequence[Message], tools: Sequence[ToolSpec], prefill: str) -> list[ApiMessage]:
        """Convert `messages` to text messages whose roles alternate, as some services require, ending with a user's.

        The API has no prefill, so the last message instructs the model to start its reply with `prefill`.
        """
        if tools:
            messages = add_tool_descriptions(messages, tools, JSON_CALL_EXAMPLE)
        if prefill:
            messages = [*messages, Message("user", f"Begin your reply with: {prefill}")]
        api_messages = []
        escaped_messages = map(self.tokenizer.escape_message, messages)
        for role, group in itertools.groupby(escaped_messages, _get_api_role):
            texts = (message.content + "".join(map(format_json_call, message.tool_calls)) for message in group)
            api_messages.append({"role": role, "content": replace_surrogates("\n\n".join(texts)) or EMPTY_MESSAGE})
        if not api_messages or api_messages[-1]["role"] != "user":
            api_messages.append({"role": "user", "content": EMPTY_MESSAGE})
        return api_messages

    def estimate_tokens(self, messages: Sequence[ApiMessage]) -> int:
        """Return the estimated prompt length of `messages`."""
        return sum(MESSAGE_OVERHEAD_TOKENS + self.tokenizer.size(message["content"]) for message in messages)

    async def create_completion(
        self, messages: list[ApiMessage], max_tokens: int, temperature: float, seed: int, schema: str | None = None
    ) -> EndpointCompletion:
        """Request a reply to `messages`. No stop string is sent, because a service applies them inside reasoning."""
        parameters: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed % 2**31}
        if temperature:
            parameters |= self._truncation_parameters
        if schema:
            json_schema = {"name": "reply", "schema": json.loads(schema)}
            parameters["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        completion = await self._send_with_retries(messages, parameters)
        if completion.may_be_unfinished_reasoning and not schema and await self._is_reasoning_opened_by_template():
            return replace(completion, text="", reasoning=completion.text)
        return completion

    async def _is_reasoning_opened_by_template(self) -> bool:
        """Return whether the service's replies start inside reasoning, which one complete reply reveals."""
        async with self._probe_lock:
            if not self._probe_replies:
                messages = [{"role": "user", "content": REASONING_PROBE}]
                try:
                    completion = await self._send_with_retries(messages, {"max_tokens": REASONING_PROBE_MAX_TOKENS})
                    self._probe_replies.append(completion.text)
                except (ContextFull, UserError):  # A model with such a low token limit does not reason.
                    self._probe_replies.append("")
        return bool(ENDPOINT_REPLY_PARSER.infer_prefix(self._probe_replies[0]))

    async def _send_with_retries(self, messages: list[ApiMessage], parameters: dict[str, Any]) -> EndpointCompletion:
        return await call_with_backoff(
            lambda: self._send_request(messages, parameters),
            timeout=REQUEST_TIMEOUT_SECONDS,
            name=f"The model {self._model}",
            limiter=lambda: self._semaphore,
        )

    async def _send_request(self, messages: list[ApiMessage], parameters: dict[str, Any]) -> EndpointCompletion:
        """POST one request, and resend it without each parameter that the service rejects.

        A parameter is omitted from later requests only once a request without it has succeeded.
        """
        from marl.network.http_client import RequestRejectedError, request_json

        omitted_names = set(self._unsupported_parameters)
        while True:
            sent_parameters = {name: value for name, value in parameters.items() if name not in omitted_names}
            if "max_tokens" in omitted_names:
                sent_parameters["max_completion_tokens"] = parameters["max_tokens"]
            body = {"model": self._model, "messages": messages} | sent_parameters
            try:
                response = await request_json("POST", self._url, json=body, headers=self._headers)
                break
            except RequestRejectedError as error:
                error_message = str(error)
                # These three errors are specific to one request. Any other would recur for every request.
                if CONTEXT_OVERFLOW_PATTERN.search(error_message):
                    raise ContextFull(error_message) from None
                if CONTENT_FILTER_PATTERN.search(error_message):
                    raise Outage(error_message) from None
                if EXHAUSTED_OUTPUT_PATTERN.search(error_message):
                    usage = Usage(self.estimate_tokens(messages), parameters["max_tokens"])
                    return EndpointCompletion("", is_truncated=True, usage=usage, cached_tokens=0)
                rejected_name = _find_rejected_parameter(error_message, sent_parameters)
                if error.status not in INVALID_REQUEST_STATUSES or rejected_name is None:
                    raise UserError(error_message) from None
                omitted_names.add(rejected_name)
        for name in sorted(omitted_names - self._unsupported_parameters - {"max_tokens"}):
            _logger.warning("The endpoint of model %s rejects the parameter %s, so it is not sent.", self._model, name)
        self._unsupported_parameters |= omitted_names
        return self._parse_response(response, messages)

    def _parse_response(self, response: Any, messages: list[ApiMessage]) -> EndpointCompletion:
        """Return the completion in `response`, or raise `Outage`. Missing token counts are estimated."""
        try:
            choice = response["choices"][0]
            message = choice["message"]
            text = _join_text_parts(message.get("content") or "")
            reasoning = get_reasoning(message) or _join_thinking_parts(message.get("content"))
            tool_calls = tuple(map(parse_tool_call, message.get("tool_calls") or ()))
            finish_reason = choice.get("finish_reason")
            usage = response.get("usage") or {}
            prompt_tokens = int(usage.get("prompt_tokens") or self.estimate_tokens(messages))
            reply_tokens = int(usage.get("completion_tokens") or self.tokenizer.size(text))
            cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
            is_valid = isinstance(text, str) and finish_reason not in INCOMPLETE_FINISH_REASONS
        except (LookupError, TypeError, AttributeError, ValueError):
            is_valid = False
        if not is_valid:
            raise Outage(f"The endpoint of model {self._model} returned a malformed, filtered or aborted completion.")
        usage = Usage(prompt_tokens, reply_tokens)
        return EndpointCompletion(text, finish_reason == "length", usage, cached_tokens, reasoning, tool_calls)


def _get_api_role(message: Message) -> str:
    return "user" if message.role == "tool" else message.role


def _join_text_parts(content: Any) -> Any:
    """Return the text of a message's `content`, which is a string or a list of typed parts."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] in ("text", "output_text"))
    return content


def _join_thinking_parts(content: Any) -> str:
    """Return the reasoning among the typed parts of a message's `content`."""
    parts = content if isinstance(content, list) else []
    thoughts = (part.get("thinking") or part.get("text") for part in parts if part["type"] in ("thinking", "reasoning"))
    return "".join(_join_text_parts(thought or "") for thought in thoughts)


def _find_rejected_parameter(error_message: str, sent_parameters: dict[str, Any]) -> str | None:
    """Return the sent parameter that `error_message` names first, or else `seed` if it was sent, or None.

    `seed` is the parameter that compatible services most often lack, and omitting it changes no distribution.
    """
    response_text = error_message.partition(" returned HTTP ")[2]
    offsets = {
        name: match.start()
        for name, pattern in OPTIONAL_PARAMETER_PATTERNS.items()
        if name in sent_parameters and (match := re.search(pattern, response_text, re.IGNORECASE))
    }
    return min(offsets, key=offsets.__getitem__, default="seed" if "seed" in sent_parameters else None)
