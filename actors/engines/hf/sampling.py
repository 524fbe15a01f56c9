"""Samples the next token, under a request's temperature, top-k, top-p, allowed tokens and grammar."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from actors.engines.hf.structured_output import Grammar
from marl.engine import Request


class BatchSampler:
    """Samples from one forward pass. Requests that share a row and their settings also share a distribution."""

    def __init__(self, logits_by_row: Mapping[int, Tensor]) -> None:
        self._logits_by_row = logits_by_row
        self._distributions: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def sample_token(self, row: int, request: Request, grammar: Grammar | None, uniform: float) -> tuple[int, float]:
        """Return the token that `uniform`, a random number in [0, 1), selects at `row`, and its log-probability."""
        key = (row, request.temperature, request.top_p, request.top_k, request.allowed_tokens, grammar)
        if key not in self._distributions:
            logits = self._logits_by_row[row]
            self._distributions[key] = compute_distribution(grammar.mask_logits(logits) if grammar else logits, request)
        logprobs, cdf = self._distributions[key]
        token = int(torch.searchsorted(cdf, (1 - uniform) * cdf[-1]))
        return token, float(logprobs[token])


def compute_distribution(logits: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities [vocab size] and the CDF [vocab size] to sample from.

    At temperature 0, the CDF selects the argmax and the log-probabilities are those at temperature 1.
    """
    if request.allowed_tokens:
        mask = torch.full_like(logits, -torch.inf)
        mask[list(request.allowed_tokens)] = 0
        logits = logits + mask
    logprobs = (logits.float() / (request.temperature or 1)).log_softmax(-1)
    if logprobs[0].isnan():
        raise RuntimeError("The model's logits are not finite: its weights were not loaded or have diverged.")
    if not request.temperature:
        return logprobs, (torch.arange(len(logits), device=logits.device) >= logprobs.argmax()).float()
    if request.top_k or request.top_p < 1:
        logprobs = _truncate_distribution(logprobs, request.top_p, request.top_k)
    return logprobs, logprobs.exp().cumsum(-1)


def _truncate_distribution(logprobs: Tensor, top_p: float, top_k: int) -> Tensor:
    """Renormalize over the `top_k` likeliest tokens, and then over the fewest of those whose mass reaches `top_p`."""
    vocab_size = len(logprobs)
    # The tokens below this probability have less than 1 - top_p of the mass together, so they need not be sorted.
    candidate_count = top_k or int((logprobs.exp() >= (1 - top_p) / vocab_size).sum())
    top_logprobs, token_ids = logprobs.topk(min(candidate_count, vocab_size))
    probabilities = top_logprobs.softmax(-1) if top_k else top_logprobs.exp()
    is_selected = probabilities.cumsum(-1) - probabilities < top_p
    truncated = torch.full_like(logprobs, -torch.inf)
    truncated[token_ids[is_selected]] = top_logprobs[is_selected].log_softmax(-1)
    return truncated
