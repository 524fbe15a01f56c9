"""Draft tokens for speculative decoding, copied from earlier in the same sequence."""

import numpy as np

MAX_MATCH_LENGTH = 4
DRAFT_TOKENS_PER_MATCHED_TOKEN = 2
"""A longer match is more likely to continue, so it gets a longer draft."""


def propose_draft(tokens: list[int]) -> list[int]:
    """Return the tokens that followed the last earlier occurrence of the longest suffix of `tokens` that has one."""
    sequence = np.array(tokens)
    match_ends = np.arange(1, len(tokens))
    draft: list[int] = []
    for length in range(1, min(MAX_MATCH_LENGTH, len(tokens)) + 1):
        match_ends = match_ends[(match_ends >= length) & (sequence[match_ends - length] == tokens[-length])]
        if not len(match_ends):
            break
        draft = tokens[match_ends[-1] : match_ends[-1] + DRAFT_TOKENS_PER_MATCHED_TOKEN * length]
    return draft
