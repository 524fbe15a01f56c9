"""Trains the arms of one seed, or the pilot runs."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import marl
from benchmarks.claims.experiments import EXPERIMENTS, Experiment
from benchmarks.claims.summary import AFTER, BEFORE, Summary, summarize_run
from benchmarks.claims.tasks import HELD_OUT_TOWNS, TRAINING_TOWNS, build_questions
from cluster.runtime.connection import start_local_ray
from marl.config import Overrides
from marl.runs.fingerprint import hash_fingerprint

SeedResults = dict[str, Summary]
"""By arm."""
PILOT_SEED = 1000


def run_seed(model: Path, output_directory: Path, overrides: Sequence[str], seed: int) -> SeedResults:
    """Train or resume every arm with `seed`, on one Ray instance."""
    results = {}
    with start_local_ray():
        for experiment in EXPERIMENTS:
            for arm in experiment.arms:
                run_directory = output_directory / f"seed-{seed}" / arm.replace(" ", "-").lower()
                result = train_arm(experiment, arm, model, *overrides, {"seed": seed, "run.dir": run_directory})
                results[arm] = summary = summarize_run(result)
                print(f"seed {seed}, {arm}: {summary[BEFORE]:.3f} to {summary[AFTER]:.3f}", flush=True)
    return results


def run_pilot(model: Path, output_directory: Path, overrides: Sequence[str]) -> None:
    """Print whether the first arm of each experiment learns. No held-out question is scored, and no arm is compared."""
    output_directory /= hash_fingerprint({"overrides": overrides})  # Other overrides must not resume these runs.
    with start_local_ray():
        for experiment in EXPERIMENTS:
            settings = {"seed": PILOT_SEED, "data.eval_limit": 0, "run.dir": output_directory / experiment.name}
            result = train_arm(experiment, next(iter(experiment.arms)), model, *overrides, settings)
            rewards = [row["reward"] for row in result.metrics]
            means = " ".join(f"{fmean(batch):.2f}" for batch in itertools.batched(rewards, 5))
            print(f"{experiment.name}: the training reward, in means of 5 steps, is {means}", flush=True)


def train_arm(experiment: Experiment, arm: str, model: Path, *overrides: Overrides) -> marl.Trained:
    """Train `model` on the experiment's questions, with the settings of `arm`."""
    inputs = {
        "model": str(model),
        "data.train": build_questions(TRAINING_TOWNS, experiment.question_includes_record),
        "data.eval": build_questions(HELD_OUT_TOWNS, experiment.question_includes_record),
    }
    return marl.train(experiment.recipe, inputs, *experiment.arms[arm], *overrides, quiet=True)
