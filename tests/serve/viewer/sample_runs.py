"""Builds small episodes and run directories, using the same writers as training."""

import json

import numpy as np
import yaml

from marl.config import load_config
from marl.records import Episode, Group, Passage, Task, ToolCall, Turn, Version
from marl.runs.episode_store import write_episodes
from marl.runs.run_directory import FORMAT_VERSION, RunDirectory
from marl.runs.status import write_status

ROUND_NOTE = {
    "kind": "round",
    "number": 1,
    "turns": [0, 1, 2, 3],
    "attempts": [0, 1],
    "conflicts": [{"step": 0, "kind": "logical", "reference": "Bonn", "candidate": "Ulm", "attempt": 1}],
    "verdicts": [{"step": 0, "verdict": "replace", "attempt": 1, "reason": "The record says so."}],
    "changes": [{"step": 0, "before": "Bonn", "after": "Ulm", "attempt": 1}],
    "reference": [{"id": 0, "claim": "Ulm", "evidence": "", "needs": [], "confidence": ""}],
    "answer": "Ulm",
}


def make_turn(index, role, text, after=(), message="", prefill="", tokens=(5, 6)):
    """Return a turn in which every token has the log-probability -0.5."""
    token_ids = np.array(tokens, np.int32)
    logprobs = np.full(len(tokens), -0.5, np.float32)
    versions = (Version(1, 0), Version(1, 0))
    return Turn(
        index, role, index, token_ids, token_ids, logprobs, 1.0, versions, "end", after, 0, message, prefill, text
    )


def make_search_call(query, passage_text="Einstein was born in Ulm."):
    return ToolCall("search", {"query": query}, (Passage("p1", "Einstein", passage_text, 2.0),), False, "system2")


def make_episode(
    question="Where was Einstein born?", answer="Ulm", reward=1.0, passage="He was born in Ulm.", **overrides
):
    """Return a MARS episode: System 2 searches, System 1 reads two bins, and System 2 answers."""
    turns = (
        make_turn(0, "system2", "Einstein birthplace", message=f"Question: {question}", prefill="Search:"),
        make_turn(1, "system1", "In Ulm.", (0,), f"Documents:\n{passage}\nPurpose: his birthplace"),
        make_turn(2, "system1", "Nothing.", (0,), "Documents:\nBonn is on the Rhine.\nPurpose: his birthplace"),
        make_turn(3, "system2", answer, (0, 1, 2), "In Ulm. Nothing.", "Answer:"),
    )
    fields = {
        "turns": turns,
        "calls": (make_search_call("Einstein birthplace", passage),),
        "answer": answer,
        "scores": {} if reward is None else {"reward": reward, "f1": reward, "em": reward},
    }
    return Episode(Task(f"id-{len(question)}", question, ("Ulm",)), **fields | overrides)


def create_run(path, *overrides):
    """Create a run directory of the quickstart recipe, with the status `running` and no steps."""
    for name in ("episodes", "checkpoints"):
        (path / name).mkdir(parents=True)
    (path / "run.json").write_text(json.dumps({"format": FORMAT_VERSION, "incarnation": 1, "digests": {}}))
    (path / "config.yaml").write_text(yaml.safe_dump(load_config("quickstart", overrides).model_dump(mode="json")))
    run = RunDirectory(path)
    write_status(run, "running")
    return run


def add_step(run, step, *groups, kind="train", dropped=None, **metrics):
    """Write the episodes and metrics of `step`. Each group is a list of episodes, and only System 2 gets advantages."""
    advantages = {}
    if kind == "train":
        for episode in (episode for group in groups for episode in group if episode.scores):
            advantages |= {turn: episode.reward - 0.5 for turn in episode.turns if turn.role == "system2"}
        default_metrics = {"reward": step / 10, "system1/entropy": 1.0, "system2/entropy": 2.0, "time/learn": 3.0}
    else:
        default_metrics = {"eval/f1": 0.5}
    stored_groups = [(Group(100 * step + index, tuple(group)), dropped) for index, group in enumerate(groups)]
    write_episodes(run.get_episodes_path(kind, step), stored_groups, advantages)
    run.append_metrics({"step": step} | default_metrics | metrics)
