"""Settings for `marl serve`."""

from typing import Annotated

from pydantic import Field

from marl.config.base import BaseConfig
from marl.config.metadata import Affects


class ServeConfig(BaseConfig):
    name: Annotated[str, Affects.NEITHER] = Field(default="marl", pattern=r"^[\w.-]{1,128}$")
    """The model name that the server reports in `/v1/models` and in responses."""
    requests: Annotated[int, Affects.NEITHER] = Field(default=256, ge=1, le=100_000)
    """The maximum number of concurrent requests. Further requests are rejected with status 429."""
    seconds: Annotated[float, Affects.NEITHER] = Field(default=600, gt=0, le=86400)
    """The timeout in seconds for the episode of one request."""
    block_timeout: Annotated[float, Affects.NEITHER] = Field(default=2, gt=0)
    """The time in seconds for which a workflow may block the event loop before its request fails with status 500."""
    request_kib: Annotated[int, Affects.NEITHER] = Field(default=1024, ge=1)
    """The maximum size of a request, in KiB."""
    refine_calls: Annotated[int, Affects.NEITHER] = Field(default=64, ge=0)
    """The maximum `refine.calls` that a request may set. 0 rejects requests for refinement."""
    refine_tokens: Annotated[int, Affects.NEITHER] = Field(default=1_000_000, ge=1)
    """The maximum `refine.tokens` that a request may set."""
    show_prompts: Annotated[bool, Affects.NEITHER] = False
    """Whether the traces of `/v1/research` and the served page include the messages that the workflow sends to each
    role. Any client can then read them."""
    overlap: Annotated[bool | None, Affects.NEITHER] = None
    """Whether a new version starts while the old one still serves. If false, requests wait while the new version
    loads. By default true if enough GPUs are free."""
