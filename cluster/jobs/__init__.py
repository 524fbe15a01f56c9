"""Submits training runs through the Ray Jobs API."""
