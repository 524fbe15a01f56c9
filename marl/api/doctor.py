"""Diagnose problems with this machine or a Ray cluster."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cluster.doctor import Check


def doctor(address: str | None = None) -> "list[Check]":
    """Check this machine and, if `address` is given, a Ray cluster. No other host is contacted.

    `address` is the URL of the cluster's dashboard, or its `host:port`.
    """
    from cluster.doctor import check_cluster, check_machine

    checks = list(check_machine())
    if address:
        checks += check_cluster(address)
    return checks
