"""Times the learner's step on a gated-delta hybrid, on a prefix tree and with one sample per pass."""

import dataclasses
import functools
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import workloads
from benchmarks.harness import (
    GPU,
    Row,
    create_temporary_directory,
    init_single_rank,
    measure_seconds,
    parse_arguments,
    print_report,
    summarize_timings,
)
from benchmarks.learner import PACK_TOKENS, ROLES, create_learner
from learners.packing import build_packs
from marl.records import Sample

GROUP_SIZE = 8
QWEN3_5_0_8B = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
CPU_SHAPE = QWEN3_5_0_8B | {
    "vocab_size": 248320 // 12,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}
"""Half the width and a sixth of the layers, of which three have linear attention. The LM head shrinks in proportion."""
SMOKE_SHAPE = (
    CPU_SHAPE | workloads.TINY | {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
)


def create_hybrid_model(directory: Path, shape: dict[str, Any]) -> str:
    """Save a Qwen3.5 text model with random weights, and return its directory."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", **shape, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    return str(directory)


def generate_groups(group_count: int, prompt_length: int, reply_range: tuple[int, int]) -> list[Sample]:
    """Return `group_count` groups of random samples. The samples of a group share their prompt."""
    samples = workloads.generate_samples(group_count * GROUP_SIZE, (prompt_length, prompt_length), reply_range)
    prompts = np.repeat([sample.tokens[:prompt_length] for sample in samples[::GROUP_SIZE]], GROUP_SIZE, axis=0)
    return [
        dataclasses.replace(sample, tokens=np.concatenate([prompt, sample.tokens[prompt_length:]]))
        for sample, prompt in zip(samples, prompts, strict=True)
    ]


def measure_steps(model: str, samples: Sequence[Sample], repeats: int) -> Row:
    """Return the timings of a new learner's steps on `samples`."""
    learner = create_learner(model)
    shares_prefixes = learner.sharded_model.model.shares_prefixes

    def run_step(step_samples: Sequence[Sample]) -> None:
        learner.train_step(build_packs(step_samples, ROLES, PACK_TOKENS, 1, shares_prefixes), lr=1e-6)

    run_step(samples if GPU else samples[:1])  # It allocates Adam's state, and on a GPU it compiles each pack shape.
    times = [measure_seconds(functools.partial(run_step, samples)) for _ in range(repeats)]
    (packs,) = build_packs(samples, ROLES, PACK_TOKENS, 1, shares_prefixes)
    return {
        "learner": "prefix tree" if shares_prefixes else "one sample per pass",
        "computed_tokens": sum(len(pack.tokens) for pack in packs),
        **summarize_timings(times),
    }


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=3)
    if arguments.smoke:
        shape, samples = SMOKE_SHAPE, generate_groups(1, 100, (5, 15))
    elif GPU:
        shape, samples = QWEN3_5_0_8B, generate_groups(4, 3000, (100, 400))
    else:
        shape, samples = CPU_SHAPE, generate_groups(1, 800, (25, 100))
    with create_temporary_directory() as directory, init_single_rank():
        model = create_hybrid_model(directory, shape)
        tree_row = measure_steps(model, samples, arguments.repeats)
        gc.collect()
        torch.cuda.empty_cache()
        # The path of models without prefix sharing: transformers' own layers, on the same learner.
        with mock.patch("marl.models.loader._supports_prefix_sharing", return_value=False):
            baseline_row = measure_steps(model, samples, arguments.repeats)
    speedup = baseline_row["seconds"] / tree_row["seconds"]
    print_report("Seconds per learner step", [tree_row, baseline_row], arguments.json, speedup=speedup)


if __name__ == "__main__":
    main()
