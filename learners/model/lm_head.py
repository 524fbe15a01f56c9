"""A memory-efficient LM head that computes log-probabilities and entropies only for the target tokens."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from learners.model.cpu_layers import BlockwiseLmHead


class ChunkedLmHead:
    """Applies a model's LM head in chunks of tokens, and recomputes each chunk's logits during backward.

    Entropies have a gradient only with `trains_entropy`.
    """

    def __init__(self, model: Any, compiled: bool, trains_entropy: bool) -> None:
        self._trains_entropy = trains_entropy
        config = model.config.get_text_config()
        self._linear: nn.Linear = model.get_output_embeddings()
        # Cohere and Falcon-H1 models multiply their logits, Granite models divide them, and Gemma models soft-cap them.
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", 1)
        self._logit_scale = multiplier / (getattr(config, "logits_scaling", None) or 1)
        self._soft_cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        self._supports_blockwise = not (compiled or trains_entropy or self._soft_cap) and self._linear.bias is None
        max_logit_count = 1 << (28 if compiled else 24)
        self._chunk_size = max(1, max_logit_count // config.vocab_size)
        self._chunk_function = torch.compile(self._compute_chunk, dynamic=True) if compiled else self._compute_chunk

    def __call__(self, hidden_states: Tensor, tokens: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities [N] of `tokens` [N] and the entropies [N], at `temperatures` [N].

        `hidden_states` has shape [N, hidden size].
        """
        scales = self._logit_scale / temperatures
        if self._supports_blockwise and hidden_states.is_cpu and hidden_states.dtype == torch.float32:
            return BlockwiseLmHead.apply(hidden_states * scales[:, None], self._linear.weight, tokens)
        chunks = zip(*(tensor.split(self._chunk_size) for tensor in (hidden_states, tokens, scales)), strict=True)
        results = [
            checkpoint(self._chunk_function, self._linear.weight, self._linear.bias, *chunk, use_reentrant=False)
            for chunk in chunks
        ]
        logprobs, entropies = zip(*results, strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    def _compute_chunk(
        self, weight: Tensor, bias: Tensor | None, hidden_states: Tensor, tokens: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the token log-probabilities and the entropies of one chunk, in float32."""
        logits = nn.functional.linear(hidden_states, weight, bias).float()
        if self._soft_cap:
            logits = torch.tanh(logits / self._soft_cap) * self._soft_cap
        logprobs = (logits * scales[:, None]).log_softmax(-1)
        token_logprobs = logprobs.gather(1, tokens[:, None])[:, 0]
        with contextlib.nullcontext() if self._trains_entropy else torch.no_grad():
            return token_logprobs, -torch.linalg.vecdot(logprobs.exp(), logprobs)
