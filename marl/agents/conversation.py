"""An agent's conversation history: token ids for an engine, or text for an endpoint."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from marl.engine import Generate, Reply, Request
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.messages import Message
from marl.inference.openai_client import ApiMessage, OpenAIChatClient
from marl.inference.reply_parser import ParsedReply
from marl.records import IntArray, ParsedToolCall, ToolSpec, Usage
from marl.seeding import derive_seed

EMPTY_TOKEN_IDS = np.zeros(0, np.int32)
EMPTY_REPLY = "..."
"""Replaces a reply that ended during its reasoning in an endpoint's history, as some services reject empty content."""


class TurnInput(NamedTuple):
    """What one turn adds to the prompt."""

    messages: tuple[Message, ...]
    prefill: str
    is_constrained: bool = False
    """Whether a schema or `choices` constrain the reply, which must then start with its content."""
    choices: tuple[str, str] | None = None


class SamplingParams(NamedTuple):
    """The sampling parameters of one turn."""

    max_tokens: int
    temperature: float
    seed: int
    stop: tuple[str, ...]
    schema: str | None = None
    """A JSON Schema, as text, that constrains the reply."""


class TurnOutput(NamedTuple):
    """The token ids that one turn added to the history, and its reply."""

    new_prompt_tokens: IntArray
    reply: Reply
    parsed: ParsedReply
    reported_usage: Usage | None = None
    """The token counts that an endpoint reported."""


class Conversation(Protocol):
    """A multi-turn history that can be extended by one turn at a time."""

    def count_prompt_tokens(self, turn_input: TurnInput) -> int:
        """Return the length of the prompt that the history and `turn_input` would form."""

    async def generate_reply(self, turn_input: TurnInput, params: SamplingParams) -> TurnOutput:
        """Sample a reply, and append `turn_input` and it to the history. On an exception the history is unchanged."""


class TokenConversation:
    """An append-only history of token ids, so that each reply is trained in the context in which it was sampled."""

    def __init__(self, generate: Generate, tokenizer: ChatTokenizer, system: str, tools: tuple[ToolSpec, ...]) -> None:
        self._generate = generate
        self._tokenizer = tokenizer
        self._system = system
        self._tools = tools
        self._history: tuple[IntArray, ...] = ()
        """The previous turn's prompt and reply."""
        self._last_calls: tuple[ParsedToolCall, ...] = ()
        self._counted_input: tuple[TurnInput | None, IntArray] = (None, EMPTY_TOKEN_IDS)
        """The last input of `count_prompt_tokens` and its token ids, which `generate_reply` usually needs next."""

    def count_prompt_tokens(self, turn_input: TurnInput) -> int:
        new_tokens = self._encode_new_tokens(turn_input)
        self._counted_input = (turn_input, new_tokens)
        return sum(map(len, self._history)) + len(new_tokens)

    async def generate_reply(self, turn_input: TurnInput, params: SamplingParams) -> TurnOutput:
        counted_input, new_tokens = self._counted_input
        if turn_input is not counted_input:
            new_tokens = self._encode_new_tokens(turn_input)
        prompt = np.concatenate([*self._history, new_tokens]) if self._history else new_tokens
        request = Request(
            prompt=prompt,
            max_tokens=params.max_tokens,
            temperature=params.temperature,
            seed=params.seed,
            end_tokens=self._tokenizer.end_tokens,
            stop=params.stop,
            schema=params.schema,
        )
        if turn_input.choices:
            reply, parsed = await self._sample_choice(request, turn_input.choices)
        else:
            reply = await self._generate(request)
            if reply.stop == "string" and params.stop:
                reply = await self._continue_past_reasoning(request, reply, turn_input.prefill)
            parsed = self._tokenizer.parse_reply(
                prompt, reply.tokens, reply.stop, self._tools, turn_input.prefill, params.stop
            )
        self._history = (prompt, reply.tokens)
        self._counted_input = (None, EMPTY_TOKEN_IDS)
        self._last_calls = parsed.tool_calls
        return TurnOutput(new_tokens, reply, parsed)

    async def _sample_choice(self, request: Request, choices: tuple[str, str]) -> tuple[Reply, ParsedReply]:
        """Sample the token that distinguishes `choices`. The text is empty if the engine ignores `allowed_tokens`."""
        _, allowed_tokens = self._encode_choices(choices)
        reply = await self._generate(replace(request, max_tokens=1, stop=(), allowed_tokens=allowed_tokens))
        token = int(reply.tokens[0])
        text = choices[allowed_tokens.index(token)] if token in allowed_tokens else ""
        return replace(reply, stop="string"), ParsedReply(text, "", text)

    def _encode_choices(self, choices: tuple[str, str]) -> tuple[IntArray, tuple[int, int]]:
        """Return the token ids that both `choices` start with, and the next token id of each."""
        tokenizer = self._tokenizer
        first, second = ([*tokenizer.encode(tokenizer.escape(text)), *tokenizer.end_tokens[:1]] for text in choices)
        last_index = min(len(first), len(second)) - 1
        index = next((index for index in range(last_index) if first[index] != second[index]), last_index)
        return np.array(first[:index], np.int32), (int(first[index]), int(second[index]))

    async def _continue_past_reasoning(self, request: Request, reply: Reply, prefill: str) -> Reply:
        """Resume `reply` for as long as the stop string that ended it is inside its reasoning.

        Engines do not know where reasoning is. So it is completed with its closing delimiter as the stop string.
        """
        parser = self._tokenizer.parser
        prefix = self._tokenizer.get_reply_prefix(request.prompt, prefill)
        while reply.stop == "string":
            text = self._tokenizer.decode(reply.tokens.tolist())
            if parser.truncate_at_stop_string(text, prefix, request.stop) != text:
                break
            if len(reply.tokens) >= request.max_tokens:
                return replace(reply, stop="length")
            reasoning_syntax = parser.find_unclosed_reasoning(prefix + text)
            continuation = await self._generate(
                replace(
                    request,
                    prompt=np.concatenate([request.prompt, reply.tokens]),
                    max_tokens=request.max_tokens - len(reply.tokens),
                    seed=derive_seed(request.seed, len(reply.tokens)),
                    stop=(reasoning_syntax.close,) if reasoning_syntax else request.stop,
                )
            )
            reply = _concatenate_replies(reply, continuation)
        return reply

    def _encode_new_tokens(self, turn_input: TurnInput) -> IntArray:
        """Return the token ids that follow the history in the next prompt."""
        messages, prefill, skip_reasoning, choices = turn_input
        if choices:
            shared_tokens, _ = self._encode_choices(choices)
            return np.concatenate([self._encode_new_tokens(turn_input._replace(choices=None)), shared_tokens])
        if self._history:
            last_token = self._history[-1][-1]
            return self._tokenizer.encode_next_turn(last_token, messages, prefill, self._last_calls, skip_reasoning)
        messages = messages or (Message("user", ""),)
        return self._tokenizer.encode_first_turn(self._system, self._tools, messages, prefill, skip_reasoning)


