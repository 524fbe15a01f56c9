"""The filter is a pure function, so these tests make no DNS lookups or connections."""

import random
from ipaddress import IPv4Address, ip_network

import pytest

from marl.tools.web.ssrf_filter import is_address_allowed

NON_PUBLIC_ADDRESSES = """
0.0.0.0 127.0.0.1 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192 198.18.0.1
224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 fe80::1 fe80::1%eth0 fec0::1 fd00:ec2::254 ff0e::1 2002:7f00:1::
2001::1 2001:db8::1 64:ff9b:1::a00:1 ::ffff:0:7f00:1 localhost 2130706433 0x7f.1
"""


@pytest.mark.parametrize("address", NON_PUBLIC_ADDRESSES.split())
def test_non_public_address_is_rejected(address):
    assert not is_address_allowed(address)


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "2001:4860:4860::8888"])
def test_public_address_is_allowed(address):
    assert is_address_allowed(address)


def test_ipv4_address_embedded_in_ipv6_is_checked_as_ipv4():
    rng = random.Random(0)
    addresses = [str(IPv4Address(rng.getrandbits(32))) for _ in range(1000)]
    expected = [is_address_allowed(address) for address in addresses]
    assert set(expected) == {True, False}
    for prefix in ("::ffff:", "64:ff9b::"):
        assert [is_address_allowed(prefix + address) for address in addresses] == expected


def test_allowed_networks_extend_the_public_internet():
    allowed_networks = [ip_network("10.1.0.0/16")]
    addresses = ["10.1.2.3", "10.2.0.1", "::1", "8.8.8.8"]
    assert [is_address_allowed(address, allowed_networks) for address in addresses] == [True, False, False, True]
