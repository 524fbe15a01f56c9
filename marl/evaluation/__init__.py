"""Evaluation: metrics, confidence intervals, stored predictions and paired comparisons."""
