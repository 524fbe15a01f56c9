"""The parts of a training step that a setting selects, and whole runs of a tiny model."""

import asyncio
import functools
from pathlib import Path

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.features.data import generate_conversation
from benchmarks.features.feature import Calls, Feature, build_calls, build_separate_calls, write_config, write_rows
from benchmarks.harness import init_single_rank
from benchmarks.hybrid_learner import SMOKE_SHAPE, create_hybrid_model, generate_groups
from benchmarks.learner import create_learner, run_learner_step
from benchmarks.peers.workloads import create_chat_tokenizer
from cluster.runtime.connection import start_local_ray
from learners.loss import LossConfig, LossInputs, compute_policy_loss, load_loss_function
from marl.config import load_config
from marl.config.training import TrainConfig
from marl.plugins.algorithms import load_algorithm_class
from marl.plugins.losses import LOSSES
from marl.records import Episode, Group, Task, Turn, Version
from marl.runs.checksums import describe_damage, write_checksums

GROUP_SIZE = 8
REPLY_TOKENS = 100


def prepare_credit(_: Path, group_count: int) -> Calls:
    """Turn groups into samples by each group-relative method."""
    tokens, logprobs = np.arange(REPLY_TOKENS, dtype=np.int32), np.zeros(REPLY_TOKENS, np.float32)

    def build_episode(reward: float) -> Episode:
        turn = Turn(0, "assistant", 0, tokens, tokens, logprobs, 1.0, (Version(1, 0),) * 2, "end", (), 0, "", "", "")
        return Episode(Task("", ""), (turn,), scores={"reward": reward})

    groups = [Group(index, tuple(map(build_episode, range(GROUP_SIZE)))) for index in range(group_count)]

    def assign_credit() -> None:
        for method in ("grpo", "dr_grpo", "rloo"):
            config = load_config({"model": "", "workflow": "direct", "credit": {"method": method}})
            algorithm = load_algorithm_class(method)(config)
            algorithm.build_samples(groups, asyncio.run(algorithm.compute_advantages(groups, None)))

    return {"Python": assign_credit}


def prepare_losses(_: Path, token_count: int) -> Calls:
    """Compute each built-in loss and its gradient, with masked importance sampling."""
    logprobs = -torch.rand(token_count)
    ones = torch.ones(token_count)
    sample_indices = torch.arange(token_count) // REPLY_TOKENS
    inputs = LossInputs(
        logprobs.clone().requires_grad_(), logprobs, logprobs, None, ones, ones, sample_indices, 0 * ones
    )
    config = LossConfig.from_train_config(TrainConfig(importance="mask"))

    def compute_gradients() -> None:
        for name in LOSSES:
            compute_policy_loss(load_loss_function(name), inputs, config).losses.sum().backward()

    return {"Python": compute_gradients}


def prepare_hybrid_step(directory: Path, prompt_length: int) -> Calls:
    learner = create_learner(create_hybrid_model(directory, SMOKE_SHAPE))
    return {"Python": functools.partial(run_learner_step, learner, generate_groups(1, prompt_length, (4, 4)))}


def prepare_checksums(directory: Path, mebibytes: int) -> Calls:
    """Write and verify the checksum of a checkpoint's file."""
    (directory / "weights.safetensors").write_bytes(np.random.default_rng(0).bytes(2**20) * mebibytes)
    return {"Python": lambda: (write_checksums(directory), describe_damage(directory))}


def prepare_run(directory: Path, step_count: int, command: str, settings: dict[str, object]) -> Calls:
    """Run `marl COMMAND` on a tiny model, with a checkpoint after every second step."""
    model = workloads.create_random_model(directory / "model", workloads.TINY)
    create_chat_tokenizer(workloads.TINY["vocab_size"]).save_pretrained(model)
    rows = write_rows(directory / "rows.jsonl", (generate_conversation(index, 1) for index in range(100)))
    config = write_config(directory, {"model": model, "workflow": "direct", "data": {"train": rows, "eval_limit": 0}})
    settings = settings | {"train.steps": step_count, "train.questions": 2, "checkpoint.every": 2}
    overrides = [f"{key}={value}".format(model=model) for key, value in settings.items()]
    return build_separate_calls(lambda name: build_calls(command, config, *overrides, f"run.dir={directory / name}"))


DISTILLATION = {"distill.teacher": "{model}", "credit.method": "distill", "roles.assistant.max_tokens": 4}
FEATURES = [
    Feature("sft", 2, "steps", functools.partial(prepare_run, command="sft", settings={}), start_local_ray),
    Feature(
        "train, distillation",
        2,
        "steps",
        functools.partial(prepare_run, command="train", settings=DISTILLATION),
        start_local_ray,
    ),
    Feature("credit, three methods", 100, "groups", prepare_credit),
    Feature("losses, all three", 100_000, "tokens", prepare_losses),
    Feature("learner step, linear attention", 180, "tokens", prepare_hybrid_step, init_single_rank),
    Feature("checksums", 50, "MiB", prepare_checksums),
]
