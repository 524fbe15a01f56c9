"""A turn holds its parent and its new token ids, in memory, in transit and on disk."""

import asyncio
import pickle

import pyarrow.parquet as pq
import pytest

from marl.runs.episode_store import read_groups, write_episodes
from tests.scripted import END, ScriptedEngine, run_workflow

MESSAGE = "Who is the mayor of Belmar? " * 40


def run_conversations(chat, turn_count):
    """Return a group of two interleaved conversations of `turn_count` turns each, and its engine."""

    async def converse(agent):
        for _ in range(turn_count):
            await agent.ask(MESSAGE)

    async def workflow(task, team):
        await asyncio.gather(converse(team.agent("a")), converse(team.agent("a", train_if_read=True)))
        return ""

    engine = ScriptedEngine(chat, f"Tam Dor{END}")
    return run_workflow(workflow, {"a": engine}, roles={"a": {"max_context": 100_000}}), engine


def copy_by_pickle(group, directory):
    return pickle.loads(pickle.dumps(group))


def copy_by_file(group, directory):
    write_episodes(directory / "episodes.parquet", [(group, None)])
    ((stored_group, _),) = read_groups(directory / "episodes.parquet")
    return stored_group


@pytest.mark.parametrize("copy_group", [copy_by_pickle, copy_by_file])
def test_each_prompt_equals_the_one_that_the_engine_received(chat, tmp_path, copy_group):
    group, engine = run_conversations(chat, 4)
    turns = copy_group(group, tmp_path).episodes[0].turns
    assert [turn.prompt.tolist() for turn in turns] == [request.prompt.tolist() for request in engine.requests]
    assert [turn.usage.prompt for turn in turns] == [len(request.prompt) for request in engine.requests]
    assert all(turn.parent is turns[turn.after[0]] if turn.after else turn.parent is None for turn in turns)


def test_size_is_linear_in_the_turn_count(chat, tmp_path):
    short_group, _ = run_conversations(chat, 5)
    long_group, _ = run_conversations(chat, 50)
    assert len(pickle.dumps(long_group)) < 11 * len(pickle.dumps(short_group))

    write_episodes(tmp_path / "episodes.parquet", [(long_group, None)])
    (stored_turns,) = pq.read_table(tmp_path / "episodes.parquet")["turns"].to_pylist()
    last_turns = {turn.agent: turn for turn in long_group.episodes[0].turns}.values()
    stored_token_count = sum(len(turn["new_prompt_tokens"]) + len(turn["tokens"]) for turn in stored_turns)
    assert stored_token_count == sum(sum(turn.usage) for turn in last_turns)
