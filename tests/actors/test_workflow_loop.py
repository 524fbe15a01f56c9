"""Synchronous clients that block the workflow loop while they wait for the gateway."""

import asyncio
import json
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from actors.workflow_loop import WorkflowLoop, run_on_loop
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import Task
from marl.rollout.runner import RolloutRequest
from tests.scripted import END, ScriptedEngine, build_runner

EPISODE_COUNT = 8


@pytest.fixture(scope="module")
def chat(model):
    return ChatTokenizer(model())


def send_blocking_request(endpoint):
    body = json.dumps({"messages": [{"role": "user", "content": "?"}]}).encode()
    request = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, {"x-api-key": endpoint.api_key})
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def run_on_workflow_loop(workflow, engine, timeout_seconds=None):
    runner = replace(build_runner(workflow, {"a": engine}), timeout_seconds=timeout_seconds)
    request = RolloutRequest(0, Task("t", "?"), EPISODE_COUNT, 0)
    return asyncio.run(run_on_loop(WorkflowLoop(), runner.run_group(request)))


class BatchingEngine(ScriptedEngine):
    """Replies only once every episode has a request waiting."""

    def __init__(self, chat):
        super().__init__(chat, "x" + END)
        self.barrier = asyncio.Barrier(EPISODE_COUNT)

    async def __call__(self, request):
        await self.barrier.wait()
        return await super().__call__(request)


def test_episodes_with_blocking_clients_generate_concurrently(chat):
    async def workflow(task, team):
        endpoint = team.get_endpoint("a")
        episode_task = asyncio.current_task()
        answer = send_blocking_request(endpoint) + send_blocking_request(endpoint)
        assert asyncio.current_task() is episode_task
        answer += (await team.agent("a").ask("?")).text
        with ThreadPoolExecutor(2) as executor:
            return answer + "".join(executor.map(send_blocking_request, [endpoint, endpoint]))

    group = run_on_workflow_loop(workflow, BatchingEngine(chat))
    assert [episode.answer for episode in group.episodes] == ["xxxxx"] * EPISODE_COUNT


def test_a_timeout_ends_an_episode_that_waits_in_a_blocking_client(chat):
    async def stall(request):
        await asyncio.Future()

    async def workflow(task, team):
        return send_blocking_request(team.get_endpoint("a"))

    stall.chat = chat
    group = run_on_workflow_loop(workflow, stall, timeout_seconds=0.3)
    assert all("rollout.timeout" in episode.error for episode in group.episodes)


def test_more_threads_than_asyncios_default_can_block_at_once():
    barrier = threading.Barrier(40, timeout=10)

    async def wait_in_threads():
        return await asyncio.gather(*(asyncio.to_thread(barrier.wait) for _ in range(barrier.parties)))

    assert sorted(asyncio.run(run_on_loop(WorkflowLoop(), wait_in_threads()))) == list(range(barrier.parties))
