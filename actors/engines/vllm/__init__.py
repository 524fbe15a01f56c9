"""The inference engine that wraps vLLM. It is the default on GPUs."""

WORKSPACE_BYTES = 3 << 30
"""The part of an engine's GPU memory that is reserved for activations, CUDA graphs and the CUDA context."""
