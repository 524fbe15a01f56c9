"""Text utilities that depend on no other part of marl."""
