"""Runs the steps of marl's learner alone: packing, forward, backward and AdamW."""

from benchmarks.harness import init_single_rank
from benchmarks.learner import create_learner, run_learner_step
from benchmarks.peers.job import Job
from benchmarks.peers.learner_steps import time_learner_steps


def main(job: Job) -> None:
    with init_single_rank():
        learner = create_learner(job.workload.model)
        time_learner_steps(job, lambda samples: run_learner_step(learner, samples).grad_norms[0])


if __name__ == "__main__":
    main(Job.load_from_command_line())
