"""Handlers of the routes that run an episode. They respond with JSON or with server-sent events (SSE)."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response, StreamingResponse

from marl.gateway.chat_completions import format_completion_stream
from marl.records import Task
from serve.api.dispatcher import RequestDispatcher
from serve.api.errors import ApiError
from serve.api.schemas import (
    AssistantMessage,
    ChatRequest,
    ChatResponse,
    CompletionChoice,
    CompletionUsage,
    ResearchRequest,
)
from serve.deployment.handle_calls import EventCallback, stream_progress
from serve.deployment.messages import WorkflowResult
from serve.http_server import AsciiJsonResponse, encode_json

KEEPALIVE_INTERVAL_SECONDS = 15
SSE_KEEPALIVE = ": working\n\n"
"""An SSE comment, which prevents proxies from closing an idle stream."""


async def handle_chat(dispatcher: RequestDispatcher, request: ChatRequest) -> Response:
    """Run `request.n` episodes and return their answers as a chat completion.

    A workflow has no answer until it returns, so a stream carries the entire answer in one chunk.
    """
    parameter = request.unsupported_parameter
    if parameter:
        message = (
            f"Unsupported parameter: '{parameter}'. Remove it: "
            "the server returns only text, and calls only the tools in its config."
        )
        raise ApiError(400, "unsupported_parameter", message, parameter)
    completion_id = f"chatcmpl-{uuid.uuid4().hex}"
    created = int(time.time())
    model_name = dispatcher.deployed.config.serve.name

    async def create_completion(_on_event: EventCallback | None = None) -> ChatResponse:
        max_tokens = request.max_completion_tokens or request.max_tokens
        episodes = await dispatcher.run_episodes(
            request.task, request, request.n or 1, stop_strings=request.stop_strings, max_tokens=max_tokens
        )
        results = [result for result, _ in episodes]
        _, version = episodes[0]
        return ChatResponse(
            id=completion_id,
            created=created,
            model=model_name,
            system_fingerprint=version,
            choices=[_build_choice(index, result) for index, result in enumerate(results)],
            usage=_build_usage(*results),
        )

    if not request.stream:
        return AsciiJsonResponse((await create_completion()).model_dump())
    progress = stream_progress(create_completion, KEEPALIVE_INTERVAL_SECONDS)
    # Delay the response headers, so that an episode that fails early gets an HTTP error status.
    first_update = await anext(progress)

    async def generate_events() -> AsyncIterator[str]:
        is_final, completion = first_update
        try:
            while not is_final:
                yield SSE_KEEPALIVE
                is_final, completion = await anext(progress)
        except ApiError as error:
            yield _format_event(error.body)
            return
        yield format_completion_stream(completion.model_dump(), request.stream_options)

    return _build_stream_response(generate_events())


async def handle_research(dispatcher: RequestDispatcher, request: ResearchRequest) -> Response:
    """Run an episode and return its answer, sources and trace. A stream first sends each turn, tool call and note."""

    async def run_research(on_event: EventCallback | None = None) -> dict[str, Any]:
        result, version = await dispatcher.run_episode(
            Task("0", request.question), request, on_event, include_trace=True
        )
        return {
            "type": "done",
            "answer": result.answer,
            "sources": result.sources,
            "trace": result.trace,
            "usage": _build_usage(result).model_dump(),
            "version": version,
        }

    async def generate_events() -> AsyncIterator[str]:
        try:
            async for _, event in stream_progress(run_research, KEEPALIVE_INTERVAL_SECONDS):
                yield _format_event(event) if event else SSE_KEEPALIVE
        except ApiError as error:
            yield _format_event({"type": "error", "message": str(error)})

    if request.stream:
        return _build_stream_response(generate_events())
    return AsciiJsonResponse(await run_research())


def _build_choice(index: int, result: WorkflowResult) -> CompletionChoice:
    message = AssistantMessage(content=result.answer)
    return CompletionChoice(index=index, message=message, finish_reason="length" if result.is_truncated else "stop")


def _build_usage(*results: WorkflowResult) -> CompletionUsage:
    prompt_tokens = sum(result.prompt_tokens for result in results)
    reply_tokens = sum(result.reply_tokens for result in results)
    return CompletionUsage(
        prompt_tokens=prompt_tokens,
        completion_tokens=reply_tokens,
        total_tokens=prompt_tokens + reply_tokens,
        prompt_tokens_details={"cached_tokens": sum(result.cached_tokens for result in results)},
    )


def _format_event(data: Any) -> str:
    return f"data: {encode_json(data)}\n\n"


def _build_stream_response(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")
