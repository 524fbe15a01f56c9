"""Transfers each version of the weights from the learner to every engine, and verifies engines against the learner."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actors.weight_cache_actor import WeightCacheActor
from cluster.planning.plan import Plan
from cluster.runtime.failures import ACTOR_ERRORS, format_actor_failure
from cluster.runtime.launcher import ActorLauncher, ActorRecord
from cluster.runtime.replica import EngineSubscription, Replica
from cluster.training.learner_group import LearnerGroup
from learners.messages import WeightSnapshot, WeightUpdate
from marl.errors import UserError
from marl.inference.weight_transfer import WeightFile
from marl.records import IntArray, Metrics, Version

PROBE_TEXT = "The river rises in the northern hills and flows south through three old towns before it reaches the sea."
"""The text on which an engine's log-probabilities are compared with the learner's."""
LOGPROB_TOLERANCES = {"bfloat16": 0.25, "float32": 0.01}
"""The mean absolute log-probability gap that rounding can cause, by dtype. Wrong weights cause about 1 or more."""


@dataclass(eq=False)
class NodeWeightCache:
    """One node's copy of the weights, from which the node's engines load."""

    actor: ActorRecord
    version: Version | None = None
    """None until the cache has received the full weights."""
    files: dict[str, WeightFile] = field(default_factory=dict)
    """The file of every trained policy, once `version` is set."""


class WeightSync:
    """Keeps all registered engines at the learner's latest version.

    An engine that fails to load a version within `cluster.hang` is replaced, so it cannot block the others forever.
    """

    def __init__(self, launcher: ActorLauncher, plan: Plan, learner_group: LearnerGroup, version: Version) -> None:
        self.tolerance = LOGPROB_TOLERANCES[plan.dtype]
        self.time_sharing = learner_group.time_sharing
        self._launcher = launcher
        self._plan = plan
        self._learner_group = learner_group
        self._version = version
        self._version_condition = asyncio.Condition()
        """Held while weights are loaded or verified, and notified after each push."""
        self._pools: list[Mapping[int, Replica]] = []
        self._node_caches: dict[str, NodeWeightCache] = {}
        self._has_unverified_engines = asyncio.Event()

    def add_pool(self, replicas: Mapping[int, Replica]) -> None:
        """Track a pool whose engines will register. `replicas` is its supervisor's live membership."""
        self._pools.append(replicas)

    async def register_engine(self, replica: Replica, pool: str, request_replacement: Callable[[str], None]) -> None:
        """Subscribe an engine, and wait until it has the current weights and is verified, or is unregistered."""
        plan = self._plan
        adapter_names = {name: name if name in plan.adapters else None for name in plan.get_trained_policies(pool)}
        subscription = EngineSubscription(replica, adapter_names, request_replacement, asyncio.Future())
        replica.subscription = subscription
        if replica.node_id not in self._node_caches:
            actor = self._launcher.create_actor_on_node(replica.node_id, WeightCacheActor, "weights")
            self._node_caches[replica.node_id] = NodeWeightCache(actor)
        self._has_unverified_engines.set()
        await asyncio.shield(subscription.verification)

    def unregister_engine(self, replica: Replica) -> None:
        """Unsubscribe an engine, if it is subscribed."""
        subscription = replica.subscription
        if subscription is None:
            return
        replica.subscription = None
        if not subscription.verification.done():
            subscription.verification.set_result(None)
        if not self._get_node_subscriptions(replica.node_id):
            # A cache without engines would keep Ray's autoscaler from removing the node.
            self._launcher.kill_actor(self._node_caches.pop(replica.node_id).actor)

    async def push_weights(self, step: int) -> Metrics:
        """Load the weights of `step` into every engine. Call it once after each training step, never concurrently."""
        start_time = time.perf_counter()
        # Time-shared engines read the node's copy when they wake, so they must sleep until it is updated.
        async with self.time_sharing.hold_learner_phase():
            update = await self._learner_group.get_weight_update(step)
            pause_seconds = await self._update_stale_nodes(self._version._replace(step=step), update)
        return {
            "time/sync": time.perf_counter() - start_time,
            "time/paused": pause_seconds,
            "sync_bytes": update.nbytes,
        }

    async def verify_engines(self) -> None:
        """Have `run` verify every engine again, and wait until it has."""
        for subscription in self._get_subscriptions():
            if subscription.verification.done():
                subscription.verification = asyncio.Future()
        self._has_unverified_engines.set()
        verifications = [asyncio.shield(subscription.verification) for subscription in self._get_subscriptions()]
        async with self.time_sharing.request_engine_phase():
            await asyncio.gather(*verifications)

    async def run(self) -> None:
        """Initialize and verify waiting engines in batches, forever. Raise UserError if one differs from the learner.

        The learner takes each snapshot between two steps, and never waits for an engine.
        """
        probes = await asyncio.to_thread(self._encode_probes)
        await self._learner_group.wait_until_ready()
        while True:
            await self._has_unverified_engines.wait()
            has_empty_cache = any(cache.version is None for cache in self._node_caches.values())
            # A local variable for the snapshot would keep its weights in the object store until the next iteration.
            await self._initialize_engines(await self._learner_group.take_snapshot(probes, has_empty_cache), probes)
            if not self._get_unverified_subscriptions():
                self._has_unverified_engines.clear()

    async def _update_stale_nodes(self, version: Version, update: WeightUpdate) -> float:
        """Make `version` current on every initialized node, and return the engines' longest pause in seconds."""
        async with self._version_condition:
            self._version = version
            stale_node_ids = [
                node_id for node_id, cache in self._node_caches.items() if cache.version and cache.version < version
            ]
            pause_seconds = await asyncio.gather(
                *(self._update_node(node_id, version, update) for node_id in stale_node_ids)
            )
            self._version_condition.notify_all()
        return max(pause_seconds, default=0)

    async def _initialize_engines(self, snapshot: WeightSnapshot, probes: dict[str, IntArray]) -> None:
        """Fill the empty node caches and verify the waiting engines, unless `snapshot` is already out of date."""
        version = self._version._replace(step=snapshot.weights_step)
        async with self._version_condition:
            await self._version_condition.wait_for(lambda: self._version >= version)
        async with self.time_sharing.hold_engine_phase(), self._version_condition:
            if self._version > version:
                return
            if snapshot.full_weights:
                empty_node_ids = [node_id for node_id, cache in self._node_caches.items() if cache.version is None]
                await asyncio.gather(
                    *(self._update_node(node_id, version, snapshot.full_weights) for node_id in empty_node_ids)
                )
            unverified = self._get_unverified_subscriptions()
            await asyncio.gather(*(self._verify_engine(subscription, snapshot, probes) for subscription in unverified))

    async def _update_node(self, node_id: str, version: Version, update: WeightUpdate) -> float:
        """Apply `update` to a node's cache and its initialized engines, and return their longest pause in seconds."""
        cache = self._node_caches.get(node_id)
        if cache is None:
            return 0
        handle = cache.actor.handle
        try:
            if cache.version is None:
                shapes = {name: self._learner_group.model_metadata[name].shapes for name in update.buckets}
                await self._wait_with_timeout(handle.initialize.remote(self._plan.dtype, shapes))
            files = await self._wait_with_timeout(handle.update_weights.remote(version, cache.version, update.buckets))
        except ACTOR_ERRORS as error:
            self._handle_cache_failure(node_id, cache, error)
            return 0
        if self._node_caches.get(node_id) is not cache:  # The node's last engine was unregistered in the meantime.
            return 0
        cache.version = version
        cache.files = cache.files or files
        pause_seconds = await asyncio.gather(
            *(
                self._load_weights(subscription, files)
                for subscription in self._get_node_subscriptions(node_id)
                if subscription.has_initial_weights
            )
        )
        return max(pause_seconds, default=0)

    async def _load_weights(self, subscription: EngineSubscription, files: dict[str, WeightFile]) -> float:
        """Load the `files` of the engine's policies, and return for how many seconds it paused generation."""
        engine_files = {
            adapter: files[policy] for policy, adapter in subscription.adapter_names.items() if policy in files
        }
        handle = subscription.replica.handle
        try:
            return await self._wait_with_timeout(handle.load_weights.remote(self._version, engine_files))
        except ACTOR_ERRORS as error:
            self._replace_engine(subscription, error, "The weight update failed. ")
            return 0

    async def _verify_engine(
        self, subscription: EngineSubscription, snapshot: WeightSnapshot, probes: dict[str, IntArray]
    ) -> None:
        """Load the initial weights if necessary. Raise UserError if the engine scores `probes` unlike the learner."""
        replica = subscription.replica
        if replica.subscription is None:
            return
        cache = self._node_caches[replica.node_id]
        if not cache.files:
            return
        if not subscription.has_initial_weights:
            try:
                await self._wait_with_timeout(cache.actor.handle.check_health.remote())
            except ACTOR_ERRORS as error:
                self._handle_cache_failure(replica.node_id, cache, error)
                return
            await self._load_weights(subscription, cache.files)
            subscription.has_initial_weights = True
        for policy, adapter in subscription.adapter_names.items():
            try:
                logprobs = await self._wait_with_timeout(replica.handle.score_tokens.remote(probes[policy], adapter))
            except ACTOR_ERRORS as error:
                self._replace_engine(subscription, error)
                return
            if replica.failure_reason:
                continue
            gap = np.abs(logprobs - snapshot.probe_logprobs[policy]).mean()
            if not gap <= self.tolerance:  # This form also rejects NaN.
                raise UserError(
                    f"Engine {replica.actor.name} does not match the learner: their log-probabilities of a fixed text "
                    f"differ by {gap:.3g} per token, above the rounding tolerance of {self.tolerance}. A tensor was "
                    "not loaded, or the engine computes the model differently. Check engine.args for quantization."
                )
        if not subscription.verification.done():
            subscription.verification.set_result(None)

    def _handle_cache_failure(self, node_id: str, cache: NodeWeightCache, error: BaseException) -> None:
        """Replace all engines on the node, unless `cache` has already been removed."""
        if self._node_caches.get(node_id) is not cache:
            return
        for subscription in self._get_node_subscriptions(node_id):
            self._replace_engine(subscription, error, "The weight cache on its node failed. ")

    def _replace_engine(self, subscription: EngineSubscription, error: BaseException, reason_prefix: str = "") -> None:
        """Unregister a failed engine, and request its replacement."""
        if subscription.replica.subscription is not None:
            subscription.request_replacement(reason_prefix + format_actor_failure(error, self._launcher.config.hang))
            self.unregister_engine(subscription.replica)

    def _get_subscriptions(self) -> list[EngineSubscription]:
        return [replica.subscription for pool in self._pools for replica in pool.values() if replica.subscription]

    def _get_node_subscriptions(self, node_id: str) -> list[EngineSubscription]:
        return [subscription for subscription in self._get_subscriptions() if subscription.replica.node_id == node_id]

    def _get_unverified_subscriptions(self) -> list[EngineSubscription]:
        return [subscription for subscription in self._get_subscriptions() if not subscription.verification.done()]

    async def _wait_with_timeout(self, call: Awaitable[Any]) -> Any:
        """Return the result of a remote call. Raise TimeoutError after `cluster.hang` seconds."""
        return await asyncio.wait_for(call, self._launcher.config.hang)

    def _encode_probes(self) -> dict[str, IntArray]:
        """Return `PROBE_TEXT` as each trained policy's tokens, truncated to fit every role's `max_context`."""
        config = self._plan.config
        max_length = min(role.max_context for role in config.roles.values()) - 1
        tokenizers = self._plan.chat_tokenizers
        return {
            config.roles[role].policy: tokenizers[role].encode(PROBE_TEXT)[:max_length] for role in config.trained_roles
        }
