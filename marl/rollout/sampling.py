"""Top-p and top-k sampling for evaluation and serving. Training always samples from the full distribution."""

from dataclasses import replace

from marl.agents.team import RolloutDependencies
from marl.engine import Generate
from marl.inference.openai_client import OpenAIChatClient


def bind_truncation(dependencies: RolloutDependencies, top_p: float, top_k: int) -> RolloutDependencies:
    """Return `dependencies` with engines and endpoints that apply `top_p` and `top_k` to every request."""
    if top_p == 1 and not top_k:
        return dependencies

    def bind_engine(engine: Generate | OpenAIChatClient) -> Generate | OpenAIChatClient:
        if isinstance(engine, OpenAIChatClient):
            return engine.bind_truncation(top_p, top_k)
        return lambda request: engine(replace(request, top_p=top_p, top_k=top_k))

    return replace(dependencies, engines={role: bind_engine(engine) for role, engine in dependencies.engines.items()})
