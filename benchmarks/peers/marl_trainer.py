"""Trains with marl. Its run directory is the job's directory, so the run's own metrics are the job's."""

from pathlib import Path

import marl
from benchmarks.peers.job import GROUP_SIZE, Job


def main(job: Job) -> None:
    workload = job.workload
    questions = [{"question": prompt, "answer": "none"} for prompt in workload.prompts]
    settings = {
        "model": workload.model,
        "workflow": "benchmarks.latency:ask_once",
        "reward": "benchmarks.rewards:compute_hash_reward",
        "roles": {"agent": {"max_tokens": workload.max_tokens, "max_context": workload.max_context}},
        # With `data.eval` set, no prompt is held out.
        "data": {"train": questions, "eval": questions, "eval_limit": 0},
        "train": {
            "questions": workload.batch_size,
            "episodes": GROUP_SIZE,
            "steps": len(questions) // workload.batch_size,
        },
        "checkpoint": {"every": len(questions)},
        "cluster": {"gpus": job.gpu_count},
        "run": {"dir": Path(job.directory)},
    }
    marl.train(settings, job.settings)


if __name__ == "__main__":
    main(Job.load_from_command_line())
