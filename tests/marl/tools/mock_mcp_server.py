"""A mock MCP server. It uses stdio, or HTTP if its argument is the descriptor of a listening socket."""

import asyncio
import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def add_numbers(a: int, b: int) -> int:
    """Adds."""
    if a == 13:
        raise ToolError("Unlucky.")
    return a + b


@server.tool()
def describe_process() -> str:
    return f"{os.getpid()} {os.environ.get('FORWARDED')} {os.environ.get('NOT_FORWARDED')}"


@server.tool()
async def wait_forever() -> str:
    await asyncio.Event().wait()


async def require_token(scope, receive, send):
    """Pass ASGI requests to the MCP app only if they have the bearer token."""
    if scope["type"] == "http" and (b"authorization", b"Bearer SECRET") not in scope["headers"]:
        await send({"type": "http.response.start", "status": 401})
        await send({"type": "http.response.body"})
    else:
        await app(scope, receive, send)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        server.run()
    else:
        app = server.streamable_http_app()
        listener = socket.socket(fileno=int(sys.argv[1]))
        uvicorn.Server(uvicorn.Config(require_token, log_level="critical")).run([listener])
