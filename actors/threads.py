"""Sizes an actor's thread pool for the node that Ray placed it on."""

import os
import sys

import ray

from marl.system.cpu import get_cpu_count


def get_node_core_counts() -> dict[str, int]:
    """Return the CPU resource of each live node that has one, by node id. It reflects a container's CPU limit."""
    cpu_amounts = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
    return {node_id: max(1, int(amount)) for node_id, amount in cpu_amounts.items() if amount}


def limit_threads_to_node_cores() -> None:
    """Lower OMP_NUM_THREADS, for this process and its future children, to the cores that it has on its node."""
    process_core_count = get_cpu_count()
    node_core_count = get_node_core_counts().get(ray.get_runtime_context().get_node_id(), process_core_count)
    thread_count = min(int(os.environ["OMP_NUM_THREADS"]), node_core_count, process_core_count)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    if "torch" in sys.modules:  # torch reads the variable only on import.
        sys.modules["torch"].set_num_threads(thread_count)
