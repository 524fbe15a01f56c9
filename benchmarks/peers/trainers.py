"""The trainers and their settings, in the order in which they run. The likely best of each peer comes first."""

import importlib.util
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.harness import DTYPE, GPU
from benchmarks.peers.job import GROUP_SIZE, Workload

MARL_WARM_UP_STEPS = 8 if GPU else 1
"""On a GPU, enough steps to have compiled every shape of pack."""
PEER_WARM_UP_STEPS = min(MARL_WARM_UP_STEPS, 2)
TRL_BATCH_TOKENS = 20_000
"""An estimate of the most padded tokens that TRL can train at once without recomputation, beside vLLM on 80 GB."""
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{section}" for section in ("actor", "model", "rollout"))


@dataclass(frozen=True)
class Trainer:
    family: str
    variant: str
    module: str
    """The module of `benchmarks.peers` that runs it."""
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.family}, {self.variant}"

    @property
    def warm_up_steps(self) -> int:
        return MARL_WARM_UP_STEPS if self.family == "marl" else PEER_WARM_UP_STEPS


def list_step_trainers(workload: Workload) -> list[Trainer]:
    """Return the trainers whose whole steps are compared. The first is marl at its defaults."""
    marl_variants = {"defaults": {}, "on-policy": {"train.max_staleness": 0}}
    if GPU:
        marl_variants |= {"split": {"cluster.time_sharing": False}, "time-shared": {"cluster.time_sharing": True}}
    return _interleave(
        _list_variants("marl", "marl_trainer", marl_variants),
        _list_variants("verl", "verl_trainer", _build_verl_variants(workload)),
        _list_variants("TRL GRPOTrainer", "trl_trainer", _build_trl_variants(workload)),
    )


def list_learners() -> list[Trainer]:
    """Return the trainers whose learner steps are compared. The first is marl's."""
    tuned = {"dtype": DTYPE, "gradient_checkpointing": False, "score_centering": False}
    budgets = (16384, 24576, 8192) if GPU else (2048, 4096)
    variants = {f"tuned, {budget} tokens": tuned | {"token_budget": budget} for budget in budgets}
    if GPU:
        variants["tuned, compiled"] = tuned | {"token_budget": budgets[0], "torch_compile": True}
    variants["defaults"] = {}
    return [
        Trainer("marl", "learner", "marl_learner", {}),
        *_list_variants("TRL AsyncGRPOTrainer", "trl_async_learner", variants),
    ]


def _build_trl_variants(workload: Workload) -> dict[str, dict[str, Any]]:
    """Return arguments of `GRPOConfig` by name. The tuned ones give up fp32 master weights."""
    batch = "per_device_train_batch_size"
    defaults = {"bf16": DTYPE == "bfloat16", "use_cpu": not GPU}
    tuned = defaults | {"gradient_checkpointing": False, "model_init_kwargs": {"dtype": DTYPE}}
    vllm = {"use_vllm": True, "vllm_max_model_length": workload.max_context}
    tuned_vllm = tuned | vllm | {"vllm_importance_sampling_correction": False}
    if not GPU:
        with_vllm = {"tuned, vLLM": tuned_vllm | {batch: 2}} if importlib.util.find_spec("vllm") else {}
        return with_vllm | {"tuned": tuned | {batch: 2}, "defaults": defaults}
    tuned_vllm |= {"use_liger_kernel": True, "vllm_gpu_memory_utilization": 0.2}
    sample_count = workload.batch_size * GROUP_SIZE
    size = min(sample_count, 2 ** ((TRL_BATCH_TOKENS // workload.max_context).bit_length() - 1))
    return {
        f"tuned, batch {size}": tuned_vllm | {batch: size},
        f"tuned, batch {size // 2}": tuned_vllm | {batch: size // 2},
        "tuned, recomputation": tuned_vllm | {batch: min(sample_count, 4 * size), "gradient_checkpointing": True},
        "defaults": defaults | vllm,
    }


def _build_verl_variants(workload: Workload) -> dict[str, dict[str, Any]]:
    """Return verl's Hydra overrides by name. Its `use_prefix_grouper` is absent because no worker of 0.10 reads it."""
    sample_count = workload.batch_size * GROUP_SIZE
    tuned = {
        "trainer.v1.sampler.poll_interval": 0.02,  # By default, verl looks for finished rollouts every 2 s.
        "algorithm.rollout_correction.bypass_mode": True,  # No forward pass for the old log-probabilities.
        f"{MODEL}.enable_gradient_checkpointing": False,
        f"{MODEL}.use_liger": True,
        f"{ACTOR}.strategy": "fsdp2",
        f"{ACTOR}.fsdp_config.reshard_after_forward": False,
        f"{ACTOR}.ppo_max_token_len_per_gpu": 14336,
        f"+{ACTOR}.optim.override_optimizer_config": "{fused:true}",
        f"{ROLLOUT}.gpu_memory_utilization": 0.4,
        f"{ROLLOUT}.max_num_seqs": sample_count,
        f"{ROLLOUT}.max_num_batched_tokens": 16384,
    }
    without_sleep = {
        f"{ROLLOUT}.free_cache_engine": False,
        f"{ROLLOUT}.gpu_memory_utilization": 0.2,
        f"{ACTOR}.ppo_max_token_len_per_gpu": 10240,
    }
    partial_rollouts = {"trainer.v1.trainer_mode": "colocate_async", f"{ROLLOUT}.max_num_seqs": 2 * sample_count}
    return {
        "tuned": tuned,
        "tuned, partial rollouts": tuned | partial_rollouts,
        "tuned, no sleep": tuned | without_sleep,
        "tuned, Liger head": tuned | {f"{MODEL}.fused_kernel_options.impl_backend": "liger"},
        "defaults": {},
    }


def _list_variants(family: str, module: str, variants: Mapping[str, dict[str, Any]]) -> list[Trainer]:
    return [Trainer(family, variant, module, settings) for variant, settings in variants.items()]


def _interleave(*families: list[Trainer]) -> list[Trainer]:
    """Take one variant of each family in turn, so that a run that reaches its time limit has measured every family."""
    return [trainer for trainers in itertools.zip_longest(*families) for trainer in trainers if trainer]
