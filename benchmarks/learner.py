"""Times the learner's step (packing, forward, backward and AdamW, under FSDP2) against a standard packed learner."""

import functools
import gc
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

import marl
from benchmarks import workloads
from benchmarks.harness import (
    DTYPE,
    GPU,
    Row,
    create_temporary_directory,
    init_single_rank,
    log_row,
    measure_seconds,
    parse_arguments,
    print_report,
    summarize_timings,
)
from benchmarks.packed_learner import DEVICE, PackedLearner
from learners.learner import Learner
from learners.messages import DEFAULT_PACK_TOKENS, LearnerSpec, StepStats
from learners.packing import build_packs
from learners.peak_flops import measure_matmul_flops
from marl.algorithms.grpo import assign_credit
from marl.config.training import CreditConfig, TrainConfig
from marl.records import Sample
from marl.runs.episode_store import read_groups

ROLES = ("agent", "system1", "system2")
PACK_TOKENS = DEFAULT_PACK_TOKENS[GPU]
Step = Callable[[Sequence[Sample]], object]


def create_learner(model: str) -> Learner:
    return Learner(LearnerSpec(model, DTYPE, TrainConfig(), ROLES, PACK_TOKENS, 0.9 if GPU else 0))


def run_learner_step(learner: Learner, samples: Sequence[Sample]) -> StepStats:
    return learner.train_step(build_packs(samples, ROLES, PACK_TOKENS), lr=1e-6)


def read_recorded_samples(run: Path) -> list[Sample]:
    """Return every sample of the run's first step, including those of groups without reward variance."""
    groups = [group for group, _ in read_groups(min(run.glob("episodes/train-*.parquet")))]
    return assign_credit(groups, CreditConfig(baseline="samples"), seed=0, keep_all=True)


def record_mars_run(nq: Path, directory: Path) -> Path:
    """Train MARS for one step on the questions in `nq`, and return the run directory."""
    settings = {"data.train": nq, "search.corpus": nq, "data.eval_limit": 0, "run.dir": directory}
    settings |= {"data.holdout": 0.1, "train.episodes": 8, "reward": "f1"}
    settings |= {"roles.system1.max_tokens": 20, "roles.system2.max_tokens": 20}
    whole_paragraphs = ["search.top_k=3", "roles.system1.max_context=448"]
    return marl.train("quickstart", settings, *whole_paragraphs, "train.steps=1", "train.questions=2", quiet=True).dir


def measure_learner(name: str, step: Step, cases: dict[str, list[Sample]], repeats: int) -> list[Row]:
    """Return one row for each of `cases`, with the timings of `step` on its samples."""
    rows = []
    for case, samples in cases.items():
        warm_up, *times = (measure_seconds(functools.partial(step, samples)) for _ in range(1 + repeats))
        rate = sum(len(sample.tokens) for sample in samples) / np.mean(times)
        rows.append(
            {
                "case": case,
                "learner": name,
                **summarize_timings(times),
                "warm_up": warm_up,
                "sample_tokens_per_second": rate,
            }
        )
    return rows


def measure_marl(model: str, cases: dict[str, list[Sample]], repeats: int) -> list[Row]:
    """Return the rows of marl's learner, with the tokens that the prefix tree saves and the FLOP utilization."""
    learner = create_learner(model)
    rows = measure_learner("marl", functools.partial(run_learner_step, learner), cases, repeats)
    for row, samples in zip(rows, cases.values(), strict=True):
        (packs,) = build_packs(samples, ROLES, PACK_TOKENS)
        work_counts = np.sum([pack.work_counts for pack in packs], axis=0).tolist()
        row["saved_by_tree"] = 1 - work_counts[0] / sum(int(sample.targets[-1]) for sample in samples)
        row["of_matmul_rate"] = (
            learner.sharded_model.dimensions.compute_training_flops(*work_counts)
            / row["seconds"]
            / measure_matmul_flops(torch.device(DEVICE), getattr(torch, DTYPE))
        )
    return rows


def main() -> None:
    arguments = parse_arguments(
        __doc__, repeats=3, run="a MARS run to take episodes from; on a CPU, one is recorded from --nq"
    )
    with create_temporary_directory() as directory, init_single_rank():
        model = workloads.get_default_model(directory / "model", arguments.smoke)
        sizes = (32, (2000, 4500), (100, 400)) if GPU and not arguments.smoke else (8, (200, 450), (10, 40))
        cases = {"nothing shared": workloads.generate_samples(*sizes)}
        if arguments.run or not (arguments.smoke or GPU):
            cases["MARS episodes"] = read_recorded_samples(
                Path(arguments.run or record_mars_run(arguments.nq, directory / "run"))
            )
        rows = list(map(log_row, measure_marl(model, cases, arguments.repeats)))
        marl_seconds = {row["case"]: row["seconds"] for row in rows}
        for name, pack_tokens, lean in [("packed", PACK_TOKENS, False), ("packed, lean", 8192 if GPU else 2048, True)]:
            gc.collect()
            torch.cuda.empty_cache()
            rows += map(
                log_row,
                measure_learner(name, PackedLearner(model, pack_tokens, lean).train_step, cases, arguments.repeats),
            )
    for row in rows:
        row["times_marl"] = row["seconds"] / marl_seconds[row["case"]]
    packed_ratio, lean = (
        row["times_marl"] for row in rows if row["case"] == "nothing shared" and row["learner"] != "marl"
    )
    print_report(
        "Seconds per learner step",
        sorted(rows, key=lambda row: row["case"]),
        arguments.json,
        speedup=packed_ratio,
        over_lean=lean,
    )


if __name__ == "__main__":
    main()
