"""Errors, cancellation, timeouts, admission and blocking workflows, through real actors that all tests share."""

import asyncio
import concurrent.futures
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from cluster.commands import run_with_rollout_manager
from cluster.planning.plan import make_plan
from marl import Task, UserError
from marl.config import load_config
from marl.reporting.console import Console, logger
from marl.rollout.runner import RolloutRequest
from marl.seeding import derive_seed

USER_FILE = Path(__file__).with_name("fault_workflow.py")
ENGINE_SLOTS = 4
FIRST_EPISODE_SEED = derive_seed(0, 0, 0)


@pytest.fixture(scope="module")
def actors(local_ray, model, tmp_path_factory):
    """A rollout manager in a thread. `actors.run(coroutine)` runs a test's coroutine on the manager's event loop."""
    abort_log = tmp_path_factory.mktemp("engine") / "aborts"
    abort_log.touch()
    settings = {
        "model": model(),
        "workflow": f"{USER_FILE}:run_workflow",
        "roles": {"agent": {}},
        "reward": lambda episodes, task: [len(episodes)] * len(episodes),
        "tools": {"raise_error": f"{USER_FILE}:raise_error"},
        "engine": {"kind": f"{USER_FILE}:CountingEngine", "args": {"log": str(abort_log), "max_batch": ENGINE_SLOTS}},
        "rollout": {"timeout": 4, "block_timeout": 1},
        "cluster": {"gpus": 0, "scale_seconds": 0.5},
    }
    plan = make_plan(load_config(settings), ([], []), False, Console(quiet=True))
    started = concurrent.futures.Future()
    stop = threading.Event()

    async def keep_running(manager):
        started.set_result((manager, asyncio.get_running_loop()))
        await asyncio.to_thread(stop.wait)

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        finished = executor.submit(run_with_rollout_manager, plan, keep_running)
        try:
            concurrent.futures.wait([started, finished], return_when="FIRST_COMPLETED")
            manager, loop = (started if started.done() else finished).result()

            def run_coroutine(coroutine):
                return asyncio.run_coroutine_threadsafe(asyncio.wait_for(coroutine, 120), loop).result()

            yield SimpleNamespace(
                manager=manager, run=run_coroutine, count_aborts=lambda: len(abort_log.read_text().split())
            )
        finally:
            stop.set()
        finished.result()


def make_request(question, episode_count=1, step=0):
    return RolloutRequest(0, Task("7", question, ("",)), episode_count, 0, step=step)


def find_location(name):
    """Return `file:line.` for the line of the user's file that is marked `# location: NAME`."""
    lines = USER_FILE.read_text().splitlines()
    return f"{USER_FILE}:{next(index for index, line in enumerate(lines, 1) if f'# location: {name}' in line)}."


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.02)


async def run_groups(manager, requests):
    return await asyncio.gather(*map(manager.generate_group, requests))


def count_peak_episodes(groups):
    """Return the maximum number of episodes that ran concurrently."""
    intervals = [episode.notes[0] for group in groups for episode in group.episodes]
    return max(sum(other["start"] <= note["start"] < other["end"] for other in intervals) for note in intervals)


def test_a_tools_error_reaches_the_workflow_as_its_own_class(actors):
    expected = {
        "QuotaError": "caught QuotaError: search allows 3 calls. 3",
        "LicenseError": "LicenseError: search has no license.",
        "UnknownNameError": "UnknownNameError: wrong name",
        "BadCall": "BadCall: wrong value",
        "UserError": "UserError: wrong setting",
        "Outage": "Outage: down",
        "SystemExit": "Outage: The tool raise_error failed: SystemExit(4)",
    }
    groups = actors.run(run_groups(actors.manager, [make_request(f"tool {name}") for name in expected]))
    assert [group.episodes[0].answer.split(". If the model")[0] for group in groups] == list(expected.values())


def test_a_function_object_scores_the_group_in_its_worker(actors):
    group = actors.run(actors.manager.generate_group(make_request("wait 0", 3)))
    assert [episode.reward for episode in group.episodes] == [3, 3, 3]


def test_a_bug_in_a_tool_fails_the_episode_and_the_driver_prints_its_traceback_once(actors, monkeypatch):
    messages = []
    monkeypatch.setattr(logger, "warning", lambda template, *arguments: messages.append(template % arguments))
    group = actors.run(actors.manager.generate_group(make_request("uncaught NoSuchName", 2)))
    assert all("KeyError" in episode.error for episode in group.episodes)
    (message,) = messages
    assert "raise TOOL_ERRORS[name]()" in message


