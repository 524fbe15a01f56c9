"""Builds a Ray Serve application from a plan: a workflow deployment, which calls the engine pools and the tools."""

import math
import warnings
from typing import Any

import ray
from ray import serve

from cluster.planning.placement import MAX_GPU_MEMORY_FRACTION
from cluster.planning.plan import Plan
from cluster.rollout.replica_factories import MAX_CONCURRENT_CALLS
from cluster.runtime.launcher import build_actor_environment
from marl.config import Config
from marl.config.resources import PoolConfig
from marl.tools.factory import has_tools
from serve.deployment.replicas import EngineReplica, ToolReplica, WorkflowReplica

LOGGING_CONFIG = {"log_level": "WARNING", "enable_access_log": False}
SESSION_ROUTER_CONFIG = {"request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"}
"""Routes all calls with the same `session_id` to the same replica."""
LOW_LATENCY_ENVIRONMENT = {
    # By default a call switches threads twice in each replica, and its result is tracked as a Ray object.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(1 << 30),
}


def bind_team(plan: Plan) -> Any:
    """Return the Serve application of `plan`. Its entry point is the workflow deployment, named `rollout`."""
    config = plan.config
    pools = {name: _bind_engine_pool(plan, name) for name in plan.placement.engines}
    tools = _bind_tools(plan) if has_tools(config) else None
    rollout = config.rollout
    autoscaling = _build_autoscaling_config(config, rollout.workers, None, rollout.max_workers, rollout.target)
    deployment = create_deployment(WorkflowReplica, "rollout", "worker", config, autoscaling_config=autoscaling)
    return deployment.bind(config, plan.role_models, pools, tools)


def create_deployment(
    replica_class: type,
    name: str,
    node_role: str,
    config: Config,
    gpu_count: float = 0,
    thread_count: int = 1,
    **overrides: Any,
) -> Any:
    """Return a Serve deployment of `replica_class`. `overrides` are options of `serve.deployment`.

    Replicas reserve no CPUs, so that all of them fit on a laptop. If the cluster's nodes have roles, replicas run only
    on nodes with the resource `marl_<node_role>`.
    """
    environment = build_actor_environment(thread_count, gpu_count > 0, LOW_LATENCY_ENVIRONMENT)
    role_resource = f"marl_{node_role}"
    has_node_roles = config.cluster.node_roles or (ray.is_initialized() and role_resource in ray.cluster_resources())
    options = {
        "ray_actor_options": {
            "num_cpus": 0,
            "num_gpus": gpu_count,
            "resources": {role_resource: 1} if has_node_roles else {},
            "runtime_env": {"env_vars": environment},
        },
        "max_ongoing_requests": MAX_CONCURRENT_CALLS,  # The API limits the load, with `serve.requests`.
        "health_check_period_s": 2,
        "health_check_timeout_s": config.cluster.hang / 2,
        "graceful_shutdown_wait_loop_s": 0.5,
        "graceful_shutdown_timeout_s": config.serve.seconds,
        "max_constructor_retry_count": 2,
        "logging_config": LOGGING_CONFIG,
    }
    # Serve deprecates the autoscaling option `metrics_interval_s`, but has no replacement for it.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return serve.deployment(replica_class, name=name, **options | overrides)


def _bind_engine_pool(plan: Plan, pool_name: str) -> Any:
    config = plan.config
    pool = config.pools.get(pool_name, PoolConfig())
    allocations = plan.placement.engines[pool_name]
    # All replicas of a deployment have the same resources, so each gets the pool's smallest allocation.
    allocation = min(allocations, key=lambda allocation: allocation.memory_fraction)
    gpu_percentage = 100 * len(allocation.gpu_indices) * allocation.memory_fraction / MAX_GPU_MEMORY_FRACTION
    deployment = create_deployment(
        EngineReplica,
        pool_name,
        "engine",
        config,
        gpu_count=math.floor(gpu_percentage + 1e-6) / 100,
        thread_count=plan.max_threads,
        autoscaling_config=_build_autoscaling_config(config, len(allocations), pool.min, pool.max, pool.target),
        request_router_config=SESSION_ROUTER_CONFIG,
    )
    model_files, engine_spec = plan.build_engine_spec(pool_name, allocation, training=False)
    return deployment.bind(plan.engine_kind, model_files, engine_spec, config.cluster)


def _bind_tools(plan: Plan) -> Any:
    config = plan.config
    rollout = config.rollout
    autoscaling = _build_autoscaling_config(
        config, rollout.tool_workers, None, rollout.max_tool_workers, rollout.tool_target
    )
    deployment = create_deployment(
        ToolReplica,
        "tools",
        "tools",
        config,
        autoscaling_config=autoscaling,
        request_router_config=SESSION_ROUTER_CONFIG,
    )
    return deployment.bind(config, plan.index_directory)


def _build_autoscaling_config(
    config: Config, initial_replicas: int, min_replicas: int | None, max_replicas: int | None, target_requests: int
) -> dict[str, Any]:
    """Return Serve's autoscaling options. `min_replicas` and `max_replicas` default to `initial_replicas`."""
    scale_seconds = config.cluster.scale_seconds
    return {
        "min_replicas": min_replicas or initial_replicas,
        "initial_replicas": initial_replicas,
        "max_replicas": max_replicas or initial_replicas,
        "target_ongoing_requests": target_requests,
        "metrics_interval_s": scale_seconds / 6,
        "look_back_period_s": scale_seconds / 2,
        "upscale_delay_s": scale_seconds / 2,
        "downscale_delay_s": 4 * scale_seconds,
    }
