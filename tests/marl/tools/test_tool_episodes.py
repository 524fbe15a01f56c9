"""End-to-end MARS episodes with scripted engines and real tools."""

import asyncio
import shutil

import pytest

from marl import Task
from marl.agents.team import RolloutDependencies
from marl.config.team import RoleConfig
from marl.records import Group
from marl.rewards import f1
from marl.rewards.scorer import RewardTerm, Scorer
from marl.rollout.runner import EpisodeRunner, RolloutRequest
from marl.workflows.mars import mars
from tests.marl.workflows.test_mars import format_tool_call
from tests.mock_server import hang_until_shutdown, make_article_html, make_pdf, make_response
from tests.scripted import END, ScriptedEngine

CODE = "answer: int = 1910 - 1868\n\nprint(answer)"
FILLER_TEXT = "The river runs past the hills and the mill. " * 20


def create_mars_runner(executor, engines):
    roles = {"system2": RoleConfig(max_context=4000), "system1": RoleConfig(max_context=600, max_tokens=60)}
    tokenizers = {role: engine.chat for role, engine in engines.items()}
    dependencies = RolloutDependencies(roles, tokenizers, engines, executor.specs, executor.call)
    return EpisodeRunner(mars, Scorer({"f1": RewardTerm(f1)}), dependencies)


def make_request(question):
    return RolloutRequest(0, Task("t", question, ("42",)), 1, seed=0)


def extract_year(prompt):
    return next((year for year in ("1868", "1910") if f"in {year}" in prompt), "-") + END


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize("tokenizer_fixture", ["chat", "plain_text_chat"])
def test_episode_searches_fetches_and_runs_code(server, create_executor, request, tokenizer_fixture):
    tokenizer = request.getfixturevalue(tokenizer_fixture)
    town_url, paper_url, missing_url = (f"{server.hostname_url}/{name}" for name in ("town", "paper", "missing"))
    town_html = make_article_html("Belmar", FILLER_TEXT, "RAW It was founded in 1868.", FILLER_TEXT[4:])
    server.set_route(
        "/search", make_response({"results": [{"url": town_url, "title": "Belmar", "content": "A town."}]})
    )
    server.set_route("/town", make_response(town_html))
    server.set_route("/paper", make_response(make_pdf("RAW The bridge opened in 1910.")))
    executor = create_executor(
        web={"url": server.url, "allow": ["127.0.0.1"]}, fetch={"allow": ["127.0.0.1"]}, python="python"
    )
    json_replies = [
        format_tool_call("web", query="Belmar", purpose="its founding"),
        format_tool_call("fetch", url=missing_url, purpose="the bridge"),
        format_tool_call("fetch", url=paper_url, purpose="the bridge"),
        format_tool_call("python", code=CODE, purpose="the gap").replace("\\n", "\n"),
        "<answer>42</answer>",
    ]
    plain_text_replies = [
        "Web: Belmar\nPurpose: its founding",
        f"Fetch: {missing_url}\nPurpose: the bridge",
        f"Fetch: {paper_url}\nPurpose: the bridge",
        f"Python:\n```python\n{CODE}\n```\nPurpose: the gap",
        "Answer: 42",
    ]
    replies = json_replies if tokenizer_fixture == "chat" else plain_text_replies
    system2 = ScriptedEngine(tokenizer, *(reply + END for reply in replies))
    system1 = ScriptedEngine(tokenizer, extract_year)
    runner = create_mars_runner(executor, {"system2": system2, "system1": system1})

    (episode,) = asyncio.run(runner.run_group(make_request("How old was Belmar?"))).episodes

    assert episode.reward == 1
    assert [call.tool for call in episode.calls] == ["web", "fetch", "python"]
    assert episode.calls[-1].result == "42"
    *town_prompts, paper_prompt = system1.prompts
    assert len(town_prompts) > 1
    assert all(f"({town_url})" in prompt and "Purpose: its founding" in prompt for prompt in town_prompts)
    assert f"({paper_url}): RAW The bridge opened in 1910.\nPurpose: the bridge" in paper_prompt
    observations = [turn.message.removeprefix("Note: ") for turn in episode.turns if turn.role == "system2"]
    assert "1868" in observations[1]
    assert observations[2:] == ["Error: The site answered with status 404.", "1910", "42"]
    assert "RAW" not in system2.prompts[-1]


def test_stalled_search_fails_only_its_episode(server, create_executor, chat):
    send_results = make_response({"results": [{"url": "http://site.test", "content": "42"}]})

    def handle_search(handler):
        responder = hang_until_shutdown if "stall" in handler.path else send_results
        responder(handler)

    def generate_reply(prompt):
        query = "stall" if "Question: stall" in prompt else "fine"
        return ("<answer>42</answer>" if "NOTE" in prompt else format_tool_call("web", query=query)) + END

    server.set_route("/search", handle_search)
    executor = create_executor(web={"url": server.url, "max_chars": 0, "timeout": 0.5})
    engines = {"system2": ScriptedEngine(chat, generate_reply), "system1": ScriptedEngine(chat, f"NOTE{END}")}
    runner = create_mars_runner(executor, engines)

    async def run_episodes():
        tasks = [asyncio.create_task(runner.run_group(make_request(question))) for question in ("stall", "fine")]
        return [(await task).episodes[0] for task in asyncio.as_completed(tasks)]

    successful_episode, stalled_episode = asyncio.run(run_episodes())
    assert successful_episode.reward == 1
    assert stalled_episode.error == "The tool web timed out after 0.5 s."
    assert Group(0, (successful_episode, stalled_episode)).scored_episodes == [successful_episode]
    assert sum("stall" in request.path for request in server.request_log) == 3
