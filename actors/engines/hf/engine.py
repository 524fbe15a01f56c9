"""An inference engine that runs a transformers model with continuous batching and a prefix cache."""

import asyncio
import functools
import random
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actors.engines.hf.multi_lora import MultiLoraWeights
from actors.engines.hf.prefix_cache import CachedSequence, ForwardBatch, PrefixCache
from actors.engines.hf.prompt_lookup import propose_draft
from actors.engines.hf.recurrent_cache import RecurrentPrefixCache
from actors.engines.hf.sampling import BatchSampler
from actors.engines.hf.sequence_cache import SequenceCache
from actors.engines.hf.structured_output import Grammar, GrammarCompiler
from actors.engines.hf.thread_limiter import ThreadLimiter
from actors.engines.hf.weight_offload import WeightOffload
from marl.engine import EngineSpec, Reply, Request
from marl.errors import UserError
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.weight_transfer import WeightFile
from marl.models.dimensions import ModelDimensions
from marl.models.loader import load_model
from marl.models.recurrent_layers import get_recurrent_layers
from marl.records import FloatArray, IntArray, StopReason
from marl.system.heap import trim_heap

DEFAULT_CACHE_BYTES = 1 << 30
MAX_DEFAULT_CACHE_TOKENS = 1 << 20
DEFAULT_MAX_BATCH_SIZE = 128
PREFILL_TOKEN_LIMIT = 1024
"""Once a forward pass has this many tokens, no further prompt is added to it."""
DRAFT_TOKEN_LIMIT = 32
"""Drafts fill a forward pass up to this many tokens. Most of such a small pass is spent reading the weights."""


@dataclass(eq=False)
class RequestState:
    """The progress of one in-flight request."""

    request: Request
    future: asyncio.Future[Reply]
    sequence: CachedSequence
    """The prompt, followed by the tokens sampled so far."""
    rng: random.Random
    grammar: Grammar | None = None
    logprobs: list[float] = field(default_factory=list)
    cached_token_count: int | None = None
    """The number of prompt tokens that were cached when the request was first scheduled, or None until then."""
    stop_reason: StopReason | None = None


