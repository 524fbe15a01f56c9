"""Reduces a finished run to the numbers that the report needs."""

from collections.abc import Iterable
from statistics import fmean, pstdev

import marl
from marl.runs.episode_store import read_groups
from marl.runs.run_directory import RunDirectory

Summary = dict[str, float]
"""A run's measurements, by their column in the report."""
BEFORE = "Before"
AFTER = "After"
TRAINING_REWARD = "Training reward"


def summarize_run(result: marl.Trained) -> Summary:
    """Return the held-out accuracy before and after training, and means over the training steps."""
    if not (result.before and result.after):
        raise SystemExit(result.code_change or f"{result.dir} has no evaluation. Remove data.eval_limit=0.")
    if any(row.get("failed") or row.get("eval/failed") for row in result.metrics):
        raise SystemExit(f"{result.dir} has failed episodes, so it cannot be compared. Delete it and run again.")
    steps = [row for row in result.metrics if "reward" in row]
    summary = {
        BEFORE: result.before["eval/reward"],
        AFTER: result.after["eval/reward"],
        TRAINING_REWARD: fmean(row["reward"] for row in steps),
    }
    variances = [row["value/explained_variance"] for row in steps if row.get("value/explained_variance") is not None]
    if variances:
        summary["Explained variance"] = fmean(variances)
    run = RunDirectory(result.dir)
    paths = [run.get_episodes_path("train", row["step"]) for row in steps]
    groups = [group.episodes for path in paths for group, _ in read_groups(path)]
    episodes = [episode for group in groups for episode in group]
    for role in dict.fromkeys(turn.role for episode in episodes for turn in episode.turns):
        summary[f"Tokens by {role}"] = fmean(_count_reply_tokens(episode, role) for episode in episodes)
    if any("bins" in episode.counts for episode in episodes):
        summary["Bins"] = fmean(_list_bin_counts(episodes))
        summary["Their deviation in a group"] = fmean(pstdev(_list_bin_counts(group)) for group in groups)
        last_groups = read_groups(run.get_episodes_path("eval", result.after["step"]))
        summary["Answer in the notes"] = fmean(
            _has_answer_in_notes(episode) for group, _ in last_groups for episode in group.episodes
        )
    return summary


def _count_reply_tokens(episode: marl.Episode, role: str) -> int:
    return sum(turn.usage.reply for turn in episode.turns if turn.role == role)


def _list_bin_counts(episodes: Iterable[marl.Episode]) -> list[float]:
    return [episode.counts.get("bins", 0) for episode in episodes]


def _has_answer_in_notes(episode: marl.Episode) -> bool:
    return any(episode.task.answers[0] in turn.text for turn in episode.turns if turn.role == "system1")
