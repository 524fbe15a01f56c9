"""Inputs to inference: chat tokenization, the OpenAI-compatible client and weight transfer."""
