"""Comparisons with verl and TRL. Each trainer runs in a process of its own."""