class TextConversation:
    """A history of chat messages, for a role on an OpenAI-compatible endpoint."""

    def __init__(self, client: OpenAIChatClient, system: str, tools: tuple[ToolSpec, ...]) -> None:
        self._client = client
        self._tools = tools
        self._system_messages = (Message("system", system),) if system else ()
        self._history: list[ApiMessage] = []

    def count_prompt_tokens(self, turn_input: TurnInput) -> int:
        return self._client.estimate_tokens(self._build_prompt(turn_input))

    async def generate_reply(self, turn_input: TurnInput, params: SamplingParams) -> TurnOutput:
        prompt_messages = self._build_prompt(turn_input)
        completion = await self._client.create_completion(
            prompt_messages, params.max_tokens, params.temperature, params.seed, params.schema
        )
        parsed, stop_reason = completion.parse(self._tools, turn_input.prefill, params.stop)
        content = turn_input.prefill + parsed.text
        reply_message = {"role": "assistant", "content": content if content.strip() else EMPTY_REPLY}
        self._history = [*prompt_messages, reply_message]
        reply = Reply(EMPTY_TOKEN_IDS, np.zeros(0, np.float32), stop_reason, completion.cached_tokens)
        return TurnOutput(EMPTY_TOKEN_IDS, reply, parsed, completion.usage)

    def _build_prompt(self, turn_input: TurnInput) -> list[ApiMessage]:
        if self._history:
            return [*self._history, *self._client.build_messages(turn_input.messages, (), turn_input.prefill)]
        messages = (*self._system_messages, *turn_input.messages)
        return self._client.build_messages(messages, self._tools, turn_input.prefill)


def _concatenate_replies(first: Reply, second: Reply) -> Reply:
    """Return one reply that consists of `first` and of its continuation `second`."""
    routed_experts = second.routed_experts
    if routed_experts is not None and first.routed_experts is not None:
        routed_experts = np.concatenate(second.extend_routed_experts((first.routed_experts,)))
    return replace(
        second,
        routed_experts=routed_experts,
        tokens=np.concatenate([first.tokens, second.tokens]),
        logprobs=np.concatenate([first.logprobs, second.logprobs]),
        cached=first.cached,
        versions=(first.versions[0], second.versions[1]),
    )
