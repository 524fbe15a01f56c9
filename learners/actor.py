"""The Ray actor that runs one learner rank."""

import contextlib
import dataclasses
import datetime
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist

from learners.checkpoint import AsyncSave, load_checkpoint
from learners.learner import Learner
from learners.messages import LearnerSpec, ModelMetadata, StepStats, WeightSnapshot, WeightUpdate
from learners.model.sharded_model import ShardedModel
from learners.offload import HostOffload
from learners.packing import Pack
from learners.rank_context import RankContext
from learners.weight_publisher import WeightPublisher
from marl.inference.weight_transfer import WeightDelta
from marl.models.hub import ModelFiles
from marl.records import FloatArray, IntArray
from marl.system.heap import trim_heap
from marl.system.logs import redirect_output

CONCURRENCY_GROUPS = {"weights": 1, "checkpoint": 1, "health": 2}
"""The thread counts for methods that must respond while a training step occupies the actor's main thread."""
COLLECTIVE_TIMEOUT = datetime.timedelta(minutes=30)
GPU_MEMORY_MARGIN = 0.05
"""The fraction of GPU memory that a rank may use beyond its allocation: half of what placement leaves unallocated."""


def _detect_stalls[T](method: Callable[..., T]) -> Callable[..., T]:
    """Decorate a method so that, while it runs, `check_health` fails if forward passes stop completing."""

    @functools.wraps(method)
    def run_method(actor: "LearnerActor", *arguments: Any) -> T:
        actor.record_progress()
        try:
            return method(actor, *arguments)
        finally:
            actor.last_progress_time = None

    return run_method


