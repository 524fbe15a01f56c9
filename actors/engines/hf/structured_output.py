"""Constrained decoding to a JSON Schema for the transformers engine, with llguidance."""

from typing import Any

import llguidance
import llguidance.hf
import torch
from torch import Tensor

from marl.errors import UserError
from marl.models.hub import load_tokenizer

JSON_WHITESPACE_OPTIONS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""The spacing that models normally use. With flexible whitespace, small models emit it until they reach max_tokens."""


class Grammar:
    """The state of constrained decoding for one request."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def mask_logits(self, logits: Tensor) -> Tensor:
        """Return `logits` [vocab size] with -inf for each token that the grammar does not allow next."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)]
        return logits.masked_fill(allowed.to(logits.device) == 0, -torch.inf)

    def accept_token(self, token: int) -> None:
        """Advance the grammar by the sampled `token`."""
        self._matcher.consume_token(token)


class GrammarCompiler:
    """Compiles JSON Schemas for one model's tokenizer."""

    def __init__(self, model_directory: str, vocab_size: int, end_tokens: tuple[int, ...]) -> None:
        tokenizer = load_tokenizer(model_directory)
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, max(vocab_size, len(tokenizer)), list(end_tokens))

    def compile_schema(self, schema: str) -> Grammar:
        """Return a new grammar for the JSON text `schema`. Raise UserError if llguidance rejects the schema."""
        definition = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=JSON_WHITESPACE_OPTIONS)
        matcher = llguidance.LLMatcher(self._tokenizer, definition, log_level=0)
        if matcher.is_error():
            raise UserError(
                f"The request's JSON schema is invalid or unsupported: {matcher.get_error().splitlines()[0]}"
            )
        return Grammar(matcher)
