"""Sub-teams, budgets, notes and the event callback."""

import asyncio
import json

import pytest

from marl.agents.budget import Budget, OutOfBudget
from marl.agents.team import RolloutDependencies
from marl.config import load_config
from marl.config.team import RoleConfig
from marl.errors import UserError
from marl.records import Task, ToolCall, Turn
from marl.rollout.runner import EpisodeRunner, RolloutRequest
from marl.tools.executor import ToolExecutor
from tests.mock_endpoint import MockChatEndpoint
from tests.mock_server import make_response
from tests.scripted import END, ScriptedEngine, run_configured_workflow, run_workflow


def test_event_callback_receives_subteam_events_as_they_occur(chat):
    events = []

    async def echo(text: str):
        return text

    async def workflow(task, team):
        first_turn = await team.agent("a").ask("one")
        outer_team = team.sub(temperature=0.5, context={"a": "Outer. "}, after=[first_turn])
        inner_team = outer_team.sub(context={"a": "Inner. "})
        agent = inner_team.agent("a")
        await agent.ask("two")
        await agent.ask("three")
        await inner_team.call("echo", text="x")
        inner_team.note("progress", counts=(len(events), len(inner_team.turns), len(team.turns)))
        return ""

    executor = ToolExecutor({"echo": echo}, 5, 0)
    engines = {"a": ScriptedEngine(chat, "ok" + END)}
    dependencies = RolloutDependencies({"a": RoleConfig()}, {"a": chat}, engines, executor.specs, executor.call)
    request = RolloutRequest(0, Task("", "?"), 1, 0, is_scored=False)
    episode = asyncio.run(EpisodeRunner(workflow, None, dependencies).run_episode(request, on_event=events.append))
    assert [type(event) for event in events] == [Turn, Turn, Turn, ToolCall, dict]
    assert episode.notes == ({"kind": "progress", "counts": [4, 2, 3]},)
    assert [(turn.message, turn.temperature, turn.after) for turn in episode.turns] == [
        ("one", 1, ()),
        ("Outer. Inner. two", 0.5, (0,)),
        ("three", 0.5, (1,)),
    ]


def test_note_that_is_not_json_serializable_is_rejected(chat):
    async def workflow(task, team):
        team.note("invalid", value=float("nan"))

    with pytest.raises(UserError, match="'invalid' cannot be stored"):
        run_workflow(workflow, {"a": ScriptedEngine(chat, "")})


def test_subteam_cannot_exceed_parent_budget(chat):
    async def workflow(task, team):
        inner_team = team.sub(budget=Budget(calls=2)).sub(budget=Budget(calls=9))
        results = await asyncio.gather(*(inner_team.agent("a").ask("?") for _ in range(5)), return_exceptions=True)
        return str(sum(isinstance(result, OutOfBudget) for result in results))

    (episode,) = run_workflow(workflow, {"a": ScriptedEngine(chat, "ok" + END)}).episodes
    assert episode.answer == "3"
    assert len(episode.turns) == 2


def test_budget_passed_to_nested_subteams_is_charged_once(chat):
    async def workflow(task, team):
        budget = Budget(calls=2)
        await team.sub(budget=budget).sub(budget=budget).agent("a").ask("?")
        return str(budget.calls)

    assert run_workflow(workflow, {"a": ScriptedEngine(chat, END)}).episodes[0].answer == "1"


@pytest.mark.parametrize("rejects_schema", [False, True])
def test_operator_schema_is_sent_to_endpoint_unless_rejected(rejects_schema):
    def generate_reply(body):
        if rejects_schema and "response_format" in body:
            return make_response({"error": {"message": "This response_format type is unavailable"}}, 400)
        step = {"claim": "Tam", "evidence": "", "needs": [], "confidence": "high"}
        return f"```json\n{json.dumps({'steps': [step]})}\n```" if "Divide the work" in str(body) else "Tam"

    with MockChatEndpoint(generate_reply) as endpoint:
        settings = {"policies": {"default": endpoint.policy}, "refine": {"method": "marine"}}
        (episode,) = run_configured_workflow(settings, Task("t", "Who?", ("Tam",)))
    response_formats = [body["response_format"] for body in endpoint.request_bodies if "response_format" in body]
    assert [response_format["json_schema"]["schema"]["required"] for response_format in response_formats] == [["steps"]]
    assert (episode.reward, episode.counts["operator_requests"], episode.counts["unreadable"]) == (1, 1, 0)


def test_refinement_operator_can_have_a_separate_role():
    assert "critic" in load_config("quickstart", ["roles.critic.max_context=999", "refine.role=critic"]).roles


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [("refine.role=critic", "not under `roles`"), ("refine.calls=null", "needs a limit")],
)
def test_invalid_refinement_settings_are_rejected(override, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_config("quickstart", [override])
