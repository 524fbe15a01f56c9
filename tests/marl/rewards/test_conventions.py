"""Rewards in each calling convention, `team.add_reward` and role rewards, through the episode runner."""

import asyncio
import itertools
import json
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

import marl
from marl import Outage, Task, UserError
from marl.algorithms.role_rewards import has_reward_variance
from marl.config import load_config
from marl.data.tasks.loader import format_task_row, read_tasks
from marl.records import Group
from marl.rewards.scorer import validate_reward_inputs
from marl.rollout.runner import RolloutRequest
from marl.system.threads import run_in_daemon_thread
from tests.scripted import END, ScriptedEngine, run_configured_workflow, run_workflow

METADATA = {"data_source": "nq", "reward_model": {"ground_truth": {"target": ["Oslo"]}}, "extra_info": {"index": 3}}
TASK = Task("t", "Capital of Norway?", ("Oslo",), metadata=METADATA)
REPLIES = ("So <answer>Oslo</answer>", "<answer>Bergen</answer>")


async def extract_answer(task, team):
    turn = await team.agent("a").ask(task.question, stop="</answer>")
    return turn.text.partition("<answer>")[2]


@pytest.fixture
def score_group(chat):
    def run_group(reward, task=TASK, workflow=extract_answer):
        request = RolloutRequest(0, task, len(REPLIES), seed=0, step=5)
        return run_workflow(workflow, {"a": ScriptedEngine(chat, *REPLIES)}, reward=reward, request=request).episodes

    return run_group


def test_verl_reward_receives_the_whole_reply_and_raw_columns_and_reports_parts(score_group):
    calls = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        calls.append((solution_str, data_source, ground_truth, extra_info))
        is_correct = ground_truth["target"][0] in solution_str
        return {"score": 2 * is_correct, "acc": np.bool_(is_correct), "pred": "text"}

    first, second = score_group(compute_score)
    extra_info = {"index": 3, "num_turns": 2, "rollout_reward_scores": {}}
    assert (REPLIES[0], "nq", {"target": ["Oslo"]}, extra_info) in calls
    assert first.scores == {"reward": 2, "reward/mine/acc": 1, "em": 1, "f1": 1}
    assert second.reward == 0


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (lambda answer, task, episode: len(episode.turns) + len(answer), [5, 7]),
        (lambda answer, task, scale=2: scale, [2, 2]),
        (lambda solution_str, task: len(solution_str), [4, 6]),
        (lambda episodes, task: np.argsort([episode.answer for episode in episodes]), [1, 0]),
        (lambda predict_str, ground_truth, scale=3: scale * (ground_truth["target"][0] in predict_str), [3, 0]),
        (lambda solution_strs, extra_infos: [info["index"] for info in extra_infos], [3, 3]),
        (lambda completions, **kwargs: [text.startswith("So") or None for text in completions], [1, 0]),
        (lambda prompts, trainer_state, **kwargs: [trainer_state.global_step] * len(prompts), [4, 4]),
        (lambda answer, task: asyncio.sleep(0, 7), [7, 7]),
    ],
)
def test_parameter_names_select_the_convention(score_group, reward, expected):
    assert [episode.reward for episode in score_group(reward)] == expected


def test_trl_reward_receives_conversations_columns_and_token_ids(score_group):
    messages = [{"role": "user", "content": "Capital of Norway?"}]
    received = {}

    async def compute_rewards(prompts, completions, completion_ids, data_source, log_metric, **kwargs):
        received.update(prompts=prompts, completion=completions[1], sources=data_source, ids=completion_ids)
        log_metric("parsed", 0.5)
        return [1, 0]

    episodes = score_group(compute_rewards, replace(TASK, messages=messages))
    assert received == {
        "prompts": [messages] * 2,
        "completion": [{"role": "assistant", "content": REPLIES[1]}],
        "sources": ["nq"] * 2,
        "ids": [episode.turns[0].tokens.tolist() for episode in episodes],
    }
    assert episodes[0].scores["reward/mine/parsed"] == 0.5


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda episodes, task: [1], "list of 2 values"),
        (lambda completions: 1, "list of 2 values"),
        (lambda episodes, task: [1, None], "finite number"),
        (lambda answer, task: {"acc": 1}, "as `score`"),
        (lambda answer, task: {"score": float("nan")}, "finite number"),
        (lambda completions, solution: [1, 1], "column `solution`.*data_source"),
    ],
)
def test_invalid_result_or_missing_column_is_a_user_error(score_group, reward, message):
    with pytest.raises(UserError, match=message):
        score_group(reward)


def test_group_reward_sees_only_successful_episodes_and_its_outage_fails_them_all(score_group):
    episode_indices = itertools.count()

    async def fail_first_episode(task, team):
        if next(episode_indices) == 0:
            raise Outage("down")
        return "Oslo"

    def raise_outage(episodes, task):
        raise Outage("no judge")

    episodes = score_group(lambda episodes, task: [len(episodes)], workflow=fail_first_episode)
    assert [(episode.error, episode.scores.get("reward")) for episode in episodes] == [("down", None), (None, 1)]
    assert [(episode.error, episode.scores) for episode in score_group(raise_outage)] == [("no judge", {})] * 2


def test_synchronous_rewards_of_two_episodes_overlap(score_group):
    barrier = threading.Barrier(2, timeout=10)
    assert {episode.reward for episode in score_group(lambda answer, task: barrier.wait())} == {0, 1}


