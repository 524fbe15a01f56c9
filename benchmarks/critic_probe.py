"""Shows what limits the critic of a finished PPO run, from the run's stored episodes.

For each role, it reports the fraction of the reward's variance within a step that each of these explains:

- the critic, as the run logged it;
- ridge regression on the frozen backbone's hidden state, fitted to all earlier steps, with the best of several layers
  and penalties. These are chosen in hindsight, so this is optimistic for a value head;
- an oracle that knows the expected reward of every prompt, estimated from the prompts that occur more than once.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers import AutoModel

from benchmarks.harness import print_report
from marl.config import load_config
from marl.models.hub import find_model
from marl.runs.episode_store import read_groups
from marl.runs.run_directory import RunDirectory

LAYER_FRACTIONS = (1 / 2, 2 / 3, 1)
RIDGE_PENALTIES = (0.1, 0.3, 1, 3, 10)
REWARD_RANGE = (0.1, 0.9)
"""Only steps whose mean reward is in this range are scored, because the others have almost no variance."""

Prompt = tuple[int, ...]


@dataclass(frozen=True)
class RoleStep:
    """One role's turns in one training step."""

    prompts: list[Prompt]
    rewards: np.ndarray
    """The reward of each turn's episode."""
    features: np.ndarray
    """The hidden state at the end of each prompt, as [turns, layers, hidden size]."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a run with credit.method=marft or ippo, and rewards from 0 to 1")
    run = RunDirectory(parser.parse_args().run)
    config = load_config(run.read_settings())
    metrics = [row for row in run.read_metrics() if "value/explained_variance" in row]
    low, high = REWARD_RANGE
    scored_indices = [index for index, row in enumerate(metrics) if index and low <= row["reward"] <= high]
    if not scored_indices:
        raise SystemExit(f"After its first, {run.path} has no step with a critic and a reward from {low} to {high}.")
    backbone = AutoModel.from_pretrained(find_model(config.critic.model or config.model).directory, dtype=torch.float32)
    rows = []
    for role in config.trained_roles:
        steps = [read_role_step(run, row["step"], role, backbone) for row in metrics[: scored_indices[-1] + 1]]
        row = {"role": role, "critic": fmean(metrics[i][f"{role}/explained_variance"] or 0 for i in scored_indices)}
        probe_scores = [
            max(score_probe(steps, scored_indices, layer_index, penalty) for penalty in RIDGE_PENALTIES)
            for layer_index in range(len(LAYER_FRACTIONS))
        ]
        row |= {"probe_of_last_layer": probe_scores[-1], "probe_of_best_layer": max(probe_scores)}
        rows.append(row | {"oracle": estimate_oracle_score([steps[index] for index in scored_indices])})
    print_report("Explained variance", rows, as_json=False, scored_steps=len(scored_indices))


def read_role_step(run: RunDirectory, step: int, role: str, backbone: Any) -> RoleStep:
    """Read the turns of `role` in `step`, and compute the hidden states of their prompts."""
    groups = read_groups(run.get_episodes_path("train", step))
    episodes = [episode for group, _ in groups for episode in group.scored_episodes]
    turns = [(turn, episode.reward) for episode in episodes for turn in episode.turns if turn.role == role]
    prompts = [tuple(turn.prompt.tolist()) for turn, _ in turns]
    features = compute_features(backbone, sorted(set(prompts)))
    return RoleStep(prompts, np.array([reward for _, reward in turns]), np.stack([features[key] for key in prompts]))


@torch.no_grad()
def compute_features(backbone: Any, prompts: Sequence[Prompt]) -> dict[Prompt, np.ndarray]:
    """Return each prompt's last hidden states at `LAYER_FRACTIONS`. One forward pass computes each prefix once."""
    node_indices: dict[Prompt, int] = {}
    paths = [
        [node_indices.setdefault(prompt[: position + 1], len(node_indices)) for position in range(len(prompt))]
        for prompt in prompts
    ]
    mask = np.zeros((len(node_indices), len(node_indices)), bool)
    for path in paths:
        mask[np.ix_(path, path)] = np.tri(len(path), dtype=bool)
    hidden_states = backbone(
        torch.tensor([[prefix[-1] for prefix in node_indices]]),
        position_ids=torch.tensor([[len(prefix) - 1 for prefix in node_indices]]),
        attention_mask=torch.tensor(mask)[None, None],
        output_hidden_states=True,
        use_cache=False,
    ).hidden_states
    layers = torch.cat([hidden_states[round(fraction * (len(hidden_states) - 1))] for fraction in LAYER_FRACTIONS])
    return {prompt: layers[:, node_indices[prompt]].numpy() for prompt in prompts}


def score_probe(steps: Sequence[RoleStep], scored_indices: Sequence[int], layer_index: int, penalty: float) -> float:
    """Return the variance explained in the steps at `scored_indices`, each by a regression on the steps before it."""
    error_variance = 0.0
    for index in scored_indices:
        inputs = np.concatenate([step.features[:, layer_index] for step in steps[:index]]).astype(np.float64)
        targets = np.concatenate([step.rewards - step.rewards.mean() for step in steps[:index]])
        scale = inputs.std(0) + 1e-6
        inputs = (inputs - inputs.mean(0)) / scale
        width = inputs.shape[1]
        weights = np.linalg.solve(inputs.T @ inputs + penalty * width * np.eye(width), inputs.T @ targets)
        error_variance += (steps[index].rewards - steps[index].features[:, layer_index] / scale @ weights).var()
    return float(1 - error_variance / sum(steps[index].rewards.var() for index in scored_indices))


def estimate_oracle_score(steps: Sequence[RoleStep]) -> float | None:
    """Return 1 - var(reward | prompt) / var(reward), or None if no prompt occurs twice in a step."""
    squared_error = 0.0
    degrees_of_freedom = 0
    for step in steps:
        rewards_by_prompt = defaultdict(list)
        for prompt, reward in zip(step.prompts, step.rewards, strict=True):
            rewards_by_prompt[prompt].append(reward)
        squared_error += sum(len(rewards) * np.var(rewards) for rewards in rewards_by_prompt.values())
        degrees_of_freedom += len(step.prompts) - len(rewards_by_prompt)
    if not degrees_of_freedom:
        return None
    return float(1 - squared_error / degrees_of_freedom / fmean(step.rewards.var(ddof=1) for step in steps))


if __name__ == "__main__":
    main()
