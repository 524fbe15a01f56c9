"""Sandboxed execution of model-generated Python code."""
