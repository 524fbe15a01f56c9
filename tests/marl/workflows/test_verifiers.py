"""Environments of the `verifiers` library, on scripted engines behind the gateway. It needs the `verifiers` extra."""

import sys

import pytest

from marl import Task, UserError
from marl.api.loading import add_workflow_rows
from marl.api.tasks import load_tasks
from marl.config import load_config
from tests.scripted import END, ScriptedEngine, run_configured_workflow

vf = pytest.importorskip("verifiers.v1")

__all__ = ["EchoTaskset"]
TASKSET = {"id": "echo_taskset"}


class EchoData(vf.TaskData):
    word: str


class EchoTask(vf.Task[EchoData]):
    @vf.reward
    async def score_echo(self, trace):
        return 1 / len(trace.last_reply) if self.data.word in trace.last_reply else 0


class EchoTaskset(vf.Taskset[EchoTask, vf.TasksetConfig]):
    def load(self):
        for word in ["up", "left", "", *map(str, range(7))]:
            yield EchoTask(EchoData(prompt=f"Say {word}", system_prompt="Echo.", word=word), self.config.task)


@pytest.fixture(autouse=True)
def install_taskset(monkeypatch):
    monkeypatch.setitem(sys.modules, TASKSET["id"], sys.modules[__name__])


def make_settings(**environment):
    return {"workflow": "verifiers", "options": {"env": {"taskset": TASKSET} | environment}}


@pytest.fixture
def run_environment(chat, model):
    def run_task(index, *replies, **environment):
        engine = ScriptedEngine(chat, *(reply + END for reply in replies))
        task = Task("t", metadata={"task_index": index}, is_labeled=False)
        (episode,) = run_configured_workflow(make_settings(**environment), task, {"a": engine}, model())
        return episode, engine

    return run_task


def test_taskset_becomes_the_default_dataset():
    config = add_workflow_rows(load_config({"model": "m", "roles": {"a": {}}} | make_settings()))
    train_tasks, eval_tasks = load_tasks(config, training=True, quiet=True)
    assert sorted(task.metadata["task_index"] for task in train_tasks + eval_tasks) == list(range(10))


def test_shipped_environment_trains_each_attempt_and_gives_the_mean_reward(run_environment):
    episode, engine = run_environment(1, "left", "right", id="best-of-n", n=2)
    assert episode.reward == 0.125
    assert [turn.trainable for turn in episode.turns] == [True, True]
    assert all("Echo." in prompt and "Say left" in prompt for prompt in engine.prompts)


def test_full_context_ends_the_episode_without_failing_it(chat, model):
    settings = make_settings() | {"roles": {"a": {"max_context": 8, "max_tokens": 2}}}
    task = Task("t", metadata={"task_index": 0}, is_labeled=False)
    (episode,) = run_configured_workflow(settings, task, {"a": ScriptedEngine(chat, "up")}, model())
    assert (episode.error, episode.reward) == (None, 0)


def test_error_in_the_environment_fails_the_episode_with_its_traceback(run_environment):
    episode, _ = run_environment(2, "")
    assert "ZeroDivisionError" in episode.error
    assert "score_echo" in episode.notes[-1]["text"]


@pytest.mark.parametrize(
    ("index", "environment", "message"),
    [
        (10, {}, "from 0 to 9"),
        (0, {"agent": {"harness": {"id": "bash"}}}, "needs a sandbox"),
        (0, {"agent": {"max_turn": 1}}, "options.env.agent.max_turn"),
        (0, {"id": "user-sim"}, "`roles` must have"),
    ],
)
def test_mistake_is_a_user_error(run_environment, index, environment, message):
    with pytest.raises(UserError, match=message):
        run_environment(index, "", **environment)
