"""Protection against server-side request forgery (SSRF): the IP addresses that a model-chosen URL may reach."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Network = IPv4Network | IPv6Network

_IPV4_EMBEDDING_NETWORKS = (IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96"))
"""IPv4-mapped and NAT64 addresses, which route to the IPv4 address in their last 32 bits."""
_IPV6_GLOBAL_UNICAST = IPv6Network("2000::/3")
_BLOCKED_NETWORKS = [
    ip_network(cidr)
    for cidr in (
        "168.63.129.16/32",  # Azure's internal platform service
        "192.0.0.0/24",  # protocol assignments
        "192.88.99.0/24",  # 6to4 relays
        "2001::/23",  # protocol assignments, including Teredo tunnels
        "2002::/16",  # 6to4 tunnels
        "3fff::/20",  # documentation
    )
]
"""Non-public networks for which `is_global` is true in some or all versions of Python."""


def is_address_allowed(address: str, allowed_networks: Sequence[Network] = ()) -> bool:
    """Return whether the resolved IP `address` is on the public internet or in one of `allowed_networks`."""
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if any(ip in network for network in _IPV4_EMBEDDING_NETWORKS):
        ip = IPv4Address(int(ip) & 0xFFFFFFFF)
    if any(ip in network for network in allowed_networks):
        return True
    if isinstance(ip, IPv6Address) and ip not in _IPV6_GLOBAL_UNICAST:
        return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _BLOCKED_NETWORKS)
