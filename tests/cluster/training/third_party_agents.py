"""Agents on other libraries, each with one tool round trip. Each library is imported by the process that uses it."""

import json
import os
import subprocess
import sys
from typing import Literal

ROLES = ("sync", "async", "triage", "specialist", "graph", "anthropic", "subprocess")
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}
SUBPROCESS_SCRIPT = """
import sys, openai
from tests.cluster.training.third_party_agents import run_sync_agent
print(run_sync_agent(openai.OpenAI(), sys.argv[1]).encode())
"""


def get_weather(city: Literal["Oslo", "Rome"]) -> str:
    """Get weather."""
    return f"Rain in {city}"


def build_result_message(reply):
    call = reply.tool_calls[0]
    return {"role": "tool", "tool_call_id": call.id, "content": get_weather(**json.loads(call.function.arguments))}


def run_sync_agent(client, question):
    messages = [{"role": "user", "content": question}]
    request = {"model": "gpt", "tools": [TOOL], "top_p": 0.5}
    reply = client.chat.completions.create(messages=messages, tool_choice="required", **request).choices[0].message
    messages += [reply, build_result_message(reply)]
    return client.chat.completions.create(messages=messages, tool_choice="none", **request).choices[0].message.content


async def run_async_agent(client, question):
    messages = [{"role": "user", "content": question}]
    completion = await client.chat.completions.create(model="gpt", messages=messages, tools=[TOOL], tool_choice=TOOL)
    reply = completion.choices[0].message
    messages += [reply, build_result_message(reply)]
    stream = await client.chat.completions.create(model="gpt", messages=messages, tools=[TOOL], stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])


async def run_agents_sdk(triage_client, specialist_client, question):
    import agents

    agents.set_tracing_disabled(True)
    settings = agents.ModelSettings(tool_choice="required")
    specialist = agents.Agent(
        "Tam",
        model=agents.OpenAIResponsesModel("gpt", specialist_client),
        tools=[agents.function_tool(get_weather)],
        model_settings=settings,
    )
    triage_model = agents.OpenAIResponsesModel("gpt", triage_client)
    triage = agents.Agent("Triage", model=triage_model, handoffs=[specialist], model_settings=settings)
    result = agents.Runner.run_streamed(triage, question, max_turns=4)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def run_langgraph(endpoint, question):
    os.environ["LANGSMITH_TRACING_V2"] = os.environ["LANGSMITH_TRACING"] = "false"
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    model = ChatOpenAI(model="gpt", base_url=endpoint.base_url, api_key=endpoint.api_key)

    def create_node(tool_choice):
        bound_model = model.bind_tools([get_weather], tool_choice=tool_choice)
        return lambda state: {"messages": [bound_model.invoke(state["messages"])]}

    nodes = [("call", create_node("any")), ("tools", ToolNode([get_weather])), ("answer", create_node("none"))]
    graph = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, "call").compile()
    return (await graph.ainvoke({"messages": [("user", question)]}))["messages"][-1].content


def run_anthropic_agent(endpoint, question):
    import anthropic

    client = anthropic.Anthropic(base_url=endpoint.base_url, api_key=endpoint.api_key)
    request = {"model": "claude", "max_tokens": 1024, "tools": [{"name": "get_weather", "input_schema": PARAMETERS}]}
    messages = [{"role": "user", "content": question}]
    content = client.messages.create(messages=messages, tool_choice={"type": "any"}, **request).content
    result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": get_weather(**content[-1].input)}
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    return client.messages.create(messages=messages, tool_choice={"type": "none"}, **request).content[0].text


async def run_all_agents(task, team):
    """Run each agent in its own role. The synchronous ones are called directly, and so block the event loop."""
    import openai

    def connect(client_type, role):
        endpoint = team.get_endpoint(role)
        return client_type(base_url=endpoint.base_url, api_key=endpoint.api_key)

    environment = os.environ | team.get_endpoint("subprocess").environment
    command = [sys.executable, "-c", SUBPROCESS_SCRIPT, task.question]
    triage_client, specialist_client = (connect(openai.AsyncOpenAI, role) for role in ("triage", "specialist"))
    answers = [
        run_sync_agent(connect(openai.OpenAI, "sync"), task.question),
        await run_async_agent(connect(openai.AsyncOpenAI, "async"), task.question),
        await run_agents_sdk(triage_client, specialist_client, task.question),
        await run_langgraph(team.get_endpoint("graph"), task.question),
        run_anthropic_agent(team.get_endpoint("anthropic"), task.question),
        subprocess.check_output(command, env=environment, text=True),
    ]
    return " ".join(answers)


async def run_blocking_agent(task, team):
    import openai

    endpoint = team.get_endpoint("sync")
    return run_sync_agent(openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key), task.question)
