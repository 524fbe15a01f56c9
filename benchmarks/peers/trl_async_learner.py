"""Runs the learner steps of TRL's AsyncGRPOTrainer alone: its packing, forward, backward and AdamW.

The whole trainer needs a second GPU, because it sends its weights to a vLLM server by NCCL.
"""

import contextlib
import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from datasets import Dataset
from torch import Tensor
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer, utils

from benchmarks.harness import DTYPE, GPU
from benchmarks.peers.job import GROUP_SIZE, Job
from benchmarks.peers.learner_steps import time_learner_steps
from benchmarks.varlen_attention import compute_varlen_attention
from marl.records import Sample


def select_kernels() -> None:
    """Keep TRL's FlashAttention-3 if the hub or its cache has it, and otherwise substitute torch's attention."""
    if GPU:
        with contextlib.suppress(Exception):  # Which error it is depends on the `kernels` package and on the network.
            async_grpo_trainer._flash_attn()
            print("Attention: TRL's kernel from the hub")
            return

    def attend(*tensors: Tensor, causal: bool, window_size: tuple[int, int], **options: Any) -> Tensor:
        assert causal and window_size == (-1, -1)
        return compute_varlen_attention(*tensors, **options)

    print("Attention: torch's kernel")
    async_grpo_trainer._flash_attn = lambda _: SimpleNamespace(flash_attn_varlen_func=attend)
    # As on a GPU, compute logits only at trained positions. On other devices, TRL would compute them everywhere.
    utils._use_triton = lambda _: True


def create_trainer(job: Job) -> AsyncGRPOTrainer:
    """Return a trainer that is ready for `training_step`, and that has no rollout worker and contacts no server."""
    config = AsyncGRPOConfig(
        Path(job.directory, "trl"),
        max_steps=1,
        bf16=DTYPE == "bfloat16",
        use_cpu=not GPU,
        report_to="none",
        epsilon=1.0,  # marl clips nothing in a step's only minibatch, so this makes the two gradients comparable.
        **{"token_budget": job.workload.max_context} | job.settings,  # By default it is the server's context length.
    )
    dataset = Dataset.from_dict({"prompt": job.list_conversations()})
    clients = dict.fromkeys(["AsyncVLLMClient", "WeightTransferClient", "AsyncRolloutWorker"], mock.DEFAULT)
    # The peak FLOP/s are only for a metric, and TRL cannot look them up on a CPU.
    with mock.patch.multiple(async_grpo_trainer, get_peak_flops_per_device=mock.DEFAULT, **clients):
        trainer = AsyncGRPOTrainer(job.workload.model, mock.Mock(), config, dataset)
    # The rest is what `trainer.train()` does before its first step.
    if config.gradient_checkpointing:
        trainer.model.gradient_checkpointing_enable(config.gradient_checkpointing_kwargs)
    trainer.create_optimizer()
    trainer.model_wrapped, trainer.optimizer = trainer.accelerator.prepare(trainer.model, trainer.optimizer)
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def convert_sample(sample: Sample, group_id: int, sampler_logprob_count: int) -> dict[str, Any]:
    """Return `sample` as TRL's rollout queue yields it."""
    length = len(sample.tokens)
    completion_mask = np.zeros(length, np.int64)
    completion_mask[sample.targets] = 1
    return {
        "input_ids": sample.tokens.astype(np.int64),
        "completion_mask": completion_mask,
        "old_log_probs": np.pad(sample.logprobs, (length - len(sample.targets), 0)),
        "sampling_mask": np.zeros(0, np.int64),
        "sampling_mask_counts": np.zeros(length, np.int64),
        "sampler_ids": np.broadcast_to(np.arange(sampler_logprob_count), (length, sampler_logprob_count)),
        "sampler_log_probs": np.broadcast_to(sample.logprobs[0], (length, sampler_logprob_count)),
        "advantage": float(sample.advantages[0]),
        "group_id": group_id,
        "metrics": {},
    }


def run_step(trainer: AsyncGRPOTrainer, samples: list[Sample]) -> float:
    """Take one optimizer step on `samples`, and return the gradient's norm."""
    config = trainer.args
    sampler_logprob_count = config.num_sampler_logprobs if config.score_centering else 0
    rows = [async_grpo_trainer.TreeRow()]
    for index, sample in enumerate(samples):  # TRL's batcher does the same on one rank, but never ends a step.
        converted = convert_sample(sample, index // GROUP_SIZE, sampler_logprob_count)
        if not rows[-1].fits(converted, config.token_budget):
            rows.append(async_grpo_trainer.TreeRow())
        rows[-1].add(converted)
    collate = async_grpo_trainer.DataCollatorForRollout(trainer.processing_class.pad_token_id)
    batches, target_count = trainer.get_batch_samples((collate([[row]]) for row in rows), len(rows), config.device)
    for batch in batches:
        trainer.training_step(trainer.model_wrapped, batch, target_count)
    grad_norm = trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), config.max_grad_norm)
    trainer.optimizer.step()
    trainer.model.zero_grad()
    return float(grad_norm)


def main(job: Job) -> None:
    select_kernels()
    time_learner_steps(job, functools.partial(run_step, create_trainer(job)))


if __name__ == "__main__":
    main(Job.load_from_command_line())
