"""Conversion of dataset rows to tasks, and the held-out split."""
