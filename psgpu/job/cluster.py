"""This launcher's place among those that torchrun has started."""

import fcntl
import os
import socket
import struct
from dataclasses import dataclass
from typing import NamedTuple, Self

from psgpu.config.job import JobConfig
from psgpu.errors import InputError

_SIOCGIFADDR = 0x8915  # Linux's ioctl that fills a `struct ifreq` with an interface's address
_IFREQ_ADDRESS = slice(20, 24)  # after the name's 16 bytes, the family and the port


class Interface(NamedTuple):
    name: str
    address: str


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The defaults are those of a launcher that torchrun has not started."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the launchers of this machine
    local_size: int = 1
    machine: int = 0
    max_restarts: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        return cls(
            rank=int(os.environ["RANK"]),
            size=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.environ["LOCAL_RANK"]),
            local_size=int(os.environ["LOCAL_WORLD_SIZE"]),
            machine=int(os.environ["GROUP_RANK"]),
            max_restarts=int(os.environ["TORCHELASTIC_MAX_RESTARTS"]),
        )

    @property
    def one_machine(self) -> bool:
        return self.size == self.local_size

    def allowing_restarts(self, config: JobConfig) -> JobConfig:
        """A restarted launcher cannot tell that it is one, so if torchrun may restart it, every attempt resumes."""
        if not self.max_restarts or not config.checkpoint:
            return config
        if config.overwrite:
            raise InputError(
                "--overwrite would start afresh at each of torchrun's restarts. Remove the output instead."
            )
        return config.with_values({"resume": True})


def cluster_interface() -> Interface:
    """Return the interface through which the other machines reach this one."""
    addresses = _ipv4_addresses()
    chosen = os.getenv("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if chosen:
        if chosen not in addresses:
            raise InputError(f"GLOO_SOCKET_IFNAME is {chosen}; interfaces with an IPv4 address: {', '.join(addresses)}")
        return Interface(chosen, addresses[chosen])
    own = _address_towards_master()
    for name, address in addresses.items():
        if address == own:
            return Interface(name, address)
    return Interface("lo", "127.0.0.1")


def _ipv4_addresses() -> dict[str, str]:
    addresses = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                request = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:
                continue  # it has none
            addresses[name] = socket.inet_ntoa(request[_IFREQ_ADDRESS])
    return addresses


def _address_towards_master() -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))  # this only picks a route
        except OSError as error:
            raise InputError(f"no route to MASTER_ADDR {os.environ['MASTER_ADDR']}: {error}") from None
        address: str = probe.getsockname()[0]
        return address
