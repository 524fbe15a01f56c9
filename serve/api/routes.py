"""Builds the FastAPI application.

In the OpenAPI document, a route's docstring becomes its description, and its `name` determines the `operationId`
that generated clients depend on.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from marl.errors import UserError
from serve.api.dispatcher import RequestDispatcher
from serve.api.errors import ApiError
from serve.api.handlers import handle_chat, handle_research
from serve.api.middleware import AuthMiddleware, RequestLimitMiddleware, ResponseMiddleware
from serve.api.schemas import (
    ChatRequest,
    ChatResponse,
    ErrorResponse,
    ResearchRequest,
    ResearchResponse,
    RetrieveRequest,
)
from serve.deployment.applications import count_running_replicas
from serve.http_server import AsciiJsonResponse
from serve.pages import build_ask_page

STREAM_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorResponse}, "5XX": {"model": ErrorResponse}}
UNKNOWN_ROUTE_MESSAGE = "Unknown route. Chat is at /v1/chat/completions, and /openapi.json lists all routes."


def create_app(dispatcher: RequestDispatcher, api_key: str | None, reload: Callable[[], str] | None = None) -> FastAPI:
    """Return the API application. It has POST /reload only if `reload` is given, which returns the new version."""
    # The interactive documentation is disabled because it loads its scripts from the internet.
    app = FastAPI(
        title="marl", docs_url=None, redoc_url=None, responses=ERROR_RESPONSES, default_response_class=AsciiJsonResponse
    )
    _add_inference_routes(app, dispatcher)
    _add_monitoring_routes(app, dispatcher)
    if reload:
        _add_reload_route(app, reload)
    for error_class in (ApiError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_class, _handle_error)
    openapi = app.openapi()
    if api_key:
        openapi["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        openapi["security"] = [{"key": []}]
        openapi["paths"]["/health"]["get"]["security"] = []
    # The middleware that is added last runs first.
    app.add_middleware(RequestLimitMiddleware, dispatcher)
    app.add_middleware(AuthMiddleware, api_key)
    app.add_middleware(ResponseMiddleware, dispatcher.metrics, {"/", *openapi["paths"]})
    return app


def _add_inference_routes(app: FastAPI, dispatcher: RequestDispatcher) -> None:
    created = int(time.time())

    @app.post("/v1/chat/completions", name="chat", response_model=ChatResponse, responses=STREAM_RESPONSES)
    async def create_chat_completion(request: ChatRequest) -> Response:
        """Run the team on the last user message, and return its answer."""
        return await handle_chat(dispatcher, request)

    @app.post("/v1/research", name="research", response_model=ResearchResponse, responses=STREAM_RESPONSES)
    async def run_research(request: ResearchRequest) -> Response:
        """Return the answer with its sources and trace. A stream first sends each turn, tool call and note."""
        return await handle_research(dispatcher, request)

    @app.post("/retrieve", name="retrieve")
    async def retrieve_passages(request: RetrieveRequest) -> Response:
        """Search the team's corpus, with the protocol of Search-R1's retrieval server."""
        return Response(await dispatcher.retrieve_passages(request), media_type="application/json")

    @app.get("/v1/models", name="models")
    async def list_models() -> dict[str, Any]:
        """List the one model of this server."""
        return {"object": "list", "data": [await get_model(dispatcher.deployed.config.serve.name)]}

    @app.get("/v1/models/{name}", name="model")
    async def get_model(name: str) -> dict[str, Any]:
        """Return the model object if `name` equals `serve.name`."""
        served_name = dispatcher.deployed.config.serve.name
        if name != served_name:
            raise ApiError(404, "model_not_found", f"Unknown model. This server's model is {served_name}.", "model")
        return {"id": served_name, "object": "model", "created": created, "owned_by": "marl"}

    @app.get("/", include_in_schema=False)
    async def get_ask_page() -> Response:
        html, headers = build_ask_page()
        return HTMLResponse(html, headers=headers)


def _add_monitoring_routes(app: FastAPI, dispatcher: RequestDispatcher) -> None:
    @app.get("/health", name="health")
    async def check_health() -> dict[str, str]:
        """Return 200 while the server responds. This liveness probe needs no API key."""
        return {"status": "ok"}

    @app.get("/ready", name="ready")
    async def check_readiness() -> dict[str, Any]:
        """Return the version and the replica counts, or 503 while a deployment has no running replica."""
        deployed = dispatcher.deployed
        replica_counts = await asyncio.to_thread(count_running_replicas, deployed.application_name)
        if dispatcher.is_paused or not replica_counts or not all(replica_counts.values()):
            raise ApiError(503, "not_ready", "Replicas are starting. Requests wait until they are running.")
        return {"version": deployed.version, "replicas": replica_counts}

    @app.get("/metrics", name="metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def get_metrics() -> Response:
        """Return the server's metrics in Prometheus's text format."""
        deployed = dispatcher.deployed
        replica_counts = await asyncio.to_thread(count_running_replicas, deployed.application_name)
        body = dispatcher.metrics.render_text(deployed.version, replica_counts)
        return Response(body, media_type=CONTENT_TYPE_LATEST)


def _add_reload_route(app: FastAPI, reload: Callable[[], str]) -> None:
    @app.post("/reload", name="reload")
    async def reload_version() -> dict[str, str]:
        """Deploy the current contents of the served path if they have changed, and respond once that is done."""
        try:
            return {"version": await asyncio.to_thread(reload)}
        except UserError as error:
            raise ApiError(409, "not_rolled_out", str(error)) from None


async def _handle_error(_: Request, error: Exception) -> Response:
    """Return `error` as a response in the format of the OpenAI API."""
    if isinstance(error, RequestValidationError):
        return _convert_validation_error(error).response
    if isinstance(error, HTTPException):
        message = UNKNOWN_ROUTE_MESSAGE if error.status_code == 404 else f"{error.detail}."
        return ApiError(error.status_code, "bad_request", message, headers=error.headers).response
    assert isinstance(error, ApiError)
    return error.response


def _convert_validation_error(error: RequestValidationError) -> ApiError:
    """Return a 400 error that names one invalid parameter by its dotted path."""
    # A union reports an error for each member type. The deepest location belongs to the closest match.
    detail = max(error.errors(), key=lambda detail: len(detail["loc"]))
    # Location parts with brackets, such as `list[str]`, name a union's member type and not a field.
    path = ".".join(str(part) for part in detail["loc"][1:] if "[" not in str(part))
    parameter = path[:200] if path and detail["type"] != "json_invalid" else None
    message = f"Invalid {parameter or 'request'}: {detail['msg'].removeprefix('Value error, ')}."
    return ApiError(400, "invalid_value", message, parameter)
