"""The built-in implementations of `marl.engine.Engine`."""

ENGINES = {
    "transformers": "actors.engines.hf.engine:TransformersEngine",
    "vllm": "actors.engines.vllm.engine:VllmEngine",
}
"""The import path for each built-in value of `engine.kind`. They are imported lazily, because vLLM is optional."""
