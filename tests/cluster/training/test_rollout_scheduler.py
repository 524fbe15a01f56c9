"""The rollout scheduler and the task sampler, with simulated rollouts."""

import asyncio
import json
import random
from collections import Counter

import pytest

from actors.group_sender import summarize_group
from cluster.training.rollout_scheduler import RolloutScheduler
from marl.config.training import TrainConfig
from marl.data.task_sampler import TaskSampler
from marl.records import Task
from tests.scripted import make_group

TASKS = [Task("same", str(index)) for index in range(6)]


async def simulate_training(config, sampler_state, steps, rng, group_log):
    """Run `steps` with groups that finish in random order, and return the task sampler's checkpointed state.

    Each group is appended to `group_log` as (group id, question, drop reason).
    """
    task_sampler = TaskSampler(TASKS, 0, sampler_state)
    engine_step = steps[0] - 1
    questions = {}
    start_versions = {}

    async def generate_group(request):
        questions[request.group_id] = request.task.question
        start_versions[request.group_id] = engine_step
        for _ in range(rng.choice([0, 3, 200])):
            await asyncio.sleep(0)
        return summarize_group(make_group([0, request.group_id % 3], group_id=request.group_id))

    completed_batches = {}
    scheduler = RolloutScheduler(task_sampler, generate_group, completed_batches.__setitem__, config, 0, engine_step)
    for step in steps:
        scheduler.schedule_steps(engine_step)
        batch = await scheduler.get_batch(step)
        assert completed_batches[step] is batch
        assert sum(not drop_reason for _, drop_reason in batch.outcomes) == config.questions
        assert len(batch.groups) <= config.questions + config.max_replacements
        assert all(step - 1 - start_versions[group.group_id] <= config.max_staleness for group in batch.groups)
        group_log += [(group.group_id, questions[group.group_id], reason) for group, reason in batch.outcomes]
        task_sampler.mark_completed(group.group_id for group in batch.groups)
        engine_step = step
    for _ in range(5):  # Let the rollouts of future steps start.
        await asyncio.sleep(0)
    await scheduler.close()
    return json.loads(json.dumps(task_sampler.state_dict()))


@pytest.mark.parametrize("max_staleness", [0, 1, 3])
@pytest.mark.parametrize("max_replacements", [0, 2])
@pytest.mark.parametrize("stop_step", range(1, 8))
def test_each_task_is_used_once_per_epoch_after_resuming_from_any_step(max_staleness, max_replacements, stop_step):
    config = TrainConfig(steps=12, questions=3, max_staleness=max_staleness, max_replacements=max_replacements)
    rng = random.Random(stop_step)
    group_log = []
    state = asyncio.run(simulate_training(config, None, range(1, stop_step + 1), rng, group_log))
    assert bool(state["open"]) == (max_staleness > 0)
    state = asyncio.run(simulate_training(config, state, range(stop_step + 1, 13), rng, group_log))
    assert state["open"] == []
    group_log.sort()
    assert [group_id for group_id, _, _ in group_log] == list(range(state["next"]))
    epochs = [[question for _, question, _ in group_log[start : start + 6]] for start in range(0, 36, 6)]
    assert all(Counter(epoch) == Counter("012345") for epoch in epochs)
    assert len(set(map(tuple, epochs))) > 1
    assert {drop_reason for group_id, _, drop_reason in group_log if group_id % 3} == {None}
    assert any(drop_reason for _, _, drop_reason in group_log) == bool(max_replacements)


def test_next_step_is_generated_while_a_slow_group_is_pending():
    async def get_first_step_group_ids():
        second_step_finished = asyncio.Event()

        async def generate_group(request):
            if request.group_id == 0:
                await second_step_finished.wait()
            if request.group_id == 3:
                second_step_finished.set()
            return summarize_group(make_group([0, 1], group_id=request.group_id))

        config = TrainConfig(questions=2, max_staleness=1)
        scheduler = RolloutScheduler(TaskSampler(TASKS, 0), generate_group, lambda step, batch: None, config, 0, 0)
        scheduler.schedule_steps(0)
        assert not scheduler.has_started(3)
        return [group.group_id for group in (await scheduler.get_batch(1)).groups]

    assert asyncio.run(get_first_step_group_ids()) == [0, 1]
