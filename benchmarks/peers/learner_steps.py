"""The samples on which learners are compared, and the loop that times their steps."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from transformers import AutoTokenizer

from benchmarks.harness import read_clock
from benchmarks.peers.job import GROUP_SIZE, Job
from marl.records import Sample


def iter_batches(job: Job) -> Iterator[list[Sample]]:
    """Yield each step's samples: `GROUP_SIZE` random replies to each prompt, which depend only on that prompt."""
    workload = job.workload
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    for conversations in itertools.batched(job.list_conversations(), workload.batch_size):
        sequences = []
        for prompt in tokenizer.apply_chat_template(list(conversations), add_generation_prompt=True)["input_ids"]:
            rng = np.random.default_rng(prompt)
            for _ in range(GROUP_SIZE):
                length = rng.geometric(1 / workload.mean_reply) if workload.mean_reply else workload.max_tokens
                reply = rng.integers(len(tokenizer), size=min(length, workload.max_tokens))
                sequences.append((prompt, reply, rng.normal()))
        target_count = sum(len(reply) for _, reply, _ in sequences)
        yield [_build_sample(*sequence, -math.log(len(tokenizer)), 1 / target_count) for sequence in sequences]


def time_learner_steps(job: Job, run_step: Callable[[list[Sample]], float]) -> None:
    """Call `run_step`, which returns the gradient's norm, on each batch, and report each step to `job`."""
    for samples in iter_batches(job):
        start = read_clock()
        grad_norm = run_step(samples)
        job.append_metrics(
            seconds=read_clock() - start,
            prompt_tokens=statistics.mean(int(sample.targets[0]) for sample in samples),
            reply_tokens=statistics.mean(len(sample.targets) for sample in samples),
            grad_norm=grad_norm,
        )


def _build_sample(prompt: Sequence[int], reply: np.ndarray, advantage: float, logprob: float, weight: float) -> Sample:
    tokens = np.concatenate([prompt, reply], dtype=np.int32)
    targets = np.arange(len(prompt), len(tokens), dtype=np.int32)
    ones = np.ones(len(reply), np.float32)
    return Sample("agent", tokens, targets, logprob * ones, ones, advantage * ones, weight * ones)
