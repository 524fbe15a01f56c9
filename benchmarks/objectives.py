"""Trains the quickstart with each objective, and prints a table of held-out scores. The same command resumes."""

import argparse
import shutil
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq

import marl
from marl.records import Metrics
from marl.reporting.tables import format_interval
from marl.runs.fingerprint import hash_fingerprint
from marl.runs.run_directory import RunDirectory
from marl.system.atomic_write import write_text_atomically

ROLES = ("system1", "system2")
SHARED_OVERRIDES = (
    "train.steps=5",
    "train.questions=4",
    "train.minibatches=2",  # With one, the ratio is always 1, and the losses have the same gradient.
    "train.lr=1e-5",  # An optimizer step has a quarter of the quickstart's episodes, and overshoots at its 5e-5.
    "train.schedule=constant",
    "data.eval_limit=80",
    *(f"roles.{role}.pool=team" for role in ROLES),
)
ARMS = {
    "grpo": (),
    "dr_grpo": ("credit.method=dr_grpo",),
    "rloo": ("credit.method=rloo",),
    "dapo": (
        "train.clip_high=0.28",
        "train.max_replacements=2",
        "roles.system1.overlong_buffer=12",
        "roles.system2.overlong_buffer=6",
    ),
    "gspo": ("train.loss=gspo",),
    "cispo": ("train.loss=cispo",),
    "masked": ("train.importance=mask",),
}
COLUMNS = ("Objective", "Held-out F1", "Gain [95% interval]", "Episodes", "Clipped tokens", "Capped or masked tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="settings for every objective")
    parser.add_argument("--out", type=Path, default=Path("runs/objectives"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=ARMS, default=list(ARMS), help="the objectives to train")
    arguments = parser.parse_args()
    overrides = (*SHARED_OVERRIDES, *arguments.overrides)
    # Results under other settings must not be reused.
    output_directory = arguments.out / hash_fingerprint({"overrides": overrides})

    untrained = marl.eval("quickstart", *overrides, out=output_directory / "untrained")
    rows = [["untrained", f"{untrained['eval/f1']:.3f}", "", "", "", ""]]
    for arm in arguments.only:
        directories = [output_directory / f"{arm}-{seed}" for seed in range(arguments.seeds)]
        for seed, directory in enumerate(directories):
            train_and_evaluate(directory, [*overrides, *ARMS[arm], f"seed={seed}"])
        rows.append([arm, *summarize_arm(directories, untrained["eval/dir"])])
        write_text_atomically(output_directory / "table.md", format_table(rows))
    print(f"{format_table(rows)}\nThe runs are in {output_directory}")


def train_and_evaluate(directory: Path, overrides: list[str]) -> None:
    """Train and evaluate one run, unless that was done. Its checkpoint, which takes 1.6 GB, is then deleted."""
    completion_marker = directory / "complete"
    if not completion_marker.exists():
        # The run does not evaluate itself, because that would repeat the evaluation of the untrained model.
        run_directory = marl.train("quickstart", *overrides, "data.eval_limit=0", f"run.dir={directory / 'run'}").dir
        evaluation_overrides = [override for override in overrides if override.startswith(("data.eval", "cluster."))]
        marl.eval(run_directory, *evaluation_overrides, out=directory / "held-out")
        completion_marker.touch()
    shutil.rmtree(directory / "run" / "checkpoints", ignore_errors=True)


def summarize_arm(directories: list[Path], untrained_directory: str) -> list[str]:
    """Return the table cells of one objective, averaged over its seeds."""
    comparison = marl.compare(untrained_directory, [directory / "held-out" for directory in directories])
    runs = [RunDirectory(directory / "run") for directory in directories]
    steps = [metrics for run in runs for metrics in run.read_metrics()]
    return [
        f"{comparison['f1/second']:.3f}",
        format_interval(comparison, "f1", "+"),
        f"{fmean(map(count_episodes, runs)):.0f}",
        f"{compute_token_mean(steps, 'clip_fraction'):.1%}",
        f"{compute_token_mean(steps, 'capped_fraction'):.1%}",
    ]


def count_episodes(run: RunDirectory) -> int:
    """Return the number of episodes that `run` sampled for training, including those of replaced groups."""
    return sum(pq.read_metadata(path).num_rows for path in run.path.glob("episodes/train-*.parquet"))


def compute_token_mean(steps: list[Metrics], name: str) -> float:
    """Return the mean of the metric `ROLE/name` over all trained tokens of `steps`."""
    pairs = [(step.get(f"{role}/{name}") or 0, step.get(f"{role}/targets", 0)) for step in steps for role in ROLES]
    return sum(value * count for value, count in pairs) / max(1, sum(count for _, count in pairs))


def format_table(rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (COLUMNS, ["---"] * len(COLUMNS), *rows))


if __name__ == "__main__":
    main()
