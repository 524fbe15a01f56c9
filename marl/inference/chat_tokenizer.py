"""Tokenization of chat messages.

Only text that no model sampled is tokenized here. A sampled reply is appended to its conversation as token ids.
"""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from marl.config.team import ChatConfig
from marl.errors import UserError
from marl.inference.chat_template import ChatTemplate
from marl.inference.messages import Message
from marl.inference.reply_parser import ParsedReply
from marl.inference.template_features import compile_alternatives
from marl.inference.text_encoder import TextEncoder
from marl.models.hub import load_tokenizer
from marl.records import IntArray, ParsedToolCall, StopReason, ToolSpec

ENCODING_CACHE_SIZE = 1024
MAX_CHARACTERS_PER_TOKEN = 32
MAX_DELIMITER_TOKENS = 32
"""A delimiter at the end of a prompt, with the whitespace after it, is within this many tokens."""
HEADER_TOKENS = 3
"""This many tokens at the end of a prompt are usually the same in all prompts."""
MAX_TURN_END_TOKENS = 3
"""The end token of a reply is within this many tokens after its content."""
MARKUP_TAG_PATTERN = re.compile(r"</?\w+>")
REPLY_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


class ChatTokenizer:
    """A model's tokenizer, chat template and reply parser.

    Constructing one imports torch, which takes seconds. Unpickling one needs neither torch nor the model's files.
    """

    def __init__(self, model_directory: str, config: ChatConfig | None = None) -> None:
        self._tokenizer = load_tokenizer(model_directory)
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._encoder = TextEncoder(self._backend)
        eos_token_ids = _read_eos_token_ids(Path(model_directory), self._tokenizer.eos_token_id)
        eos_tokens = [self.decode([token_id]) for token_id in eos_token_ids]
        self._template = ChatTemplate(self._tokenizer, config or ChatConfig(), eos_tokens)
        features = self._template.features
        self.is_plain_text = self._template.is_plain_text
        self.parser = features.parser
        self.tool_format = features.tools.syntax.name if features.tools.syntax else None
        """The name of the model's own syntax for tool calls, if it has one."""
        self._bos_text = self._tokenizer.bos_token if self._needs_bos_token() else ""
        # A model's config often lists only the end of a document, and not the token that ends a turn.
        turn_end_ids = {self._backend.token_to_id(tag) for tag in features.turn_ends} - {None}
        self.end_tokens = tuple(sorted(eos_token_ids | turn_end_ids))
        control_tokens, markup_tags = self._classify_control_tokens()
        self._control_token_pattern = compile_alternatives(sorted(control_tokens))
        self._turn_token_pattern = compile_alternatives(sorted(control_tokens - markup_tags))
        self._create_caches()

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes without the LRU caches, which cannot be pickled."""
        return {name: value for name, value in vars(self).items() if not hasattr(value, "cache_info")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._create_caches()

    def _create_caches(self) -> None:
        """Cache the encoding methods, because the episodes of a group share prompts and passages."""
        self.encode = functools.lru_cache(ENCODING_CACHE_SIZE)(self._encoder.encode_text)
        self.encode_first_turn = functools.lru_cache(ENCODING_CACHE_SIZE)(self._encode_first_turn)
        self._encode_continuation_cached = functools.lru_cache(ENCODING_CACHE_SIZE)(self._encode_continuation)
        self._get_result_separators = functools.lru_cache(ENCODING_CACHE_SIZE)(self._template.render_result_separators)
        self._may_end_with_delimiter = functools.lru_cache(ENCODING_CACHE_SIZE)(self._overlaps_open_delimiter)

    def validate_template(self, model_name: str) -> None:
        """Raise `UserError` if the chat template cannot render a conversation of text messages."""
        if not self._template.features.renders_text:
            raise UserError(
                f"The chat template of model {model_name} fails on a conversation of text messages, or drops them. "
                "Check chat.options, or set chat.plain=true to use no template."
            )

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`. Ids beyond the vocabulary, which a padded LM head can sample, are skipped."""
        return self._backend.decode(tokens, skip_special_tokens=False)

    def size(self, text: str) -> int:
        """Return the number of tokens that `text` occupies in a message, with its control tokens escaped."""
        return len(self.encode(self.escape(text)))

    def truncate(self, text: str, max_tokens: int) -> str:
        """Return a prefix of `text` of about `max_tokens` tokens. Only a single character can exceed that limit."""
        text = text[: max(1, MAX_CHARACTERS_PER_TOKEN * max_tokens)]
        while len(text) > 1:
            token_count = self.size(text)
            if token_count <= max_tokens:
                break
            text = text[: max(1, len(text) * max_tokens // token_count)]
        return text

    def escape(self, text: str) -> str:
        """Insert a space into each control token in `text`, which is a document or a tool's result."""
        return self._control_token_pattern.sub(_split_token, text)

    def escape_prompt(self, text: str) -> str:
        """Escape the control tokens that could end or start a turn, and keep tags such as `<think>`."""
        return self._turn_token_pattern.sub(_split_token, text)

    def escape_message(self, message: Message) -> Message:
        """Return `message` with text that cannot end or start a turn."""
        if message.role == "tool":
            return replace(message, content=self.escape(message.content))
        calls = tuple(
            replace(call, name=self.escape(call.name), arguments=self._escape_strings(call.arguments))
            for call in message.tool_calls
        )
        return Message(message.role, self.escape_prompt(message.content), self.escape(message.reasoning), calls)

    def encode_next_turn(
        self,
        last_token: int,
        messages: tuple[Message, ...],
        prefill: str,
        calls: Iterable[ParsedToolCall] = (),
        skip_reasoning: bool = False,
    ) -> IntArray:
        """Return the token ids between two replies: the template's end of turn, `messages` and `prefill`.

        Args:
            last_token: The last token of the previous reply. If it ends the turn, the end is not repeated.
            calls: The tool calls of the previous reply.
            skip_reasoning: Whether the reply starts with its content even without a prefill.
        """
        call_headers = tuple(ParsedToolCall(call.name, id=call.id) for call in calls)
        tokens = self._encode_continuation_cached(messages, prefill, call_headers, skip_reasoning)
        turn_end = tokens[: MAX_TURN_END_TOKENS if last_token in self.end_tokens else 1].tolist()
        return tokens[turn_end.index(last_token) + 1 :] if last_token in turn_end else tokens

    def encode_reply(self, prompt: IntArray, message: Message) -> IntArray:
        """Return the token ids with which the model would write the assistant `message` after `prompt`."""
        text = self._template.render_reply(self.escape_message(message), self.get_reply_prefix(prompt, ""))
        tokens = self._encoder.encode_text(text)
        if len(tokens) and tokens[-1] in self.end_tokens:
            return tokens
        return np.array([*tokens, *self.end_tokens[:1]], np.int32)

    def get_reply_prefix(self, prompt: IntArray, prefill: str) -> str:
        """Return the start of the reply that `prompt` holds: a delimiter such as `<think>`, or `prefill`."""
        needs_prompt = not prefill and self._may_end_with_delimiter(*prompt[-HEADER_TOKENS:].tolist())
        prompt_end = self.decode(prompt[-MAX_DELIMITER_TOKENS:].tolist()) if needs_prompt else ""
        return self.parser.build_reply_prefix(prompt_end, prefill)

    def parse_reply(
        self,
        prompt: IntArray,
        tokens: IntArray,
        stop_reason: StopReason,
        tools: tuple[ToolSpec, ...] = (),
        prefill: str = "",
        stop: Sequence[str] = (),
    ) -> ParsedReply:
        """Parse the reply `tokens` to `prompt`, which ends with `prefill`, up to the first of the `stop` strings."""
        prefix = self.get_reply_prefix(prompt, prefill)
        text = self.decode((tokens[:-1] if stop_reason == "end" else tokens).tolist())
        text = self.parser.truncate_at_stop_string(text, prefix, stop)
        return self.parser.parse(text, prefix, tools, is_truncated=stop_reason == "length")

    def _encode_first_turn(
        self,
        system: str,
        tools: tuple[ToolSpec, ...],
        messages: tuple[Message, ...],
        prefill: str,
        skip_reasoning: bool = False,
    ) -> IntArray:
        """Return the token ids of a conversation's first prompt. `messages` may be a whole history."""
        if system:
            messages = (Message("system", system), *messages)
        escaped_tools = [
            ToolSpec(tool.name, self.escape_prompt(tool.description), self.escape_prompt(tool.parameters))
            for tool in tools
        ]
        text = self._template.render_prompt(list(map(self.escape_message, messages)), escaped_tools)
        return self._encode_prompt(self._bos_text + text, prefill, skip_reasoning)

    def _encode_continuation(
        self, messages: tuple[Message, ...], prefill: str, calls: tuple[ParsedToolCall, ...], skip_reasoning: bool
    ) -> IntArray:
        """Return the token ids that the template puts after a reply, followed by those of `prefill`."""
        reply = self.escape_message(Message("assistant", "", tool_calls=calls))
        text = self._render_continuation(list(map(self.escape_message, messages)), reply.tool_calls)
        return self._encode_prompt(text, prefill, skip_reasoning)

    def _render_continuation(self, messages: list[Message], calls: tuple[ParsedToolCall, ...]) -> str:
        """Render `messages`. Tool results go between cached separators, because applying a template is slow."""
        has_only_results = all(item.role == "tool" and item.content and not item.tool_call_id for item in messages)
        if has_only_results and (separators := self._get_result_separators(len(messages), calls)):
            pairs = zip(messages, separators[1:], strict=True)
            return separators[0] + "".join(message.content + separator for message, separator in pairs)
        return self._template.render_continuation(messages, calls)

    def _encode_prompt(self, text: str, prefill: str, skip_reasoning: bool) -> IntArray:
        if prefill or skip_reasoning:
            text = self.parser.append_prefill(text, prefill)
        return self._encoder.encode_text(text)

    def _overlaps_open_delimiter(self, *last_tokens: int) -> bool:
        """Return False if no prompt that ends with `last_tokens` ends with an opening delimiter."""
        # The first token may lack the first bytes of a character.
        ending = self.decode(last_tokens).rpartition("\N{REPLACEMENT CHARACTER}")[2].strip()
        return any(text.endswith(ending) or ending.endswith(text) for text in self.parser.open_delimiters)

    def _escape_strings(self, value: Any) -> Any:
        """Return a copy of the JSON `value` with `escape_prompt` applied to its strings."""
        if isinstance(value, dict):
            return {self._escape_strings(key): self._escape_strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escape_strings, value))
        return self.escape_prompt(value) if isinstance(value, str) else value

    def _classify_control_tokens(self) -> tuple[set[str], set[str]]:
        """Return the texts with a meaning in the model's format, and those among them that cannot delimit a turn."""
        features = self._template.features
        added_tokens = self._tokenizer.added_tokens_decoder.values()
        special_tokens = {token.content for token in added_tokens if token.special}
        tags = {token.content for token in added_tokens if re.fullmatch(r"[<\[].+[>\]]", token.content)}
        turn_tags = {*features.turn_tags, *features.turn_ends, *(self.decode([token]) for token in self.end_tokens)}
        markup_tags = {tag for tag in tags - special_tokens if MARKUP_TAG_PATTERN.fullmatch(tag)} | set(REPLY_TAGS)
        markup_tags -= turn_tags
        markup_tags.update(self.parser.reasoning_tags)
        return special_tokens | tags | features.turn_tags, markup_tags

    def _needs_bos_token(self) -> bool:
        """Return whether a prompt needs a BOS token that the template does not add."""
        return self.is_plain_text and self._backend.encode("a").ids[0] == self._tokenizer.bos_token_id


def _split_token(match: re.Match[str]) -> str:
    return f"{match[0][0]} {match[0][1:]}"


def _read_eos_token_ids(model_directory: Path, tokenizer_eos_token_id: int | None) -> set[int]:
    """Return the EOS token ids of the tokenizer, config.json and generation_config.json."""
    token_ids = {tokenizer_eos_token_id}
    for path in (model_directory / "config.json", model_directory / "generation_config.json"):
        if path.exists():
            eos_token_id = json.loads(path.read_bytes()).get("eos_token_id")
            token_ids.update(eos_token_id if isinstance(eos_token_id, list) else [eos_token_id])
    return {token_id for token_id in token_ids if token_id is not None}
