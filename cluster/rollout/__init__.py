"""Manages rollouts from the driver: actor pools, admission control and evaluation."""
