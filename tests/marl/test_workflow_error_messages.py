"""The error messages for common mistakes in a user's workflow."""

import asyncio
import os

import pytest

import marl
from marl.config import load_config
from marl.plugins.loader import import_object
from marl.rollout.factory import load_workflow
from tests.scripted import END, ScriptedEngine, run_workflow


def get_price(fruit: str):
    raise marl.BadCall(f"{fruit} is not sold.")


@pytest.fixture
def run_episode(chat):
    """Return a function that runs one episode of a workflow, with the role `clerk` and the tool `price`."""

    def run_single_episode(workflow, **settings):
        engines = {"clerk": ScriptedEngine(chat, END)}
        return run_workflow(workflow, engines, tools={"price": get_price}, **settings).episodes[0]

    return run_single_episode


def ask_concurrently(task, team):
    agent = team.agent("clerk")
    return asyncio.gather(agent.ask("q"), agent.ask("q"))


@pytest.mark.parametrize(
    ("workflow", "message"),
    [
        (lambda task, team: team.agent("clerck"), "Did you mean clerk"),
        (lambda task, team: team.sub(context={"critic": ""}), "'critic', which is not under `roles`"),
        (lambda task, team: team.agent("clerk").ask("q"), r"turn\.content, not Turn"),
        (lambda task, team: team.agent("clerk").ask(task), r"task\.question.*not Task"),
        (lambda task, team: team.agent("clerk").ask("q", after=["text"]), "`after` takes.*not str"),
        (lambda task, team: team.agent("clerk").ask("q", temperature=0.001), "temperature must be 0, or from"),
        (lambda task, team: team.agent("clerk", tools=["price"]), r"items of team\.tools.*not str"),
        (lambda task, team: team.call("prise", fruit="fig"), "no tool named prise. The tools are: price"),
        (lambda task, team: team.call("price", friut="fig"), r"friut.*catch marl\.BadCall"),
        (lambda task, team: team.count("share", 0.5), "integer amount"),
        (ask_concurrently, "twice at once"),
    ],
)
def test_workflow_mistake_raises_descriptive_error(run_episode, workflow, message):
    with pytest.raises(marl.UserError, match=message):
        run_episode(workflow)


def test_uncaught_bad_call_gives_an_empty_answer_and_a_note(run_episode):
    episode = run_episode(lambda task, team: team.call("price", fruit="fig"))
    assert (episode.answer, episode.counts) == ("", {"bad_calls": 1})
    assert episode.notes == ({"kind": "bad_call", "error": "fig is not sold."},)


def test_ask_accepts_a_single_message_and_a_single_dependency(run_episode):
    async def workflow(task, team):
        first = await team.agent("clerk").ask(marl.Message("user", "q"))
        return (await team.agent("clerk").ask("q", after=first)).text

    assert [(turn.message, turn.after) for turn in run_episode(workflow).turns] == [("q", ()), ("q", (0,))]


def test_errors_in_a_task_group_are_handled_like_direct_errors(run_episode):
    def build_failing_workflow(*errors):
        async def raise_error(error):
            raise error

        async def workflow(task, team):
            async with asyncio.TaskGroup() as group:
                for error in errors:
                    group.create_task(raise_error(error))

        return workflow

    assert run_episode(build_failing_workflow(marl.ContextFull())).counts == {"capped": 1}
    assert run_episode(build_failing_workflow(marl.ContextFull(), marl.Outage("down"))).error == "down"
    with pytest.raises(ExceptionGroup):
        run_episode(build_failing_workflow(marl.Outage(), KeyError()))


def test_reward_exception_names_the_answer_and_the_task(run_episode):
    with pytest.raises(ValueError, match="answer 'seven' to task t"):
        run_episode(lambda task, team: asyncio.sleep(0, "seven"), reward=lambda answer, task: float(answer))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("shop = 1", "function"),
        ("async def shop(task): ...", "a task and a team"),
        ("async def shop(team, task): ...", "in that order"),
        ("async def shops(task, team): ...", "Did you mean shops"),
        ("\nasync def shop(:", r"custom\.py, line 2"),
        ("import marl\nmarl.score(__file__ + '.jsonl', reward=__file__ + ':shop')", "__main__"),
    ],
)
def test_invalid_workflow_file_is_rejected_at_load_time(tmp_path, source, message):
    (tmp_path / "custom.py").write_text(source)
    (tmp_path / "custom.py.jsonl").write_text('{"prediction": "a", "answers": ["a"]}')
    with pytest.raises(marl.UserError, match=message):
        load_workflow(load_config({"model": "m", "workflow": f"{tmp_path}/custom.py:shop", "roles": {"a": {}}}))


def test_edited_file_is_imported_again(tmp_path):
    for value in (1, 2):
        (tmp_path / "custom.py").write_text(f"value = {value}")
        os.utime(tmp_path / "custom.py", (value, value))
        assert import_object(f"{tmp_path}/custom.py:value", "workflow") == value


def test_lora_alpha_without_rank_is_rejected():
    with pytest.raises(marl.UserError, match="needs a rank"):
        load_config("quickstart", ["policies.system1.lora_alpha=32"])
