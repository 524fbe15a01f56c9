"""Sends a training run's groups from a rollout worker to the batch actor, so that the driver receives no tokens."""

import uuid
from typing import Any

import ray

from actors.rpc.batching import ReplicaUnavailableError
from actors.rpc.serialization import serialize_value
from marl.algorithms.role_rewards import has_reward_variance
from marl.records import Episode, Group, GroupSummary, Task


async def send_group(batch_actor: Any, step: int, group: Group) -> GroupSummary:
    """Store `group` in `batch_actor`, and only then return its summary, so that losing this worker loses no group."""
    summary = summarize_group(group)
    try:
        await batch_actor.add_group.remote(step, group.group_id, summary.attempt_id, serialize_value(group))
    except ray.exceptions.RayActorError:
        # The driver then retries the group, until the batch actor responds or its failure restarts the run.
        raise ReplicaUnavailableError from None
    return summary


def summarize_group(group: Group) -> GroupSummary:
    """Return the summary of `group`, with a new attempt id."""
    task = Task(group.episodes[0].task.id)
    episodes = tuple(
        Episode(task, scores=episode.scores, error=episode.error, notes=episode.notes if episode.error else ())
        for episode in group.episodes
    )
    return GroupSummary(group.group_id, episodes, uuid.uuid4().bytes, has_reward_variance(group))
