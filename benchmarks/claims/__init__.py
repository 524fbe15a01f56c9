"""Compares MARS and MARFT with their controls, on two synthetic tasks and a tiny model."""
