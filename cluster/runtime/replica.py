"""The driver's record of one replica of a pool. `PoolSupervisor.replicas` holds these, and defines membership."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from cluster.runtime.launcher import ActorRecord

ReplicaState = Literal["pending", "starting", "ready", "draining"]
"""A replica is pending until Ray has scheduled it. A draining replica finishes its requests and gets no new ones."""
_replica_ids = itertools.count()


@dataclass(eq=False)
class Replica:
    """One actor of a pool."""

    actor: ActorRecord
    id: int = field(default_factory=lambda: next(_replica_ids))
    """Unique in the driver process. A replacement has the same name and index, and a new id."""
    state: ReplicaState = "pending"
    node_id: str = ""
    pid: int | None = None
    load: int = 0
    """The number of requests in flight at the last health check."""
    failure_reason: str | None = None
    subscription: "EngineSubscription | None" = field(default=None, repr=False)
    """Set by `WeightSync` while the replica is an engine that receives weight updates."""

    @property
    def handle(self) -> Any:
        return self.actor.handle

    def get_status(self) -> dict[str, Any]:
        """Return the replica's entry in `marl status`."""
        state = "lost" if self.failure_reason else self.state
        return {"name": self.actor.name, "state": state, "node": self.node_id, "pid": self.pid, "load": self.load}


@dataclass(eq=False)
class EngineSubscription:
    """An engine that receives the weight updates of trained policies."""

    replica: Replica
    adapter_names: dict[str, str | None]
    """For each trained policy that the engine serves, its adapter name, or None if the full model is trained."""
    request_replacement: Callable[[str], None]
    """Makes the pool replace the engine. Its argument is the failure reason."""
    verification: asyncio.Future[None]
    """Done once the engine has been verified or unregistered."""
    has_initial_weights: bool = False
