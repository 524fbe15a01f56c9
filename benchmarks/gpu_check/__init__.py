"""`make gpu-check`: the GPU and vLLM tests side by side, then MARS training steps. It needs no network."""
