"""Every use of Ray Serve's private API. Check this module when upgrading Ray."""

from typing import Any

import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve import context
from ray.serve._private import replica


def bind_grpc_to_node_ip() -> None:
    """Make this replica's gRPC server listen on the node's IP address only. Call it in the replica's constructor.

    By default each replica listens for other replicas on every interface, and Serve has no setting to change that.
    """
    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)


def initialize_router(handle: Any) -> None:
    """Run the router of the deployment `handle` on the current event loop, unless it is initialized already.

    By default the router gets a separate thread, which competes with the caller's thread for the GIL.
    """
    if not handle.is_initialized:
        handle._init(_run_router_in_separate_loop=False)


def disconnect_serve_client() -> None:
    """Drop this process's cached Serve client without contacting the controller, which may be dead."""
    context._disconnect()
