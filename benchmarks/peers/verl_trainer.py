"""Trains with verl 0.10, on a Ray that marl starts."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import ray
from hydra import compose, initialize_config_module
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import validate_config

from benchmarks.peers.job import GROUP_SIZE, Job
from benchmarks.peers.trainers import ACTOR, MODEL, ROLLOUT
from cluster.runtime.connection import start_local_ray

PLUGIN_MODULE = "benchmarks.peers.verl_plugin"


def write_dataset(job: Job) -> Path:
    rows = [
        {"prompt": messages, "data_source": "", "reward_model": {"ground_truth": ""}, "extra_info": {"index": index}}
        for index, messages in enumerate(job.list_conversations())
    ]
    path = Path(job.directory, "prompts.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def build_config(job: Job) -> Any:
    """Return verl's validated configuration: GRPO on one GPU, without a reference model, validation or checkpoints."""
    workload = job.workload
    dataset = write_dataset(job)
    overrides = {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": dataset,
        "data.val_files": dataset,
        "data.shuffle": False,
        "data.dataloader_num_workers": 0,
        "data.train_batch_size": workload.batch_size,
        "data.max_prompt_length": workload.max_context - workload.max_tokens,
        "data.max_response_length": workload.max_tokens,
        f"{MODEL}.path": workload.model,
        f"{MODEL}.external_lib": PLUGIN_MODULE,
        f"{ACTOR}.ppo_mini_batch_size": workload.batch_size,
        f"{ROLLOUT}.name": "vllm",
        f"{ROLLOUT}.n": GROUP_SIZE,
        f"{ROLLOUT}.tensor_model_parallel_size": 1,
        f"{ROLLOUT}.max_model_len": workload.max_context,
        f"{ROLLOUT}.agent.num_workers": min(4, workload.batch_size),
        "reward.num_workers": 2,
        "reward.custom_reward_function.path": f"pkg://{PLUGIN_MODULE}",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 2,
        "trainer.n_gpus_per_node": 1,
        "trainer.logger": "[file]",
        "trainer.total_epochs": 1,
        "trainer.val_before_train": False,
        "trainer.resume_mode": "disable",
        "trainer.default_local_dir": Path(job.directory, "checkpoints"),
    }
    if importlib.util.find_spec("flash_attn") is None:
        overrides[f"+{MODEL}.override_config.attn_implementation"] = "varlen"
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", [f"{key}={value}" for key, value in (overrides | job.settings).items()])
    validate_config(config, need_reference_policy(config), need_critic(config))
    return config


def main(job: Job) -> None:
    config = build_config(job)
    if not job.gpu_count:
        sys.exit("verl accepted its configuration, and needs a GPU to train.")
    # verl would pass its variables to ray.init(). The workers of a local Ray inherit them from this process instead.
    os.environ |= get_ppo_ray_runtime_env(config)["env_vars"]
    os.environ |= {"TRANSFER_QUEUE_ENABLE": "1", "VERL_FILE_LOGGER_PATH": str(job.metrics_path)}
    with start_local_ray(job.gpu_count):
        ray.get(TaskRunnerV1.remote().run.remote(config))


if __name__ == "__main__":
    main(Job.load_from_command_line())