class LearnerActor:
    """One FSDP rank of all trained policies and critics. Call `init_process_group` and then `load_models` first."""

    def __init__(self, log_path: Path | None) -> None:
        # Ray turns an exception in a constructor into a dead actor, so everything that can fail happens later.
        redirect_output(log_path)
        self.last_progress_time: float | None = None
        """The `time.monotonic()` of the current call's start or latest forward pass, or None between calls."""

    def record_progress(self, *_: Any) -> None:
        """Reset the stall timer. This method is also a forward hook, whose arguments it ignores."""
        self.last_progress_time = time.monotonic()

    def create_store(self, rank_count: int) -> tuple[str, int]:
        """Create the rendezvous store on rank 0, and return its host and port."""
        host = ray.util.get_node_ip_address()
        # A socket that TCPStore creates itself would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, rank_count, True, COLLECTIVE_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def init_process_group(self, rank: int, rank_count: int, address: tuple[str, int] | None, on_gpu: bool) -> None:
        """Join the other ranks. `address` is the result of `create_store`, or None if there is only one rank."""
        store: dist.Store
        if address is None:
            store = dist.HashStore()
        elif rank == 0:
            store = self._store
        else:
            store = dist.TCPStore(*address, rank_count, timeout=COLLECTIVE_TIMEOUT)
        if on_gpu:
            torch.cuda.set_device(0)  # Ray makes only the actor's own GPU visible.
        _select_gloo_interface()
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=rank_count, timeout=COLLECTIVE_TIMEOUT)
        self._checkpoint_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._publish_stream = torch.cuda.Stream() if on_gpu else None

    @_detect_stalls
    def load_models(
        self,
        models: Mapping[str, ModelFiles],
        specs: Mapping[str, LearnerSpec],
        checkpoint_step: int,
        shard_directory: Path | None,
    ) -> dict[str, ModelMetadata]:
        """Create a learner for each spec, restore it from `shard_directory` if that is set, and return its metadata."""
        specs = {
            name: dataclasses.replace(spec, model=models[spec.model].ensure_local_directory())
            for name, spec in specs.items()
        }
        _limit_memory_caches(next(iter(specs.values())))
        self._rank_context = RankContext(list(specs.values()))
        self._learners = {
            name: Learner(spec, self._rank_context) for name, spec in specs.items() if not spec.is_teacher
        }
        self._teachers = {
            name: self._rank_context.base_models[spec.model] for name, spec in specs.items() if spec.is_teacher
        }
        self._weights_step = checkpoint_step
        sharded_models = {name: model.sharded_model for name, model in (self._learners | self._teachers).items()}
        for sharded_model in set(sharded_models.values()):
            sharded_model.register_forward_hook(self.record_progress)
        if shard_directory:
            load_checkpoint(self._get_state_dicts(), shard_directory)
        for learner in self._learners.values():
            learner.compile_layers()  # In a split run, the engines are still starting.
        self._publishers = {
            name: WeightPublisher(learner.weights, learner.spec.dtype)
            for name, learner in self._learners.items()
            if learner.spec.has_engines and not learner.spec.critic
        }
        self._offload = HostOffload(self._rank_context.device_context.device)
        self._publish_executor = futures.ThreadPoolExecutor(1)
        self._weight_updates: dict[int, futures.Future[WeightUpdate]] = {}
        """The updates that the driver has not yet fetched, by training step."""
        self._pending_save: AsyncSave | None = None
        weights = {name: learner.weights for name, learner in self._learners.items()}
        return {name: _get_model_metadata(model, weights.get(name, {})) for name, model in sharded_models.items()}

    def measure_peak_flops(self) -> float:
        """Return this rank's FLOP/s on large matrix multiplications."""
        return self._rank_context.measure_peak_flops()

    @_detect_stalls
    def train_step(
        self, minibatches: dict[str, list[list[Pack]]], learning_rates: dict[str, float]
    ) -> dict[str, StepStats]:
        """Train each policy and critic in `minibatches`, and return as soon as the weights are updated.

        A background thread publishes the new weights. It overlaps the next step's gradient computation, which only
        reads the weights, so the learner does not wait for a copy.
        """
        stats = {
            name: self._learners[name].train_step(learner_minibatches, learning_rates[name], self._wait_for_readers)
            for name, learner_minibatches in minibatches.items()
        }
        self._weights_step += 1
        trained_names = {name for name, learner_minibatches in minibatches.items() if learner_minibatches}
        if self._publish_stream:
            self._publish_stream.wait_stream(torch.cuda.current_stream())
        self._weight_updates[self._weights_step] = self._publish_executor.submit(
            self._publish_weights, WeightPublisher.iter_deltas, trained_names
        )
        return stats

    @ray.method(concurrency_group="weights")
    def get_weight_update(self, step: int) -> WeightUpdate:
        """Wait for and return the deltas of the policies that `step` trained. Call it once after each `train_step`."""
        update = self._weight_updates[step].result()
        # The future would keep the buckets in the object store. It is removed only now, for `_wait_for_publisher`.
        del self._weight_updates[step]
        return update

    @_detect_stalls
    def take_snapshot(self, probes: Mapping[str, IntArray], include_weights: bool) -> WeightSnapshot:
        """Return each policy's log-probabilities of its probe tokens and, with `include_weights`, all its weights."""
        self._wait_for_publisher()
        probe_logprobs = {name: self._learners[name].compute_logprobs(tokens) for name, tokens in probes.items()}
        full_weights = None
        if include_weights:
            full_weights = self._publish_weights(WeightPublisher.iter_full_weights, set(self._publishers))
        return WeightSnapshot(self._weights_step, probe_logprobs, full_weights)

    @_detect_stalls
    def compute_values(self, critic_name: str, packs: list[Pack]) -> list[FloatArray]:
        """Return `Learner.compute_values` for each pack."""
        return [self._learners[critic_name].compute_values(pack) for pack in packs]

    @_detect_stalls
    def compute_reference_log_ratios(self, policy_name: str, packs: list[Pack]) -> list[FloatArray]:
        """Return `Learner.compute_reference_log_ratios` for each pack."""
        return [self._learners[policy_name].compute_reference_log_ratios(pack) for pack in packs]

    @_detect_stalls
    @torch.no_grad()
    def compute_logprobs(self, name: str, packs: list[Pack]) -> list[FloatArray]:
        """Return the log-probabilities of each pack's targets under the policy or teacher `name`."""
        network = self._teachers.get(name) or self._learners[name].network
        return [network.predict(pack)[0].cpu().numpy() for pack in packs]

    @_detect_stalls
    def release_memory(self) -> None:
        """Move weights and optimizer state to the host. No method that uses them may run before `restore_memory`."""
        self._wait_for_readers()
        tensors = [tensor for learner in self._learners.values() for tensor in learner.get_trained_tensors()]
        for base_model in self._rank_context.base_models.values():
            tensors += base_model.sharded_model.parameters()
        for publisher in self._publishers.values():
            tensors += publisher.published_bits
        self._offload.offload_tensors(tensors)

    @_detect_stalls
    def restore_memory(self) -> None:
        """Move the tensors of `release_memory` back to the device."""
        self._offload.restore_tensors()

    def path_exists(self, path: Path) -> bool:
        """Return whether `path` exists on this rank's node."""
        return path.exists()

    @_detect_stalls
    def start_save(self, shard_directory: Path) -> None:
        """Start writing the state to `shard_directory`. Training may continue before `wait_for_save`.

        A GPU's state is copied to the host first. A CPU's is written in place, and the next optimizer step waits.
        """
        on_cpu = self._rank_context.device_context.device.type == "cpu"
        self._pending_save = AsyncSave(self._get_state_dicts(), shard_directory, self._checkpoint_group, on_cpu)
        trim_heap()  # An evaluation may follow, in which the engines need the memory of the activations.

    @ray.method(concurrency_group="checkpoint")
    def wait_for_save(self) -> None:
        """Block until the state of `start_save` is on disk, and free any copy of it."""
        assert self._pending_save
        self._pending_save.wait()
        self._pending_save = None

    @ray.method(concurrency_group="health")
    def check_health(self, stall_timeout_seconds: float) -> tuple[str, int]:
        """Return the node id and process id, even during a step. Raise TimeoutError if the current call has stalled."""
        last_progress_time = self.last_progress_time
        if last_progress_time and time.monotonic() - last_progress_time > stall_timeout_seconds:
            raise TimeoutError(f"The learner rank made no progress for {stall_timeout_seconds:g} s (see cluster.hang).")
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def _get_state_dicts(self) -> dict[str, Any]:
        return {name: learner.state_dict() for name, learner in self._learners.items()}

    def _wait_for_readers(self) -> None:
        """Block until the weights and the optimizer state may change."""
        self._wait_for_publisher()
        if pending_save := self._pending_save:
            self.last_progress_time = None  # A slow disk is not a stall.
            pending_save.wait_until_released()
            self.record_progress()

    def _wait_for_publisher(self) -> None:
        """Block until the background thread has finished reading the weights."""
        futures.wait(self._weight_updates.copy().values())

    def _publish_weights(
        self, iter_buckets: Callable[[WeightPublisher], Iterator[list[WeightDelta]]], names: set[str]
    ) -> WeightUpdate:
        """Put the buckets of each policy in `names` into the object store. Critics are ignored."""
        bucket_refs: dict[str, list[Any]] = {name: [] for name in self._publishers if name in names}
        nbytes = 0
        stream_context = torch.cuda.stream(self._publish_stream) if self._publish_stream else contextlib.nullcontext()
        with torch.no_grad(), stream_context:
            for name, policy_refs in bucket_refs.items():
                for bucket in iter_buckets(self._publishers[name]):
                    policy_refs.append(ray.put(bucket))
                    nbytes += sum(delta.nbytes for delta in bucket)
        return WeightUpdate(bucket_refs, nbytes)


def _select_gloo_interface() -> None:
    """Bind gloo to the interface of the node's IP address. By default it uses the hostname's, often 127.0.1.1."""
    node_ip = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == node_ip for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _limit_memory_caches(spec: LearnerSpec) -> None:
    """Limit torch's caching allocator on a GPU, or oneDNN's kernel cache on a CPU."""
    if spec.memory_fraction:
        # Otherwise torch would cache memory that an engine on the same GPU needs to load weights or to restart.
        torch.cuda.set_per_process_memory_fraction(min(1.0, spec.memory_fraction + GPU_MEMORY_MARGIN))
        return
    # oneDNN caches a kernel for each matrix shape. Only one pack's kernels are reused, and the rest fragment the heap.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(max(256, spec.pack_tokens // 8)))


def _get_model_metadata(sharded_model: ShardedModel, trained_weights: Mapping[str, torch.Tensor]) -> ModelMetadata:
    shapes = {name: tuple(weight.shape) for name, weight in trained_weights.items()}
    return ModelMetadata(sharded_model.dimensions, shapes, sharded_model.model.shares_prefixes)
