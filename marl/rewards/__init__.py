"""Reward functions, which score an answer to a task. `marl.rewards.scorer` builds the reward that a config names."""

from marl.rewards.qa_metrics import compute_strict_f1, exact_match, f1

GRADER_VERSION = "2"
"""Raise it when a built-in reward scores an answer differently, so that scores are not compared across the change."""

__all__ = ["GRADER_VERSION", "compute_strict_f1", "exact_match", "f1"]
