"""Injects faults into a running job. Its tool and its engine block at a gate, so a fault can hit a chosen phase."""

import asyncio
import contextlib
import os
import random
import signal
from pathlib import Path

import psutil

import marl
from tests.cluster.local_cluster import wait_until

PHASES = ("sampling", "sync", "saving")
BASIC_FAULTS = ["engine", "worker", "tool", "node", "rank", "driver"]
EXTRA_FAULTS = 6 * ["engine"] + 5 * ["worker", "tool"] + ["hung engine", "hung worker", "hung tool", "hung rank"]


async def wait_at_gate(phase):
    directory = Path(os.environ["GATES"])
    while (directory / f"closed-{phase}").exists():
        (directory / f"waiting-{phase}").touch()
        await asyncio.sleep(0.05)


async def lookup(question: str):
    await wait_at_gate("sampling")
    return "fine"


def create_gated_engine(spec):
    from actors.engines.hf.engine import TransformersEngine

    class GatedEngine(TransformersEngine):
        async def load(self, weights):
            await wait_at_gate("sync")
            await super().load(weights)

    return GatedEngine(spec)


def plan_faults(count, seed):
    """Return `count` pairs of a fault kind and a phase, in an order that depends on `seed`."""
    rng = random.Random(seed)
    kinds = ((BASIC_FAULTS + EXTRA_FAULTS) * count)[:count]
    plan = [(kind, PHASES[(seed + index) % 3]) for index, kind in enumerate(kinds)]
    return rng.sample(plan, count)


def inject_faults(plan, cluster, run, gates, seed):
    """Inject each fault of `plan`, then open the gates. Sampling is blocked between faults, so the run lasts."""
    rng = random.Random(seed)
    killed_pids = set()
    for kind, phase in plan:
        (gates / "closed-sampling").touch()
        target_pid = rng.choice(wait_until(lambda: _find_target_pids(kind, cluster, run, killed_pids)))  # noqa: B023
        killed_pids |= {target_pid, *_list_pids_on_raylet(psutil.Process(target_pid), marl.status(run))}
        with _pause_in_phase(phase, run, gates), contextlib.suppress(ProcessLookupError):
            os.kill(target_pid, signal.SIGSTOP if kind.startswith("hung") else signal.SIGKILL)
        killed_pids.update(_list_replica_pids(marl.status(run)) if kind in ("rank", "hung rank", "driver") else ())
    (gates / "closed-sampling").unlink()


def _find_target_pids(kind, cluster, run, killed_pids):
    """Return the processes that a fault of `kind` may hit, or none until the run has a step in flight again."""
    status = marl.status(run) if (run / "config.yaml").exists() else {}
    assert status.get("state") not in ("failed", "finished"), status
    ready = {
        name: [
            member["pid"]
            for member in pool["members"]
            if member["state"] == "ready" and member["pid"] not in killed_pids
        ]
        for name, pool in status.get("pools", {}).items()
    }
    if not (ready and all(ready.values())):
        return []
    return {
        "engine": ready["drafter"],
        "worker": ready["rollout"],
        "tool": ready["tools"],
        "node": [
            raylet.pid
            for raylet in cluster.find_raylets("engine")
            if _list_pids_on_raylet(raylet, status) & {*ready["drafter"]}
        ],
        "rank": [rank["pid"] for rank in status["ranks"]],
        "driver": [status["pid"]],
    }[kind.removeprefix("hung ")]


def _list_pids_on_raylet(process, status):
    """Return the pids of the replicas on the node whose raylet is `process`. Any other process has none."""
    members = (member for pool in status.get("pools", {}).values() for member in pool["members"])
    return {member["pid"] for member in members if f"--node_id={member['node']}" in process.cmdline()}


def _list_replica_pids(status):
    return [member["pid"] for pool in status.get("pools", {}).values() for member in pool["members"]]


@contextlib.contextmanager
def _pause_in_phase(phase, run, gates):
    (gates / f"waiting-{phase}").unlink(missing_ok=True)
    (gates / f"closed-{phase}").touch()
    if phase != "sampling":
        (gates / "closed-sampling").unlink()
    if phase == "saving":
        wait_until(lambda: any(run.glob("checkpoints/.*.unfinished/shards")), interval_seconds=0.001)
    else:
        wait_until((gates / f"waiting-{phase}").exists, interval_seconds=0.01)
    yield
    (gates / f"closed-{phase}").unlink()
    (gates / "closed-sampling").touch()