def test_canceled_infinite_loop_is_interrupted():
    started = threading.Event()
    stopped = threading.Event()

    def loop_forever():
        try:
            started.set()
            while True:
                started.is_set()
        finally:
            stopped.set()

    async def cancel_call():
        future = run_in_daemon_thread(loop_forever, interrupt_on_cancel=True)
        started.wait()
        future.cancel()
        await asyncio.sleep(0)

    asyncio.run(cancel_call())
    assert stopped.wait(10)


async def add_step_rewards(task, team):
    turn = await team.agent("a").ask("Move.")
    team.add_reward(0.5)
    team.sub().add_reward(np.float32(0.25))
    team.add_reward(len(turn.text), role="a")
    return "no answer"


def rank_by_length(episodes, task):
    ranks = np.argsort([len(episode.answer) for episode in episodes])
    return [{"score": 10 * rank, "rank": rank} for rank in ranks]


def require_solution(completions, solution, **kwargs):
    return [0] * len(completions)


def test_refinement_counts_the_added_rewards_of_one_attempt(chat, model):
    settings = {"workflow": f"{__name__}:add_step_rewards", "roles": {"a": {}}}
    settings["refine"] = {"method": "self-consistency", "calls": 3}
    engines = {"a": ScriptedEngine(chat, *[f"up{END}"] * 3)}
    (episode,) = run_configured_workflow(settings, Task("t", is_labeled=False), engines, model())
    assert (len(episode.turns), episode.reward) == (3, 0.75)


def test_workflow_and_role_rewards_are_summed_and_built_in_rewards_skip_unlabeled_tasks(chat, model):
    settings = {
        "workflow": f"{__name__}:add_step_rewards",
        "roles": {"a": {"reward": f"{__name__}:rank_by_length"}},
    }
    engines = {"a": ScriptedEngine(chat, f"up{END}", f"left{END}")}
    episodes = run_configured_workflow(settings, Task("t", is_labeled=False), engines, model(), episode_count=2)
    assert episodes[1].scores == {
        "reward": 0.75,
        "reward/add_reward": 0.75,
        "reward/role:a": 14,
        "reward/role:a/rank_by_length/rank": 1,
        "em": 0,
        "f1": 0,
    }
    assert has_reward_variance(Group(0, episodes))
    (served,) = run_configured_workflow(settings | {"reward": "none"}, Task("t"), engines, model(), is_scored=False)
    assert served.scores == {}


def test_data_without_a_column_that_a_reward_takes_is_rejected():
    with pytest.raises(UserError, match="column `solution`"):
        validate_reward_inputs(load_config({"model": "m", "reward": require_solution}), [TASK])


def test_score_groups_the_rows_of_a_question(tmp_path):
    rows = [{"id": task_id, "question": task_id, "answers": ["x"], "prediction": "x"} for task_id in "ab"]
    rows.append(rows[0] | {"prediction": "longer"})
    path = tmp_path / "predictions.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    scores = marl.score(path, {"em": 1, f"{__name__}:rank_by_length": 1})
    assert scores["reward"] == pytest.approx((2 + 10) / 3)
    assert scores["reward/rank_by_length/rank"] == pytest.approx(1 / 3)


def test_trl_reward_receives_strings_for_a_text_prompt_beside_a_question(score_group, tmp_path):
    row = {"question": "Capital of Norway?", "prompt": "Use tags. Capital of Norway?", "answer": "Oslo"}
    path = tmp_path / "tasks.jsonl"

    def compute_rewards(prompts, completions, answer, **kwargs):
        assert prompts == [row["prompt"]] * 2
        return [gold in completion for gold, completion in zip(answer, completions, strict=True)]

    path.write_text(json.dumps(row))
    (task,) = read_tasks(path)
    assert [episode.reward for episode in score_group(compute_rewards, task)] == [1, 0]
    path.write_text(json.dumps(format_task_row(task)))
    assert read_tasks(path)[0].has_text_prompt


async def ask_both_roles(task, team):
    turn = await team.agent("a").ask("Solve.")
    await team.agent("b").ask("Review.")
    return turn.content


def count_characters(solution_str, ground_truth):
    return len(solution_str)


@pytest.mark.parametrize(("review", "team_reply_index"), [("4 is wrong", 0), ("4", 1)])
def test_verl_reward_does_not_receive_a_later_reply_that_quotes_the_answer(chat, model, review, team_reply_index):
    reward = f"{__name__}:count_characters"
    settings = {"workflow": f"{__name__}:ask_both_roles", "reward": reward, "roles": {"a": {"reward": reward}, "b": {}}}
    replies = ("<think>2 + 2</think>4", review)
    engines = {role: ScriptedEngine(chat, reply + END) for role, reply in zip("ab", replies, strict=True)}
    (episode,) = run_configured_workflow(settings, TASK, engines, model())
    assert (episode.reward, episode.scores["reward/role:a"]) == (len(replies[team_reply_index]), len(replies[0]))


def test_math_verify_works_and_times_out_in_a_rewards_thread(score_group, monkeypatch):
    math_verify = pytest.importorskip("math_verify")
    for module in (math_verify.parser, math_verify.grader):
        monkeypatch.setattr(module, "timeout", module.timeout)

    def loop_forever():
        while True:
            time.sleep(0.001)

    def compute_reward(answer, task):
        with pytest.raises(math_verify.errors.TimeoutException):
            math_verify.grader.timeout(0.01)(loop_forever)()
        return math_verify.verify(math_verify.parse("2"), math_verify.parse("2"))

    assert [episode.reward for episode in score_group(compute_reward)] == [1, 1]
