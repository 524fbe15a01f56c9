"""Request and response bodies. Their docstrings become the descriptions in the OpenAPI document."""

import itertools
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from marl.config.refine import RefineMethod
from marl.gateway.chat_completions import MAX_CHOICES, ChatMessage, StreamOptions, parse_stop_strings
from marl.gateway.protocol import PositiveCount, StopStrings
from marl.records import Passage, Task
from marl.text.unicode import replace_surrogates

SYSTEM_ROLES = ("system", "developer")
MAX_PASSAGES_PER_REQUEST = 100_000
UNSUPPORTED_PARAMETER_DEFAULTS: dict[str, Any] = {
    "tools": [],
    "functions": [],
    "logprobs": False,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "audio": None,
    "moderation": None,
}
"""Chat parameters that would change the response format. Each is accepted only as null or with this default value."""


class StrictBody(BaseModel):
    """Base class of bodies that reject unknown fields, NaN and infinities."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class RefinementOptions(StrictBody):
    """The refinement method and its budgets. The server lowers each budget to its configured limit."""

    method: RefineMethod = "marine"
    calls: PositiveCount | None = None
    tokens: PositiveCount | None = None
    seconds: float | None = Field(default=None, gt=0)


class BaseRequest(StrictBody):
    """The parameters of every request that runs an episode."""

    stream: bool | None = False
    temperature: float | None = Field(default=None, ge=0, le=10)
    """The sampling temperature of every role. Defaults to `eval.temperature`."""
    top_p: float | None = Field(default=None, ge=0, le=1)
    """The top-p threshold of every role. Defaults to `eval.top_p`."""
    top_k: int | None = Field(default=None, ge=-1, le=1 << 30)
    """The top-k limit of every role, or 0 or -1 for none. Defaults to `eval.top_k`."""
    seed: int | None = None
    refine: RefinementOptions | None = None


class ResearchRequest(BaseRequest):
    question: str = Field(min_length=1)


class ChatRequest(BaseRequest):
    """Parameters that would change the response format are rejected. Other unlisted parameters are ignored."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    """Ignored, because a server runs one team."""
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    n: int | None = Field(default=1, ge=1, le=MAX_CHOICES)
    """The number of choices. Each is an episode of its own."""
    stream_options: StreamOptions | None = None
    max_tokens: PositiveCount | None = None
    max_completion_tokens: PositiveCount | None = None
    stop: StopStrings | str | None = None

    @model_validator(mode="after")
    def _validate_last_message(self) -> Self:
        if not self._dialogue or self._dialogue[-1].role != "user":
            raise ValueError("the last item of messages must have the role 'user'")
        return self

    @property
    def question(self) -> str:
        """The last message's text, preceded by a transcript of any earlier messages."""
        *history, last_message = self._dialogue
        lines = [f"{message.role.title()}: {message.text}" for message in history if message.text]
        if lines and last_message.text.strip():
            return "\n".join([*lines, f"User: {last_message.text}"])
        return last_message.text

    @property
    def task(self) -> Task:
        """The task of the request. It has `messages` if there is a system message or a history."""
        system_texts = [message.text for message in self.messages if message.role in SYSTEM_ROLES]
        turns = [("system", text) for text in system_texts if text]
        for message in self._dialogue:
            if message.text:
                # The team did not call the client's tools, so their results are input like any other.
                is_tool = message.role not in ("user", "assistant")
                turns.append(("user", f"Tool: {message.text}") if is_tool else (message.role, message.text))
        # Many chat templates accept only one system message, and only alternating roles after it.
        messages = [
            {"role": role, "content": replace_surrogates("\n\n".join(text for _, text in group))}
            for role, group in itertools.groupby(turns, key=lambda turn: turn[0])
        ]
        return Task("0", self.question, messages=messages if len(turns) > 1 else [])

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """The non-empty strings in `stop`."""
        return parse_stop_strings(self.stop)

    @property
    def unsupported_parameter(self) -> str | None:
        """The name of the first unsupported parameter that has a non-default value, or None."""
        extra_parameters = self.model_extra or {}
        for name, default in UNSUPPORTED_PARAMETER_DEFAULTS.items():
            if extra_parameters.get(name) not in (None, default):
                return name
        return None

    @property
    def _dialogue(self) -> list[ChatMessage]:
        """The messages without system prompts."""
        return [message for message in self.messages if message.role not in SYSTEM_ROLES]


class RetrieveRequest(BaseModel):
    queries: list[str] = Field(max_length=MAX_PASSAGES_PER_REQUEST, fail_fast=True)
    topk: int | None = Field(default=None, ge=0, le=1000)
    """The number of passages per query. Defaults to `search.top_k`."""
    return_scores: bool = False


class CompletionUsage(BaseModel):
    """Token counts, summed over every turn of every role."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]


class ResearchResponse(BaseModel):
    type: Literal["done"] = "done"
    answer: str
    sources: list[Passage]
    trace: dict[str, Any]
    usage: CompletionUsage
    version: str


class AssistantMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str
    refusal: None = None


class CompletionChoice(BaseModel):
    index: int = 0
    message: AssistantMessage
    logprobs: None = None
    finish_reason: Literal["stop", "length"]


class ChatResponse(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    system_fingerprint: str
    """The version of the team that answered."""
    choices: list[CompletionChoice]
    usage: CompletionUsage


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(BaseModel):
    error: ErrorDetail
