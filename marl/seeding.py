"""Deterministic derivation of random seeds."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Return a 56-bit seed that depends only on `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
