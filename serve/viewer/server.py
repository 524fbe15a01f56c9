"""The viewer's HTTP server, which serves the page and its JSON API. It listens on the loopback interface only."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from marl.errors import UserError
from serve.http_server import AsciiJsonResponse, BackgroundServer, bind_socket, has_loopback_host, run_uvicorn
from serve.pages import build_viewer_page
from serve.viewer.episode_index import EpisodeIndex, EpisodeQuery, StepRange
from serve.viewer.episode_reader import read_group
from serve.viewer.run_reader import RunReader, open_run_readers

DEFAULT_PORTS = range(8300, 8320)
"""Without a `port`, the viewer binds the first of these that is free."""
RESPONSE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}
QueryParameters = Mapping[str, str]


class EpisodeLocation(BaseModel):
    """The query parameters of /api/group: a file number and a row index in that file."""

    file: int = Field(ge=0, lt=10**9)
    row: int


class Viewer(BackgroundServer):
    """Serves the viewer for the run or evaluation directories `runs`."""

    def __init__(self, runs: Sequence[str | Path], port: int | None = None) -> None:
        super().__init__()
        token = secrets.token_hex(16)  # Every user of the machine can connect to a loopback port.
        app = functools.partial(_handle_request, open_run_readers(runs), token)
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(bind_socket("127.0.0.1", DEFAULT_PORTS if port is None else [port]))
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/"
            event_loop = stack.enter_context(contextlib.closing(asyncio.SelectorEventLoop()))
            stack.enter_context(run_uvicorn(app, listener, event_loop))
            self._exit_stack = stack.pop_all()


async def _handle_request(
    readers: Mapping[str, RunReader], token: str, scope: Scope, receive: Receive, send: Send
) -> None:
    """Handle one ASGI request. The response is built in a worker thread, because that reads files."""
    response = await asyncio.to_thread(_build_response, readers, token, Request(scope))
    response.headers.update(RESPONSE_HEADERS)
    await response(scope, receive, send)


def _build_response(readers: Mapping[str, RunReader], token: str, request: Request) -> Response:
    given_token, _, route = request.scope["path"].removeprefix("/").partition("/")
    path = f"/{route}"
    query = dict(request.query_params)
    if not has_loopback_host(request.headers):
        return AsciiJsonResponse({"error": "The Host header must be localhost or a loopback address."}, 403)
    if not secrets.compare_digest(given_token.encode(errors="replace"), token.encode()):
        return AsciiJsonResponse(
            {"error": "The URL lacks this viewer's token. Open the URL that marl view printed."}, 403
        )
    if request.scope["path"] == f"/{token}":  # The page's requests are relative to the trailing slash.
        return RedirectResponse(f"{token}/")
    if path == "/":
        html, headers = build_viewer_page()
        return HTMLResponse(html, headers=headers)
    if path == "/api/runs":
        return AsciiJsonResponse([_summarize_run(reader) for reader in readers.values()])
    try:
        if path not in RUN_ROUTES:
            raise UserError(f"Unknown route {path!r}.")
        run_name = query.get("run", "")
        if run_name not in readers:
            raise UserError(f"Unknown run {run_name!r}. Pass its directory to `marl view`.")
        reader = readers[run_name]
        reader.validate_symlinks()
        return AsciiJsonResponse(RUN_ROUTES[path](reader, query))
    except ValidationError as error:
        detail = error.errors()[0]
        return AsciiJsonResponse({"error": f"Invalid value for {detail['loc'][0]}: {detail['msg']}."}, 400)
    except (UserError, OSError) as error:
        return AsciiJsonResponse({"error": str(error)}, 404)


def _summarize_run(reader: RunReader) -> dict[str, Any]:
    """Return the run's entry in /api/runs. A deleted or corrupt run is `unreadable`, so that the others still show."""
    try:
        summary = reader.read_summary()
    except (UserError, OSError) as error:
        summary = {"state": "unreadable", "error": str(error), "roles": [], "splits": []}
    return {"name": reader.name} | summary


def _get_episode_index(reader: RunReader, query: QueryParameters) -> EpisodeIndex:
    """Return the index of the split that the query parameter `split` names."""
    split = query.get("split", "")
    indexes = reader.get_episode_indexes()
    if split not in indexes:
        raise UserError(f"Unknown split {split!r}. The splits of this run are {', '.join(indexes)}.")
    return indexes[split]


def _get_settings(reader: RunReader, _: QueryParameters) -> Any:
    return reader.read_settings()


def _get_curves(reader: RunReader, query: QueryParameters) -> Any:
    step_range = StepRange.model_validate(query)
    return reader.metrics.read_curves(step_range.first, step_range.last)


def _get_episodes(reader: RunReader, query: QueryParameters) -> Any:
    return _get_episode_index(reader, query).search_episodes(EpisodeQuery.model_validate(query))


def _get_group(reader: RunReader, query: QueryParameters) -> Any:
    location = EpisodeLocation.model_validate(query)
    path = _get_episode_index(reader, query).get_file_path(location.file)
    return read_group(path, location.row, functools.cache(reader.load_tokenizer))


RUN_ROUTES: dict[str, Callable[[RunReader, QueryParameters], Any]] = {
    "/api/settings": _get_settings,
    "/api/curves": _get_curves,
    "/api/episodes": _get_episodes,
    "/api/group": _get_group,
}
"""The handlers of the routes that take the query parameter `run`."""
