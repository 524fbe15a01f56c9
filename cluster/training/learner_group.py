"""The driver's client for the learner: one object that calls all FSDP ranks."""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from cluster.planning.plan import Plan
from cluster.runtime.failures import format_actor_failure
from cluster.runtime.launcher import ActorLauncher, ActorRecord
from cluster.runtime.supervisor import STARTUP_TIMEOUT_MULTIPLIER, get_health_check_interval
from cluster.runtime.time_sharing import TimeSharing
from cluster.training.learner_metrics import compute_learner_metrics
from learners.actor import CONCURRENCY_GROUPS, LearnerActor
from learners.messages import ModelMetadata, WeightSnapshot, WeightUpdate
from learners.model_scorer import ScoringRequest
from learners.packer import PackedBatch, Packer, split_rank_scores
from marl.errors import UserError
from marl.records import FloatArray, IntArray, Metrics, Sample
from marl.runs.run_directory import RunDirectory

HARDWARE_ERROR_PATTERN = re.compile(r"^(Dist\w*Error|AcceleratorError)|gloo")
"""Matches the errors of a collective or a GPU, which may not recur after a restart."""


class LearnerFailedError(Exception):
    """A learner rank or the batch actor failed. Its state is lost, so the run restarts from the latest checkpoint."""


class LearnerGroup:
    """Starts, monitors and calls the `LearnerActor` of every rank."""

    model_metadata: dict[str, ModelMetadata]
    """By policy or critic name. It and `packer` are set when `wait_until_ready` returns."""
    packer: Packer

    def __init__(self, launcher: ActorLauncher, plan: Plan, run: RunDirectory) -> None:
        self.rank_locations: list[dict[str, Any]] = []
        """Each rank's name, node id and process id, for `marl status`."""
        self.time_sharing = TimeSharing(
            launcher, plan.placement.is_time_shared, self._release_memory, self._restore_memory
        )
        self._launcher = launcher
        self._plan = plan
        self._run = run
        self._specs = plan.build_learner_specs()
        self._sequence_group_size = plan.config.learner.sequence_parallel
        self._ready = asyncio.Event()
        self._failure: LearnerFailedError | None = None
        self._actors: list[ActorRecord] = []

    async def run(self) -> None:
        """Start the ranks and monitor them until one fails. `ActorLauncher.wait_for_resources` must have returned."""
        self._create_actors()
        locations = await self._gather(actor.handle.check_health.remote(math.inf) for actor in self._actors)
        self.rank_locations = [
            {"name": actor.name, "node": node_id, "pid": pid}
            for actor, (node_id, pid) in zip(self._actors, locations, strict=True)
        ]
        await asyncio.gather(self._initialize_ranks(), self._monitor_health())

    async def wait_until_ready(self) -> None:
        """Wait until every rank has loaded its models."""
        await self._ready.wait()

    async def measure_peak_flops(self) -> None:
        """Measure the denominator of MFU. Call it while the engines are idle, since they may share the hardware."""
        self._peak_flops = sum(await self._gather(actor.handle.measure_peak_flops.remote() for actor in self._actors))

    async def train_step(self, batch: PackedBatch, learning_rates: dict[str, float]) -> Metrics:
        """Train each policy and critic that has packs in `batch`, and return the step's metrics."""
        start_time = time.perf_counter()
        rank_stats = await self._gather_in_learner_phase(
            actor.handle.train_step.remote(minibatches, learning_rates)
            for actor, minibatches in self._assign_packs(batch.rank_references)
        )
        learn_seconds = time.perf_counter() - start_time
        metrics = compute_learner_metrics(
            self._specs, self.model_metadata, batch, rank_stats, learn_seconds, self._peak_flops
        )
        return metrics | {"time/learn": learn_seconds}

    async def score_packs(self, request: ScoringRequest) -> list[Any]:
        """Run the forward passes of `request`, and return an object reference to each rank's completed scores."""
        async with self.time_sharing.hold_learner_phase():
            score_references = [
                getattr(actor.handle, request.method).remote(request.model_name, packs)
                for actor, packs in self._assign_packs(request.rank_references)
            ]
            await self._gather(score_references)
        return score_references[:: self._sequence_group_size]  # The ranks of a group return the same scores.

    async def compute_logprobs(self, policy_name: str, samples: Sequence[Sample]) -> list[FloatArray]:
        """Return, for each of the driver's own `samples`, each target's log-probability under the policy."""
        rank_packs = await asyncio.to_thread(self.packer.pack_samples, policy_name, samples)
        request = ScoringRequest("compute_logprobs", policy_name, list(map(ray.put, rank_packs)))
        return split_rank_scores(rank_packs, await self._gather(await self.score_packs(request)))

    async def get_weight_update(self, step: int) -> WeightUpdate:
        """Wait for and return all ranks' weight deltas of `step`. Call it once after each `train_step`."""
        updates = await self._gather(actor.handle.get_weight_update.remote(step) for actor in self._actors)
        return _merge_weight_updates(updates)

    async def take_snapshot(self, probes: Mapping[str, IntArray], include_weights: bool) -> WeightSnapshot:
        """Return each policy's log-probabilities of its probe tokens and, with `include_weights`, all its weights."""
        snapshots = await self._gather_in_learner_phase(
            actor.handle.take_snapshot.remote(probes, include_weights) for actor in self._actors
        )
        full_weights = None
        if include_weights:
            full_weights = _merge_weight_updates([snapshot.full_weights for snapshot in snapshots])
        return WeightSnapshot(snapshots[0].weights_step, snapshots[0].probe_logprobs, full_weights)

    async def start_save(self, shard_directory: Path) -> None:
        """Start saving a checkpoint, and return once every rank can train again."""
        await self._gather_in_learner_phase(actor.handle.start_save.remote(shard_directory) for actor in self._actors)

    async def wait_for_save(self) -> None:
        """Wait until the checkpoint of `start_save` is on disk."""
        await self._gather(actor.handle.wait_for_save.remote() for actor in self._actors)

    def _create_actors(self) -> None:
        """Create each rank's actor. Ranks on the same node split its threads equally."""
        plan = self._plan
        node_ids = self._launcher.get_rank_node_ids()
        for rank, (allocation, node_id) in enumerate(zip(plan.placement.ranks, node_ids, strict=True)):
            node_threads = plan.config.cluster.threads or min(plan.max_threads, self._launcher.count_cores(node_id))
            actor = self._launcher.create_actor(
                LearnerActor,
                f"learner-{rank}",
                "learner",
                allocation,
                thread_count=max(1, node_threads // node_ids.count(node_id)),
                is_synchronous=plan.config.train.max_staleness == 0 or allocation.is_time_shared,
                concurrency_groups=CONCURRENCY_GROUPS,
            )
            self._actors.append(actor)

    async def _initialize_ranks(self) -> None:
        """Check that every rank can access the run directory, form the process group, and load the models."""
        run = self._run
        handles = [actor.handle for actor in self._actors]
        has_access = await self._gather(handle.path_exists.remote(run.path / "run.json") for handle in handles)
        if not all(has_access):
            raise UserError(
                f"Learner rank {has_access.index(False)} cannot access run.dir={run.path}. "
                "Set run.dir to a directory on shared storage."
            )
        store_address = None
        if len(handles) > 1:
            (store_address,) = await self._gather([handles[0].create_store.remote(len(handles))])
        on_gpu = self._plan.placement.gpu_count > 0
        await self._gather(
            handle.init_process_group.remote(rank, len(handles), store_address, on_gpu)
            for rank, handle in enumerate(handles)
        )
        checkpoint_step = run.get_checkpoint_step()
        shard_directory = run.get_latest_checkpoint().shard_directory if checkpoint_step else None
        rank_metadata = await self._gather(
            handle.load_models.remote(self._plan.models, self._specs, checkpoint_step, shard_directory)
            for handle in handles
        )
        self.model_metadata = rank_metadata[0]
        self.packer = self._create_packer()
        self._ready.set()

    def _assign_packs(self, references: Sequence[Any]) -> Iterator[tuple[ActorRecord, Any]]:
        """Yield each rank's actor with the reference to its packs. `references` has one for each sequence group."""
        for rank, actor in enumerate(self._actors):
            yield actor, references[rank // self._sequence_group_size]

    def _create_packer(self) -> Packer:
        spec = next(iter(self._specs.values()))
        return Packer(
            roles=spec.roles,
            pack_tokens=spec.pack_tokens,
            is_capacity_fixed=bool(self._plan.config.learner.pack_tokens),
            rank_count=len(self._actors) // self._sequence_group_size,
            shares_prefixes={name: metadata.shares_prefixes for name, metadata in self.model_metadata.items()},
        )

    async def _monitor_health(self) -> None:
        while True:
            await asyncio.sleep(get_health_check_interval(self._launcher.config))
            await self._check_health()

    async def _check_health(self) -> None:
        """Raise LearnerFailedError if a rank has died, is unresponsive or has stalled."""
        timeout_seconds = self._launcher.config.hang
        stall_timeout_seconds = STARTUP_TIMEOUT_MULTIPLIER * timeout_seconds
        health_checks = (
            asyncio.wait_for(actor.handle.check_health.remote(stall_timeout_seconds), timeout_seconds)
            for actor in self._actors
        )
        results = await asyncio.gather(*health_checks, return_exceptions=True)
        for actor, result in zip(self._actors, results, strict=True):
            if isinstance(result, Exception) and not self._failure:
                reason = format_actor_failure(result, timeout_seconds)
                self._failure = LearnerFailedError(f"Actor {actor.name} failed. {reason}")
                self._kill_actors()  # The other ranks would block in their next collective.
        if self._failure:
            raise self._failure

    def _kill_actors(self) -> None:
        for actor in self._actors:
            self._launcher.kill_actor(actor)

    async def _release_memory(self) -> None:
        await self._gather(actor.handle.release_memory.remote() for actor in self._actors)

    async def _restore_memory(self) -> None:
        await self._gather(actor.handle.restore_memory.remote() for actor in self._actors)

    async def _gather_in_learner_phase(self, calls: Iterator[Awaitable[Any]]) -> list[Any]:
        """Make remote `calls` that use the ranks' tensors, once those are on their devices, and return the results."""
        async with self.time_sharing.hold_learner_phase():
            return await self._gather(calls)

    async def _gather(self, calls: Iterable[Awaitable[Any]]) -> list[Any]:
        """Return the results of remote `calls`. Raise LearnerFailedError if a rank or its hardware failed."""
        try:
            return await asyncio.gather(*calls)
        except ray.exceptions.RayError as error:
            await self._check_health()  # When one rank dies, the first error often comes from another rank.

            if isinstance(error, ray.exceptions.RayTaskError) and not _is_recoverable(error.cause):
                raise
            raise LearnerFailedError(f"A learner rank failed. {format_actor_failure(error, 0)}") from None


def _is_recoverable(error: BaseException) -> bool:
    """Return whether a rank's `error` comes from its hardware, or from packs that were lost with the batch actor."""
    return isinstance(error, ray.exceptions.ObjectLostError) or bool(HARDWARE_ERROR_PATTERN.search(repr(error)))


def _merge_weight_updates(updates: Sequence[WeightUpdate]) -> WeightUpdate:
    """Concatenate the ranks' buckets of each policy."""
    buckets = {name: [bucket for update in updates for bucket in update.buckets[name]] for name in updates[0].buckets}
    return WeightUpdate(buckets, sum(update.nbytes for update in updates))