class TransformersEngine:
    """Implements `marl.engine.SleepingEngine` with a transformers model."""

    def __init__(self, spec: EngineSpec) -> None:
        _validate_spec(spec)
        model = load_model(spec.model, spec.dtype, for_decoding=True).requires_grad_(False)
        model.to("cuda" if spec.memory_share else "cpu")
        self._weights: dict[str, Tensor] = dict(model.named_parameters())
        self._weight_offload = WeightOffload(self._weights.values(), discards_values=spec.poisoned)
        if spec.poisoned:
            self._weight_offload.release_weights()
        self._is_awake = asyncio.Event()
        self._is_awake.set()
        self._adapters = MultiLoraWeights(model, spec.adapters)
        cache_class = _select_cache_class(model)
        self._cache = cache_class(model, _compute_cache_capacity(spec, model.dtype.itemsize), self._adapters)
        self._max_batch_size = spec.args.get("max_batch", DEFAULT_MAX_BATCH_SIZE)
        self._tokenizer = ChatTokenizer(spec.model)
        vocab_size = model.get_output_embeddings().weight.shape[0]
        self._get_grammar_compiler = functools.cache(
            lambda: GrammarCompiler(spec.model, vocab_size, self._tokenizer.end_tokens)
        )
        self._waiting: deque[RequestState] = deque()
        self._running: list[RequestState] = []
        self._decode_task: asyncio.Task[None] | None = None
        # A single thread does all work on the model, so a weight update always falls between two forward passes.
        self._executor = ThreadPoolExecutor(1, initializer=torch.set_grad_enabled, initargs=(False,))
        self._thread_limiter = ThreadLimiter()
        self._mapped_weights: dict[str | None, np.ndarray] = {}
        trim_heap()  # Loading has freed the poisoned weights, and the temporaries of their conversion.

    async def generate(self, request: Request) -> Reply:
        slots = np.empty(len(request.prompt) + request.max_tokens, dtype=np.int64)
        sequence = CachedSequence(request.prompt.tolist(), slots, self._adapters.get_adapter_id(request.adapter))
        state = RequestState(request, asyncio.get_running_loop().create_future(), sequence, random.Random(request.seed))
        if request.schema:
            state.grammar = await self._run_in_model_thread(self._compile_schema, request.schema)
        self._waiting.append(state)
        if self._decode_task is None or self._decode_task.done():
            self._decode_task = asyncio.create_task(self._run_decode_loop())
        return await state.future

    async def load(self, weights: WeightFile, adapter: str | None = None) -> None:
        await self._run_in_model_thread(self._load_weights, weights, adapter)

    async def score(self, tokens: IntArray, adapter: str | None = None) -> FloatArray:
        adapter_id = self._adapters.get_adapter_id(adapter)
        return await self._run_in_model_thread(self._compute_logprobs, tokens.tolist(), adapter_id)

    async def release_memory(self) -> None:
        self._is_awake.clear()
        await self._run_in_model_thread(self._cache.release_memory)
        await self._run_in_model_thread(self._weight_offload.release_weights)

    async def restore_memory(self, weights: Mapping[str | None, WeightFile]) -> None:
        await self._run_in_model_thread(self._weight_offload.restore_weights)
        for adapter, file in weights.items():
            await (self.load(file, adapter) if adapter else self.load(file))
        self._is_awake.set()

    async def trim_memory(self) -> None:
        """Free the KV cache, and return its memory to the operating system."""
        await self._run_in_model_thread(self._cache.release_memory)
        await self._run_in_model_thread(trim_heap)

    async def close(self) -> None:
        self._executor.shutdown()

    async def _run_in_model_thread[T](self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *args)

    def _compile_schema(self, schema: str) -> Grammar:
        return self._get_grammar_compiler().compile_schema(schema)

    async def _run_decode_loop(self) -> None:
        """Run forward passes until no request is left. An error in one pass fails all running requests."""
        while self._running or self._waiting:
            await self._is_awake.wait()
            while self._waiting and len(self._running) < self._max_batch_size:
                state = self._waiting.popleft()
                if not state.future.cancelled():
                    self._running.append(state)
            if not self._running:
                return
            failure = None
            try:
                await self._run_in_model_thread(self._sample_next_tokens, self._running)
            except Exception as error:
                self._cache.clear()
                failure = error
            for state in self._running:
                if state.future.done():  # The caller has canceled the request.
                    continue
                if failure:
                    state.future.set_exception(failure)
                elif state.stop_reason:
                    tokens = np.array(state.sequence.tokens[len(state.request.prompt) :], dtype=np.int32)
                    logprobs = np.array(state.logprobs, dtype=np.float32)
                    state.future.set_result(Reply(tokens, logprobs, state.stop_reason, state.cached_token_count or 0))
            self._running = [state for state in self._running if not state.future.done()]

    def _sample_next_tokens(self, running: list[RequestState]) -> None:
        """Run one forward pass for the requests that fit in the cache, or clear the cache if none fits.

        Each request samples one token, and one more for each token of its draft that it samples. A draft therefore
        changes only the number of passes and the rounding of logits.
        """
        batch, rows = self._schedule_requests(running)
        if not rows:
            self._cache.clear()
            return
        self._schedule_drafts(batch, rows)
        self._thread_limiter.set_thread_count(len(batch.tokens))
        distinct_rows = sorted({row for request_rows in rows.values() for row in request_rows})
        sampler = BatchSampler(dict(zip(distinct_rows, self._cache.compute_logits(batch, distinct_rows), strict=True)))
        for state, (row, *draft_rows) in rows.items():
            self._sample_token(state, sampler, row)
            for draft_row in draft_rows:
                if state.stop_reason or state.sequence.tokens[-1] != batch.tokens[draft_row]:
                    break
                self._sample_token(state, sampler, draft_row)

    def _sample_token(self, state: RequestState, sampler: BatchSampler, row: int) -> None:
        """Extend the request by a token from the logits of `row`."""
        token, logprob = sampler.sample_token(row, state.request, state.grammar, state.rng.random())
        state.sequence.tokens.append(token)
        state.logprobs.append(logprob)
        if state.grammar:
            state.grammar.accept_token(token)
        state.stop_reason = self._get_stop_reason(state.request, state.sequence.tokens)

    def _schedule_requests(self, running: list[RequestState]) -> tuple[ForwardBatch, dict[RequestState, list[int]]]:
        """Return the next batch, filled oldest request first, and the row that predicts each request's next token."""
        cache = self._cache
        batch = ForwardBatch()
        rows = {}
        for state in running:
            uncached_count = cache.match_prefix(state.sequence)
            is_prefill = uncached_count > 1
            # Prefill leaves a quarter of the cache for decoding. Otherwise the cache would be cleared at every token.
            slot_limit = cache.capacity * 3 // 4 if is_prefill else cache.capacity
            if cache.used_slot_count + uncached_count > slot_limit:
                continue
            if is_prefill and len(batch.tokens) >= PREFILL_TOKEN_LIMIT:
                continue
            if state.cached_token_count is None:
                state.cached_token_count = len(state.sequence.tokens) - uncached_count
            rows[state] = [cache.schedule_sequence(state.sequence, batch)]
        return batch, rows

    def _schedule_drafts(self, batch: ForwardBatch, rows: dict[RequestState, list[int]]) -> None:
        """Fill a small `batch` with a draft for each request, and append each draft's rows to the request's `rows`."""
        cache = self._cache
        max_length = DRAFT_TOKEN_LIMIT // len(batch.tokens) - 1
        if max_length < 1 or not cache.supports_drafts or cache.used_slot_count + DRAFT_TOKEN_LIMIT > cache.capacity:
            return
        for state, request_rows in rows.items():
            tokens = state.sequence.tokens
            draft: list[int] = []
            for token in propose_draft(tokens)[:max_length]:
                if self._get_stop_reason(state.request, [*tokens, *draft, token]):
                    break
                draft.append(token)
            request_rows += cache.schedule_draft(state.sequence, draft, batch)

    def _get_stop_reason(self, request: Request, tokens: list[int]) -> StopReason | None:
        """Return why `request` is finished after `tokens`, which include its prompt, or None if it continues."""
        generated_count = len(tokens) - len(request.prompt)
        if tokens[-1] in request.end_tokens:
            return "end"
        if request.stop:
            # Every token has at least one byte, so a stop string that ends in the last token starts within this many.
            lookback = 1 + max(len(stop.encode()) for stop in request.stop)
            suffix = self._tokenizer.decode(tokens[-min(lookback, generated_count) :])
            if any(stop in suffix for stop in request.stop):
                return "string"
        return "length" if generated_count == request.max_tokens else None

    def _load_weights(self, weights: WeightFile, adapter: str | None) -> None:
        """Load `weights` into the model or into `adapter`, and clear the prefix cache.

        On a CPU the model uses the file in place, so that a node's engines share one copy. While the node applies an
        update, a forward pass can then read both versions, and its log-probabilities are those that it sampled from.
        """
        if adapter not in self._mapped_weights:
            self._mapped_weights[adapter] = weights.map()
        for name, tensor in weights.tensors(self._mapped_weights[adapter]):
            if adapter:
                self._adapters.get_weights(adapter)[name].copy_(tensor)
            else:
                self._weights[name].data = tensor.to(self._weights[name])
        self._cache.clear()

    def _compute_logprobs(self, tokens: list[int], adapter_id: int) -> FloatArray:
        """Return the log-probability of each token after the first."""
        self._cache.clear()  # Cached tokens would not be recomputed, so they would have no logits.
        sequence = CachedSequence(tokens[:-1], np.empty(len(tokens), dtype=np.int64), adapter_id)
        batch = ForwardBatch()
        self._cache.match_prefix(sequence)
        self._cache.schedule_sequence(sequence, batch)
        rows = range(len(tokens) - 1)
        logprobs = self._cache.compute_logits(batch, rows).float().log_softmax(-1)
        return logprobs[rows, tokens[1:]].cpu().numpy()


