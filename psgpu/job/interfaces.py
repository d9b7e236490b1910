"""The network interface through which a job's other machines reach this one."""

import fcntl
import os
import socket
import struct
from pathlib import Path
from typing import NamedTuple

from psgpu.errors import InputError

_SIOCGIFADDR = 0x8915  # Linux's ioctl that fills a `struct ifreq` with an interface's address
_IFREQ_ADDRESS = slice(20, 24)  # after the name's 16 bytes, the family and the port
_IPV6_ADDRESSES = Path("/proc/net/if_inet6")
_LINK_SCOPE = "20"  # such an address is of no use to another machine, which has its own name for the link


class Interface(NamedTuple):
    name: str
    address: str

    @property
    def host(self) -> str:
        """The address as it stands before a port."""
        return f"[{self.address}]" if ":" in self.address else self.address


def cluster_interface() -> Interface:
    """Return the one that GLOO_SOCKET_IFNAME names, or else the one that leads to MASTER_ADDR. IPv4 goes first."""
    interfaces = [*_ipv4_interfaces(), *_ipv6_interfaces()]
    chosen = os.getenv("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if chosen:
        for interface in interfaces:
            if interface.name == chosen:
                return interface
        names = dict.fromkeys(interface.name for interface in interfaces)
        raise InputError(f"GLOO_SOCKET_IFNAME is {chosen}; interfaces with an address: {', '.join(names)}")
    own = _address_towards_master()
    for interface in interfaces:
        if interface.address == own:
            return interface
    if own.startswith("127."):
        return Interface("lo", "127.0.0.1")
    raise InputError(
        f"the route to MASTER_ADDR {os.environ['MASTER_ADDR']} leaves from {own}, which is a secondary or a link-local "
        "address. Name the interface in GLOO_SOCKET_IFNAME."
    )


def _ipv4_interfaces() -> list[Interface]:
    interfaces = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                request = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:
                continue  # it has none
            interfaces.append(Interface(name, socket.inet_ntoa(request[_IFREQ_ADDRESS])))
    return interfaces


def _ipv6_interfaces() -> list[Interface]:
    lines = _IPV6_ADDRESSES.read_text().splitlines() if _IPV6_ADDRESSES.exists() else []
    return [
        Interface(name, socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits)))
        for digits, _index, _prefix, scope, _flags, name in map(str.split, lines)
        if scope != _LINK_SCOPE
    ]


def _address_towards_master() -> str:
    master = os.environ["MASTER_ADDR"]
    try:
        targets = socket.getaddrinfo(master, int(os.environ["MASTER_PORT"]), type=socket.SOCK_DGRAM)
    except OSError as error:
        raise InputError(f"no route to MASTER_ADDR {master}: {error}") from None
    for family, kind, _, _, target in sorted(targets, key=lambda found: found[0] != socket.AF_INET):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # this only picks a route
                address: str = probe.getsockname()[0]
                return address
        except OSError as error:
            reason = str(error)
    raise InputError(f"no route to MASTER_ADDR {master}: {reason}")
