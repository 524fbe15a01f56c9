"""The batch actor: what the driver receives, when packs are built, and recovery from failures."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import ray

import marl
from actors.group_sender import summarize_group
from cluster.training.batch_client import BatchClient
from cluster.training.learner_group import LearnerGroup
from learners.batch_actor import CONCURRENCY_GROUPS, BatchActor
from learners.packer import Packer
from marl.api.training_result import summarize_run
from marl.config import load_config
from marl.plugins.loader import import_object
from marl.records import Turn
from marl.runs.episode_store import read_groups
from marl.runs.run_directory import RunDirectory
from tests.cluster import user_code
from tests.scripted import make_group

USER_FILE = """
import dataclasses


@dataclasses.dataclass
class Board:
    size: int


async def play(task, team):
    return ""


def reject_group(group):
    raise KeyError("no such baseline")
"""


def start_batch_actor(directory, **settings):
    """Return an initialized `BatchActor` for the groups of `make_group`, and its run directory."""
    (directory / "game.py").write_text(USER_FILE)
    (directory / "episodes").mkdir()
    roles = {"system1": {}, "system2": {}}
    config = load_config({"model": "unused", "workflow": f"{directory}/game.py:play", "roles": roles}, [settings])
    run = RunDirectory(directory)
    actor = ray.remote(concurrency_groups=CONCURRENCY_GROUPS)(BatchActor).remote(None)
    ray.get(actor.initialize.remote(config, run, Packer(tuple(roles), 64, True, 2, {"default": True}), {}, ()))
    return actor, run


def test_summary_size_does_not_depend_on_the_turns():
    sizes = {len(pickle.dumps(summarize_group(make_group([0, 1, None], [count] * 3)))) for count in (0, 50)}
    assert len(sizes) == 1


def test_batch_actor_imports_no_torch():
    code = "import sys, learners.batch_actor; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_only_the_selected_attempt_of_a_retried_group_is_packed_and_stored(ray_cluster, tmp_path):
    actor, run = start_batch_actor(tmp_path)
    board = import_object(f"{tmp_path}/game.py:Board", "")(3)
    for attempt_id, rewards in ((b"lost", [0, 5]), (b"selected", [0, 1]), (b"late", [0, 9])):
        group = make_group(rewards, group_id=7)
        group.episodes[0].task.metadata["board"] = board  # The actor has not imported this class.
        ray.get(actor.add_group.remote(1, 7, attempt_id, pickle.dumps(group)))
    batch = ray.get(actor.start_job.remote(("train", 1), [(7, b"selected", None)]))
    rank_packs = [minibatches["default"][0] for minibatches in ray.get(batch.rank_references)]
    assert sorted(advantage for (pack,) in rank_packs for advantage in pack.advantages) == [-1, 1, 1]
    assert ray.get(actor.complete_step.remote(1))["reward"] == 0.5
    ((stored_group, _),) = read_groups(run.get_episodes_path("train", 1))
    assert [episode.reward for episode in stored_group.episodes] == [0, 1]


def test_error_of_an_advantage_function_keeps_its_class_and_traceback(ray_cluster, tmp_path):
    actor, _ = start_batch_actor(tmp_path, credit={"method": f"{tmp_path}/game.py:reject_group"})
    ray.get(actor.add_group.remote(1, 0, b"", pickle.dumps(make_group([0, 1]))))
    with pytest.raises(KeyError, match=r"(?s)in reject_group.*no such baseline"):
        ray.get(actor.start_job.remote(("train", 1), [(0, b"", None)]))


@pytest.mark.slow
def test_packs_are_built_ahead_without_the_driver_and_a_killed_batch_actor_loses_no_question(
    ray_cluster, model, tmp_path, monkeypatch
):
    pid_file = tmp_path / "pid"
    start_packing = BatchClient.start_packing
    train_step = LearnerGroup.train_step
    packed_steps = []
    trained_batch_count = 0

    def subtract_mean(group):  # As a closure it is serialized, like a function from a notebook.
        pid_file.with_suffix(".new").write_text(str(os.getpid()))
        pid_file.with_suffix(".new").replace(pid_file)
        mean = sum(episode.reward for episode in group.episodes) / len(group.episodes)
        return [episode.reward - mean for episode in group.episodes]

    def record_and_start_packing(client, step, outcomes):
        packed_steps.append(step)
        start_packing(client, step, outcomes)

    async def train_step_with_fault(learner_group, batch, learning_rates):
        nonlocal trained_batch_count
        trained_batch_count += 1
        if trained_batch_count == 1:
            async with asyncio.timeout(60):
                while 2 not in packed_steps:  # Step 2 is packed although step 1 has not been trained.
                    await asyncio.sleep(0.01)
        elif trained_batch_count == 2:
            assert int(pid_file.read_text()) != os.getpid()
            os.kill(int(pid_file.read_text()), signal.SIGKILL)
            await asyncio.sleep(0.5)  # The packs of this step are lost with their owner.
        return await train_step(learner_group, batch, learning_rates)

    def reject_turn(turn):
        raise AssertionError("The driver has received a turn.")

    def allow_turns_and_summarize(*arguments):  # The summary reads an example episode from the finished run's files.
        patch.undo()
        return summarize_run(*arguments)

    settings = user_code.build_settings(model(), tmp_path)
    overrides = {"credit.method": subtract_mean, "train.max_staleness": 1, "train.steps": 5, "checkpoint.every": 1}
    with monkeypatch.context() as patch:
        patch.setattr(BatchClient, "start_packing", record_and_start_packing)
        patch.setattr(LearnerGroup, "train_step", train_step_with_fault)
        patch.setattr(Turn, "__post_init__", reject_turn)
        patch.setattr("marl.api.training.summarize_run", allow_turns_and_summarize)
        result = marl.train(settings, overrides, "roles.editor.pool=drafter", "data.eval_limit=2", quiet=True)

    assert "Starting again from step 1" in Path(result.dir, "logs", "driver.log").read_text()
    groups = [group for path in sorted(result.dir.glob("episodes/train-*")) for group, _ in read_groups(path)]
    assert sorted(group.group_id for group in groups) == list(range(20))
    assert set(Counter(group.episodes[0].task.question for group in groups).values()) == {2}
    assert result.after["eval/count"] == 2