def test_a_workflows_error_reaches_the_driver_as_its_own_class_and_names_its_question(actors):
    with pytest.raises(UserError, match=r"running task 7 \('uncaught LicenseError'\)") as raised:
        actors.run(actors.manager.generate_group(make_request("uncaught LicenseError")))
    assert (type(raised.value).__name__, raised.value.product) == ("LicenseError", "search")
    with pytest.raises(FileNotFoundError, match=r"(?s)running task 7 \('raise'\).*in run_fault") as raised:
        actors.run(actors.manager.generate_group(make_request("raise")))
    assert raised.value.filename == "notes.txt"


def test_a_cancelled_group_is_aborted_in_the_engine(actors):
    engine, worker = (actors.manager.supervisors[name].replicas[0] for name in ("agent", "rollout"))
    initial_abort_count = actors.count_aborts()

    async def cancel_group():
        group = asyncio.create_task(actors.manager.generate_group(make_request("stall", 2)))
        await wait_until(lambda: engine.load == 4)
        group.cancel()
        await wait_until(lambda: engine.load == worker.load == 0)

    actors.run(cancel_group())
    assert actors.count_aborts() - initial_abort_count == 4


def test_a_slow_episode_times_out_alone_is_aborted_and_does_not_hold_its_groups_capacity(actors):
    initial_abort_count = actors.count_aborts()
    question = f"stall - {FIRST_EPISODE_SEED}"

    async def run_behind_slow_group():
        slow_group = asyncio.create_task(actors.manager.generate_group(make_request(question, ENGINE_SLOTS)))
        await asyncio.sleep(0)
        await actors.manager.generate_group(make_request("none", ENGINE_SLOTS - 1))
        assert not slow_group.done()
        await wait_until(lambda: actors.count_aborts() - initial_abort_count == 2)
        return await slow_group

    failed, *others = actors.run(run_behind_slow_group()).episodes
    assert question in failed.error and "rollout.timeout=4 s" in failed.error
    assert find_location("stall") in failed.error
    assert [episode.error for episode in others] == [None] * (ENGINE_SLOTS - 1)


@pytest.mark.parametrize(
    ("fault", "argument", "cause"),
    [
        ("sleep", "1.5", "blocked the event loop"),
        ("sleep", "3600", "blocked the event loop"),
        ("spin", "-", "blocked the event loop"),
        ("exit", "-", "called sys.exit(3)"),
        ("cancel", "-", "awaited a cancelled task"),
    ],
)
def test_a_workflow_that_blocks_or_exits_fails_only_its_own_episode(actors, fault, argument, cause):
    question = f"{fault} {argument} {FIRST_EPISODE_SEED}"
    faulty_group, healthy_group = actors.run(
        run_groups(actors.manager, [make_request(question, 3), make_request("sleep 0.1")])
    )
    failed, *others = faulty_group.episodes
    assert f"task 7 ({question!r}) {cause}" in failed.error and find_location(fault) in failed.error
    assert [episode.error for episode in (*others, *healthy_group.episodes)] == [None] * 3
    assert actors.manager.supervisors["rollout"].replacement_count == 0


def test_admission_is_bounded_takes_the_oldest_step_first_and_is_not_timed(actors):
    # The first group holds all capacity until it times out. The last one is larger than the capacity.
    requests = [make_request("wait 0.1", ENGINE_SLOTS, step) for step in (3, 2, 1)]
    requests.append(make_request("wait 0.1", ENGINE_SLOTS + 1, step=4))
    first, *groups = actors.run(
        run_groups(actors.manager, [make_request("wait 3600", ENGINE_SLOTS, step=1), *requests])
    )
    assert not first.scored_episodes
    assert [len(group.scored_episodes) for group in groups] == [request.episode_count for request in requests]
    assert sorted(range(4), key=lambda index: groups[index].episodes[0].notes[0]["start"]) == [2, 1, 0, 3]
    assert count_peak_episodes(groups[:-1]) == ENGINE_SLOTS


def test_admission_follows_the_size_of_the_pool(actors):
    async def run_on_two_engines():
        actors.manager.fixed_sizes = {"agent": 2}
        await wait_until(lambda: len(actors.manager.supervisors["agent"].ready_handles) == 2)
        return await run_groups(actors.manager, [make_request("wait 0.4", ENGINE_SLOTS)] * 3)

    assert count_peak_episodes(actors.run(run_on_two_engines())) == 2 * ENGINE_SLOTS
