"""Times operations that have no baseline: command start-up, packing, the first step and the longest samples."""

import functools
import subprocess
import sys

import torch

from benchmarks import workloads
from benchmarks.harness import (
    GPU,
    create_temporary_directory,
    init_single_rank,
    measure_seconds,
    parse_arguments,
    print_report,
    summarize_timings,
)
from benchmarks.learner import PACK_TOKENS, ROLES, create_learner, run_learner_step
from learners.packing import build_packs
from marl.records import Sample


def generate_grouped_samples(token_count: int, prompt_tokens: int, reply_tokens: int) -> list[Sample]:
    """Return samples of about `token_count` tokens in all, in groups of eight that share a prompt."""
    samples = workloads.generate_samples(
        token_count // (prompt_tokens + reply_tokens), (prompt_tokens, prompt_tokens), (reply_tokens, reply_tokens)
    )
    for index, sample in enumerate(samples):
        sample.tokens[:prompt_tokens] = samples[index - index % 8].tokens[:prompt_tokens]
    return samples


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=5)
    operations = {
        "marl --help": functools.partial(subprocess.run, [sys.executable, "-m", "marl", "--help"], capture_output=True)
    }
    for prompt_tokens, reply_tokens in [(3000, 250), (80, 20)]:
        for token_count in [10**4] if arguments.smoke else [10**6, 4 * 10**6]:
            packing = functools.partial(
                build_packs, generate_grouped_samples(token_count, prompt_tokens, reply_tokens), ROLES, 16384, 8
            )
            operations[f"packing {token_count:,} tokens for 8 ranks, in samples of {prompt_tokens + reply_tokens}"] = (
                packing
            )
    rows = [
        {"work": name} | summarize_timings([measure_seconds(operation) for _ in range(arguments.repeats)])
        for name, operation in operations.items()
    ]
    with create_temporary_directory() as directory, init_single_rank():
        learner = create_learner(workloads.get_default_model(directory, arguments.smoke))
        steps = {"the learner's first step, of one full pack": (4, (PACK_TOKENS // 4 - 64,) * 2, (64, 64))}
        if GPU:
            steps["a step on a sample of 32,768 tokens, compiling included"] = (1, (24576, 24576), (8192, 8192))
        for name, sizes in steps.items():
            step = functools.partial(run_learner_step, learner, workloads.generate_samples(*sizes))
            rows.append({"work": name, "seconds": measure_seconds(step)})
            if GPU:
                rows[-1]["peak_GiB"] = torch.cuda.max_memory_allocated() / 2**30
    print_report("Seconds", rows, arguments.json, speedup=None)


if __name__ == "__main__":
    main()