def _validate_spec(spec: EngineSpec) -> None:
    """Raise UserError if `spec` has settings that the transformers engine does not support."""
    unknown_names = spec.args.keys() - {"cache_tokens", "max_batch"}
    if unknown_names:
        raise UserError(
            f"The transformers engine does not support engine.args.{min(unknown_names)}. "
            "It accepts only cache_tokens and max_batch."
        )
    for name, value in spec.args.items():
        if not (isinstance(value, int) and value > 0):
            raise UserError(f"engine.args.{name} must be a positive integer, but it is {value!r}.")
    if spec.tensor_parallel > 1:
        raise UserError(
            f"The transformers engine does not support tensor_parallel={spec.tensor_parallel}. Set engine.kind=vllm."
        )


def _select_cache_class(model: Any) -> type[PrefixCache]:
    """Return the cache that shares the most computation for `model`."""
    if not model.shares_prefixes:
        return SequenceCache
    return RecurrentPrefixCache if get_recurrent_layers(model) else PrefixCache


def _compute_cache_capacity(spec: EngineSpec, itemsize: int) -> int:
    """Return the KV cache's capacity in tokens, which is at least twice `spec.max_context`."""
    dimensions = ModelDimensions.from_pretrained(spec.model)
    bytes_per_token = max(1, 2 * dimensions.layer_count * dimensions.key_width * itemsize)
    default_capacity = min(DEFAULT_CACHE_BYTES // bytes_per_token, MAX_DEFAULT_CACHE_TOKENS)
    return max(2 * spec.max_context, spec.args.get("cache_tokens", default_capacity))
