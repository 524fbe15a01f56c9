"""Multi-turn workflows that make the same model calls natively and through the gateway. They import no torch."""

import asyncio
import functools
import json
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import web

from marl import Task, Team
from marl.agents.endpoint import Endpoint

Ask = Callable[[str], Awaitable[str]]
BARE_SUFFIX = ", bare server"
BARE_REPLY = "The documents say that it is number 123456789"
OBSERVATION = "The town lies on a river, and was founded long ago by settlers who came over the hills. " * 3


@functools.cache
def get_http_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


@functools.cache
def get_openai_client() -> Any:
    import openai

    return openai.AsyncOpenAI(api_key="unset")


@functools.cache
def start_bare_server() -> Endpoint:
    """Start a thread with an HTTP server that reads each request and returns a constant, and return its endpoint."""
    listener = socket.create_server(("127.0.0.1", 0))

    async def handle_request(request: web.BaseRequest) -> web.Response:
        await request.read()
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": BARE_REPLY}}]})

    async def serve_requests() -> None:
        factory = web.Server(handle_request, access_log=None)
        await (await asyncio.get_running_loop().create_server(factory, sock=listener, backlog=4096)).serve_forever()

    threading.Thread(target=asyncio.run, args=[serve_requests()], daemon=True).start()
    return Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", "unset", "agent")


def start_conversation(team: Team, client: str) -> Ask:
    """Return a function that sends the next user message with `client`: `native`, `aiohttp` or `openai`.

    With `BARE_SUFFIX`, the client calls the bare server and the turn is taken natively. That is the cost of a call
    through a gateway that does no work of its own.
    """
    library = client.removesuffix(BARE_SUFFIX)
    if client == library != "native":
        return start_http_conversation(team.get_endpoint("agent"), library)
    agent = team.agent("agent")
    ask_bare_server = start_http_conversation(start_bare_server(), library) if client != library else None

    async def ask_natively(text: str) -> str:
        if ask_bare_server:
            await ask_bare_server(text)
        return (await agent.ask(text)).content

    return ask_natively


def start_http_conversation(endpoint: Endpoint, library: str) -> Ask:
    """Return a function that sends the history and the next user message to `endpoint`, with `aiohttp` or `openai`."""
    messages: list[dict[str, str]] = []
    if library == "openai":
        completions = (
            get_openai_client().with_options(base_url=endpoint.base_url, api_key=endpoint.api_key).chat.completions
        )

    async def ask_over_http(text: str) -> str:
        messages.append({"role": "user", "content": text})
        body = {"model": endpoint.model, "messages": messages}
        if library == "openai":
            content = (await completions.create(**body)).choices[0].message.content
        else:
            url = f"{endpoint.base_url}/chat/completions"
            async with get_http_session().post(url, json=body, headers={"x-api-key": endpoint.api_key}) as response:
                content = (await response.json())["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": content})
        return content

    return ask_over_http


async def run_turns(task: Task, team: Team) -> str:
    """Run the turns that `task.metadata` describes, and return the seconds that each call took, as JSON."""
    ask = start_conversation(team, task.metadata["client"])
    text = task.question
    call_seconds = []
    for _ in range(task.metadata["turn_count"]):
        start = time.perf_counter()
        reply = await ask(text)
        call_seconds.append(time.perf_counter() - start)
        text = f"{reply}: {OBSERVATION}"
        if task.metadata["has_search"] and len(call_seconds) == 1:
            text = "\n".join(passage.text for passage in await team.call("search", query=reply))
    return json.dumps(call_seconds)
