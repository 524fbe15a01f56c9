"""A function-calling agent on the `openai` client, and the workflow that trains it unchanged."""

import json
from collections.abc import Awaitable, Callable

from openai import AsyncOpenAI

import marl

PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Find a fact.", "parameters": PARAMETERS}}]
# A model of this size needs one example of a call.
EXAMPLE_CALL = {"name": "search", "arguments": '{"query": "Who wrote Winter Garden?"}'}
EXAMPLE = [
    {"role": "user", "content": "Who wrote Winter Garden?"},
    {"role": "assistant", "tool_calls": [{"id": "example", "type": "function", "function": EXAMPLE_CALL}]},
    {"role": "tool", "tool_call_id": "example", "content": "Winter Garden was written by Anna Reed."},
    {"role": "assistant", "content": "Anna Reed"},
]
CLIENT = AsyncOpenAI(api_key="unset")


async def run_agent(client: AsyncOpenAI, question: str, search: Callable[[str], Awaitable[str]]) -> str:
    """Let the model call `search`, and then answer. This function works with any OpenAI-compatible service."""
    messages = [*EXAMPLE, {"role": "user", "content": question}]
    request = {"model": "agent", "messages": messages, "tools": TOOLS}
    reply = (await client.chat.completions.create(**request, tool_choice="required")).choices[0].message
    messages.append(reply)
    for call in reply.tool_calls:
        result = await search(json.loads(call.function.arguments)["query"])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return (await client.chat.completions.create(**request, tool_choice="none")).choices[0].message.content


async def workflow(task: marl.Task, team: marl.Team) -> str:
    async def search(query: str) -> str:
        return " ".join(passage.text for passage in await team.call("search", query=query))

    endpoint = team.get_endpoint("agent")
    client = CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
    return await run_agent(client, task.question, search)
