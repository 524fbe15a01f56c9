"""Helpers that send requests to an endpoint from a scripted workflow."""

import functools

import aiohttp
import openai

from tests.scripted import END, ScriptedEngine, run_workflow

WEATHER_FUNCTION = {
    "name": "get_weather",
    "description": "Get the weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
CHAT_TOOLS = [{"type": "function", "function": WEATHER_FUNCTION}]
CALL_REPLY = '<tool_call>{"name":"get_weather",  "arguments":{"city":"Oslo"}}</tool_call>' + END
"""Its spacing differs from the template's, so rendering the call again would change the prompt."""
QUESTION = {"role": "user", "content": "Weather?"}


@functools.cache
def _create_client(client_type):
    """Create one client for all tests, because loading its certificates is slow."""
    return client_type(api_key="unset", max_retries=0, _strict_response_validation=True)


def connect(endpoint, client_type=openai.OpenAI):
    return _create_client(client_type).with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)


async def post(endpoint, path="/chat/completions", api_key=None, **request):
    """Send one request, and return the status and the body of its response."""
    headers = {"Authorization": f"Bearer {api_key or endpoint.api_key}"}
    async with aiohttp.request("POST", endpoint.base_url + path, headers=headers, **request) as response:
        return response.status, await response.json()


def run_episode(workflow, chat, *replies, **role):
    """Run `workflow` with the role `a` on scripted `replies`, and return the episode and the engine."""
    engine = ScriptedEngine(chat, *replies)
    (episode,) = run_workflow(workflow, {"a": engine}, roles={"a": role}).episodes
    return episode, engine
