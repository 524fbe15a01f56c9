"""Settings for processes and hardware."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from marl.config.base import BaseConfig
from marl.config.metadata import Affects, Synonym, Trl, Verl

MAX_POOL_SIZE = 1024
WORKER_POOLS = ("rollout", "tools")
"""The pool names of the rollout workers and the tool workers, in `marl status` and `marl scale`."""


class PoolConfig(BaseConfig):
    replicas: Annotated[int | None, Affects.NEITHER] = Field(default=None, ge=1, le=MAX_POOL_SIZE)
    """The initial number of inference engines in the pool. By default the GPUs that the learner does not use are
    divided among the pools in proportion to their expected load."""
    min: Annotated[int | None, Affects.NEITHER, Synonym("min_replicas")] = Field(default=None, ge=1, le=MAX_POOL_SIZE)
    """The minimum number of engines under autoscaling. By default, the initial number."""
    max: Annotated[int | None, Affects.NEITHER, Synonym("max_replicas")] = Field(default=None, ge=1, le=MAX_POOL_SIZE)
    """The maximum number of engines under autoscaling. By default, the initial number."""
    target: Annotated[int, Affects.NEITHER] = Field(default=128, ge=1)
    """The number of in-flight requests per engine above which the pool scales up."""
    tensor_parallel: Annotated[
        int,
        Affects.NEITHER,
        Trl("vllm_tensor_parallel_size"),
        Verl("actor_rollout_ref.rollout.tensor_model_parallel_size"),
        Synonym("tensor_parallel_size"),
    ] = Field(default=1, ge=1, le=64)
    """The tensor parallel size: the number of GPUs per engine, all on one node."""

    @model_validator(mode="after")
    def _validate_size_order(self) -> Self:
        sizes = [size for size in (self.min, self.replicas, self.max) if size]
        if sizes != sorted(sizes):
            raise ValueError(f"min ({self.min}), replicas ({self.replicas}) and max ({self.max}) must be in that order")
        return self


class EngineConfig(BaseConfig):
    kind: Annotated[
        str, Affects.PREDICTIONS, Trl("use_vllm", "is a boolean"), Verl("actor_rollout_ref.rollout.name")
    ] = "auto"
    """The inference engine: `vllm`, `transformers`, or the import path of a custom engine. `auto` selects vLLM if
    there is a GPU."""
    args: Annotated[dict[str, Any], Affects.PREDICTIONS, Verl("actor_rollout_ref.rollout.engine_kwargs.vllm")] = {}
    """Keyword arguments of the inference engine: any vLLM engine argument, or `cache_tokens` and `max_batch` for
    `transformers`."""


class RolloutConfig(BaseConfig):
    workers: Annotated[int, Affects.NEITHER, Verl("actor_rollout_ref.rollout.agent.num_workers")] = Field(
        default=1, ge=1, le=MAX_POOL_SIZE
    )
    """The number of rollout workers, which are the processes that run workflows."""
    max_workers: Annotated[int | None, Affects.NEITHER] = Field(default=None, ge=1, le=MAX_POOL_SIZE)
    """The maximum number of rollout workers under autoscaling. By default they do not autoscale."""
    target: Annotated[int, Affects.NEITHER] = Field(default=128, ge=1)
    """The number of in-flight groups per rollout worker above which the rollout workers scale up."""
    timeout: Annotated[float, Affects.NEITHER] = Field(default=7200, gt=0)
    """The episode timeout in seconds, after which the episode counts as failed. It excludes the wait for admission
    under `rollout.max_episodes`."""
    block_timeout: Annotated[float, Affects.NEITHER] = Field(default=10, gt=0)
    """The time in seconds for which a workflow or a reward function may block the event loop before its episode
    fails."""
    max_episodes: Annotated[int | None, Affects.NEITHER] = Field(default=None, ge=1)
    """The maximum number of concurrent episodes. By default 128 per ready engine, or the engine's `max_batch` or
    `max_num_seqs` if that is set."""
    tool_workers: Annotated[int, Affects.NEITHER] = Field(default=1, ge=1, le=MAX_POOL_SIZE)
    """The number of tool workers, which are the processes that run tools."""
    max_tool_workers: Annotated[int | None, Affects.NEITHER] = Field(default=None, ge=1, le=MAX_POOL_SIZE)
    """The maximum number of tool workers under autoscaling. By default they do not autoscale."""
    tool_target: Annotated[int, Affects.NEITHER] = Field(default=32, ge=1)
    """The number of in-flight calls per tool worker above which the tool workers scale up."""
    tool_timeout: Annotated[float, Affects.NEITHER] = Field(default=60, gt=0)
    """The timeout in seconds for one attempt at a tool call."""
    tool_cache: Annotated[int, Affects.NEITHER] = Field(default=4096, ge=0)
    """The number of tool results that each tool worker caches. 0 also disables the deduplication of identical calls:
    use it for tools with side effects."""

    @model_validator(mode="after")
    def _validate_worker_counts(self) -> Self:
        if self.max_workers and self.max_workers < self.workers:
            raise ValueError(f"max_workers ({self.max_workers}) cannot be less than workers ({self.workers})")
        if self.max_tool_workers and self.max_tool_workers < self.tool_workers:
            raise ValueError(
                f"max_tool_workers ({self.max_tool_workers}) cannot be less than tool_workers ({self.tool_workers})"
            )
        return self


class LearnerConfig(BaseConfig):
    ranks: Annotated[int | None, Affects.NEITHER, Synonym("world_size")] = Field(default=None, ge=1, le=MAX_POOL_SIZE)
    """The number of FSDP ranks of the learner, with one GPU each. By default half of the GPUs and at least 1, or
    all GPUs under `cluster.time_sharing`."""
    pack_tokens: Annotated[
        int | None,
        Affects.NEITHER,
        Trl("per_device_train_batch_size", "counts sequences"),
        Verl("actor_rollout_ref.actor.ppo_max_token_len_per_gpu"),
        Verl("actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu", "counts sequences"),
        Synonym("micro_batch_size"),
    ] = Field(default=None, ge=16)
    """The microbatch size in tokens: the number of tokens in one packed forward pass, counting a shared prefix once.
    By default 16,384 on a GPU and 2,048 on a CPU, or more if a sample is longer. It is the share of one rank, so
    `learner.sequence_parallel` multiplies it."""
    sequence_parallel: Annotated[
        int,
        Affects.NEITHER,
        Verl("actor_rollout_ref.actor.ulysses_sequence_parallel_size"),
        Verl("actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size"),
        Synonym("context_parallel"),
    ] = Field(default=1, ge=1, le=MAX_POOL_SIZE)
    """The number of learner ranks that share each microbatch, by Ulysses sequence parallelism. Raise it when the
    activations of one long sample do not fit on a GPU. It must divide `learner.ranks` and the number of attention
    heads."""

    @model_validator(mode="after")
    def _validate_sequence_parallel(self) -> Self:
        if self.ranks and self.ranks % self.sequence_parallel:
            raise ValueError(f"sequence_parallel ({self.sequence_parallel}) must divide ranks ({self.ranks})")
        return self


class ClusterConfig(BaseConfig):
    address: Annotated[str | None, Affects.NEITHER] = None
    """The address of a Ray cluster to join. Without it or `RAY_ADDRESS`, marl starts a local Ray instance for the
    duration of the run."""
    gpus: Annotated[
        int | None,
        Affects.NEITHER,
        Verl("trainer.n_gpus_per_node", "counts the GPUs of one node"),
        Verl("trainer.nnodes", "counts nodes"),
        Synonym("num_gpus"),
    ] = Field(default=None, ge=0)
    """The initial number of GPUs across all nodes. 0 runs on the CPU. By default all GPUs, or a small number if the VM
    launcher has not started any yet."""
    gpu_memory: Annotated[float | None, Affects.NEITHER] = Field(default=None, ge=8)
    """The memory of each GPU in GiB. By default that of the driver's GPU, or 80 if the driver has none. A value below
    that of the driver's GPU limits the run to it."""
    time_sharing: Annotated[
        bool | None,
        Affects.NEITHER,
        Trl("vllm_enable_sleep_mode"),
        Verl("actor_rollout_ref.rollout.free_cache_engine"),
        Synonym("sleep_mode"),
    ] = None
    """Whether the learner and the engines use the same GPUs in turn. The engines then sleep while the learner trains,
    and the learner moves its state to host memory while they sample. By default the memory estimate decides."""
    threads: Annotated[int | None, Affects.NEITHER] = Field(default=None, ge=1)
    """The number of CPU threads of each engine, and of a node's learner ranks together. By default the node's core
    count, up to 16, or up to 4 when GPUs are used."""
    node_roles: Annotated[bool, Affects.NEITHER] = False
    """Whether to wait for the Ray autoscaler to add `cluster.gpus` GPUs and nodes of each node role, if the cluster
    has none yet."""
    deadline: Annotated[float, Affects.NEITHER] = Field(default=900, gt=0)
    """The timeout in seconds for acquiring the cluster resources that the run requires."""
    hang: Annotated[float, Affects.NEITHER] = Field(default=600, gt=0)
    """The health check timeout in seconds, after which an unresponsive process is replaced."""
    scale_seconds: Annotated[float, Affects.NEITHER] = Field(default=60, gt=0)
    """The autoscaling window in seconds. A pool scales up on its mean load over this window, and scales down on its
    mean load over four times this window."""
