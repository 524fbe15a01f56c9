"""The gateway's HTTP server. A process has at most one, which listens on loopback until the process exits.

It has its own thread and event loop, so that it also answers a synchronous client that blocks the workflows' loop.
"""

import asyncio
import json
import logging
import os
import secrets
import socket
import threading
import urllib.request

from aiohttp import web
from pydantic import ValidationError

from marl.gateway.chat_completions import ChatCompletionsRequest
from marl.gateway.messages import MessagesRequest
from marl.gateway.protocol import ApiRequest, JsonObject, Session
from marl.gateway.records import RequestError
from marl.gateway.responses import ResponsesRequest

LOGGER = logging.getLogger("marl")
HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 16 << 20
"""About four million tokens of English text."""
MAX_ERROR_CHARACTERS = 300
MAX_CONNECTIONS = 16_384
LISTEN_BACKLOG = 4096
IDLE_TIMEOUT_SECONDS = 75
"""Closes the connections of clients that ended episodes did not close. Clients reuse one for at most 15 s."""
REQUEST_TYPES: dict[str, type[ApiRequest]] = {
    "/chat/completions": ChatCompletionsRequest,
    "/responses": ResponsesRequest,
    "/messages": MessagesRequest,
}

_server: "GatewayServer | None" = None
_server_lock = threading.Lock()


class LimitedServer(web.Server):
    """Closes each new connection while `MAX_CONNECTIONS` are open."""

    _has_reported_limit = False

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        if len(self.connections) >= MAX_CONNECTIONS:
            transport.abort()
            if not self._has_reported_limit:
                self._has_reported_limit = True
                LOGGER.error(
                    "The gateway refuses connections beyond %d. Close each client when its episode ends, "
                    "or raise rollout.workers.",
                    MAX_CONNECTIONS,
                )
        super().connection_made(handler, transport)


class GatewayServer:
    """Routes each request to the session of its API key. Any thread may call its methods."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        listener = socket.create_server((HOST, 0), backlog=LISTEN_BACKLOG)
        self.base_url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        threading.Thread(target=asyncio.run, args=[self._serve(listener)], name="gateway", daemon=True).start()

    def add_session(self, session: Session) -> str:
        """Return a new API key that gives access to `session`."""
        api_key = f"marl-{secrets.token_hex(24)}"
        self._sessions[api_key] = session
        return api_key

    def remove_session(self, api_key: str) -> None:
        self._sessions.pop(api_key, None)

    async def _serve(self, listener: socket.socket) -> None:
        # With `handler_cancellation`, a client that disconnects cancels its generation.
        factory = LimitedServer(
            self._handle_request,
            handler_cancellation=True,
            keepalive_timeout=IDLE_TIMEOUT_SECONDS,
            access_log=None,
            auto_decompress=False,
        )
        server = await asyncio.get_running_loop().create_server(factory, sock=listener, backlog=LISTEN_BACKLOG)
        await server.serve_forever()

    async def _handle_request(self, request: web.BaseRequest) -> web.Response:
        # OpenAI's clients expect `/v1` in the base URL, and Anthropic's append it again.
        path = request.path.removeprefix("/v1").removeprefix("/v1")
        request_type = REQUEST_TYPES.get(path, ApiRequest)
        try:
            session = self._get_session(request)
            if (request.method, path) == ("GET", "/models"):
                model = {"id": session.model, "object": "model", "created": 0, "owned_by": "marl"}
                return _build_json_response({"object": "list", "data": [model]})
            if request.method != "POST" or path not in REQUEST_TYPES:
                raise RequestError(f"The gateway serves POST {', '.join(REQUEST_TYPES)} under /v1.", 404, "not_found")
            api_request = _parse_body(request_type, await _read_body(request))
            response = await api_request.create_response(session)
        except RequestError as error:
            return _build_json_response(request_type.build_error_body(error), error.status)
        if api_request.stream:
            return web.Response(text=api_request.format_stream(response), content_type="text/event-stream")
        return _build_json_response(response)

    def _get_session(self, request: web.BaseRequest) -> Session:
        # Anthropic's client sends both headers if the environment has a token.
        for api_key in (request.headers.get("x-api-key"), request.headers.get("authorization", "")[len("Bearer ") :]):
            if session := self._sessions.get(api_key or ""):
                return session
        message = "The API key is unknown, or its episode has ended. Call team.get_endpoint in each episode."
        raise RequestError(message, 401, "invalid_api_key")


def get_server() -> GatewayServer:
    """Return this process's server, and start it on the first call."""
    global _server
    with _server_lock:
        if _server is None:
            _exempt_host_from_proxy()
            # By default, the OpenAI Agents SDK uploads each episode to OpenAI.
            os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
            _server = GatewayServer()
        return _server


def _exempt_host_from_proxy() -> None:
    """Keep clients in this process and its subprocesses from sending their requests and keys to an HTTP proxy."""
    proxies = urllib.request.getproxies_environment()
    exempt_hosts = proxies.get("no", "")
    if proxies.keys() & {"http", "all"} and exempt_hosts != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt_hosts},{HOST}".lstrip(",")


async def _read_body(request: web.BaseRequest) -> bytearray:
    if request.headers.get("expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    while (request.content_length or len(body)) <= MAX_REQUEST_BYTES:
        chunk = await request.content.readany()
        if not chunk:
            return body
        body += chunk
    raise RequestError(f"The request body exceeds {MAX_REQUEST_BYTES >> 20} MiB.", 413, "request_too_large")


def _parse_body(request_type: type[ApiRequest], body: bytearray) -> ApiRequest:
    try:
        # Unlike pydantic's parser, this one accepts lone surrogates, which a tool's result can contain.
        api_request = request_type.model_validate(json.loads(body))
    except ValidationError as error:
        # Of the alternatives of a union, the one that matched furthest is the one that the client meant.
        details = max(error.errors(include_input=False), key=lambda details: len(details["loc"]))
        location = ".".join(str(part) for part in details["loc"] if "[" not in str(part)) or "the request body"
        raise RequestError(f"Bad value for {location}: {details['msg']}."[:MAX_ERROR_CHARACTERS]) from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from None
    api_request.validate_parameters()
    return api_request


def _build_json_response(body: JsonObject, status: int = 200) -> web.Response:
    # The transport has already retried a failed engine, so a client's retry would only delay the error.
    headers = None if status == 200 else {"x-should-retry": "false"}
    return web.Response(body=json.dumps(body).encode(), status=status, headers=headers, content_type="application/json")
