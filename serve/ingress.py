"""Runs the API as a deployment behind Ray Serve's HTTP proxy, for a Serve config file or a RayService."""

from typing import Any

from fastapi import FastAPI
from ray import serve

from cluster.planning.plan import Plan
from marl.config import Config
from serve.api.dispatcher import RequestDispatcher
from serve.api.middleware import read_api_key
from serve.api.routes import create_app
from serve.deployment.applications import DeployedVersion
from serve.deployment.builder import bind_team, create_deployment
from serve.deployment.private_api import bind_grpc_to_node_ip


class Ingress:
    """The replica class of the API. `workflow_handle` is the handle of the workflow deployment."""

    def __init__(self, version: str, config: Config, workflow_handle: Any) -> None:
        bind_grpc_to_node_ip()
        self._deployed = DeployedVersion(version, config, serve.get_replica_context().app_name, workflow_handle)

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Return the API application. It always requires the API key, because the proxy's address is unknown here."""
        return create_app(RequestDispatcher(self._deployed), read_api_key(required=True))


def bind_ingress(version: str, plan: Plan) -> Any:
    """Return the Serve application of `plan`, with the API as its ingress deployment."""
    # Serve's limits exceed `serve.requests`, so that the API itself sends the 429 errors, and still answers /health.
    request_limit = 2 * plan.config.serve.requests + 16
    deployment = create_deployment(
        serve.ingress()(Ingress),
        "marl.front",
        "worker",
        plan.config,
        max_ongoing_requests=request_limit,
        max_queued_requests=request_limit,
    )
    return deployment.bind(version, plan.config, bind_team(plan))
