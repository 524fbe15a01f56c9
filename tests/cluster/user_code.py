"""Workflows, rewards and a tool as a user would write them, which the tests' configs name by import path."""

import asyncio
import contextlib
import json
from pathlib import Path


async def run_relay_workflow(task, team, *, tool: bool = False):
    """Sample two drafts concurrently, and then have an editor reply to the first."""
    if tool:
        await team.call("lookup", question=task.question)
    drafts = await asyncio.gather(*(team.agent("drafter").ask(task.question) for _ in range(2)))
    final = await team.agent("editor").ask(drafts[0].text, after=drafts)
    return drafts[0].text + drafts[1].text + final.text


async def run_buggy_workflow(task, team):
    return {}["missing"]


async def run_workflow_that_fails_on_two_rows(task, team):
    if task.question in ("question 3", "other 1"):
        raise ValueError("unexpected row")
    return await run_relay_workflow(task, team)


def score_vowels(answer, task):
    return sum(letter in "aeiou" for letter in answer) / max(1, len(answer))


def score_brevity(answer, task):
    return 1 / (2 + len(answer))


def look_up_question(question: str):
    if "down" in question:
        raise ConnectionError("the service is down")
    return "fine"


def run_in_notebook(cell):
    """Call `cell` inside a running event loop. `asyncio.run` is not used, because it would intercept Ctrl-C."""

    async def run_cell():
        return cell()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(run_cell())


def write_questions(path, questions):
    """Write `questions` to a JSONL dataset whose rows all have one id, and return its path."""
    rows = [{"id": "same", "question": question, "answer": "x"} for question in questions]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def build_settings(model, directory):
    """Return the settings of a short training run on a CPU, with its data and output in `directory`."""
    role = {"max_tokens": 4, "max_context": 128}
    return {
        "model": model,
        "dtype": "float32",
        "workflow": "tests.cluster.user_code:run_relay_workflow",
        "reward": "tests.cluster.user_code:score_vowels",
        "roles": {"drafter": role, "editor": dict(role)},
        "data": {
            "train": write_questions(directory / "train.jsonl", [f"question {index}" for index in range(10)]),
            "eval": write_questions(directory / "eval.jsonl", [f"other {index}" for index in range(37)]),
        },
        "train": {"steps": 4, "questions": 4, "episodes": 8, "lr": 3e-3, "max_staleness": 0},
        "cluster": {"gpus": 0, "threads": 1},
        "run": {"dir": str(directory / "run")},
    }
