"""This launcher's place among those that torchrun has started."""

import fcntl
import os
import socket
import struct
from dataclasses import dataclass, replace

from psgpu.config.job import JobConfig
from psgpu.errors import InputError

_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Cluster:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the launchers of this machine
    local_size: int = 1
    machine: int = 0
    restarts: int = 0

    @classmethod
    def find(cls) -> "Cluster":
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_MAX_RESTARTS"
        return cls(*(int(os.environ[name]) for name in names))

    @property
    def one_machine(self) -> bool:
        return self.size == self.local_size

    def adapt(self, config: JobConfig) -> JobConfig:
        """A restarted launcher cannot tell that it is one, so every attempt resumes."""
        if self.size > 1 and config.workers == 0:
            raise InputError("--workers 0 trains in one process, and torchrun has started several")
        if not self.restarts or not config.checkpoint:
            return config
        if config.overwrite:
            raise InputError(
                "--overwrite would start afresh at each of torchrun's restarts. Remove the output instead."
            )
        return replace(config, resume=True)

    def network(self) -> tuple[str, str]:
        """The interface that the other machines reach, and its address."""
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            addresses = {}
            for _, name in socket.if_nameindex():
                try:
                    addresses[name] = socket.inet_ntoa(
                        fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24]
                    )
                except OSError:
                    continue
            if chosen := os.getenv("GLOO_SOCKET_IFNAME", "").split(",")[0]:
                if chosen not in addresses:
                    raise InputError(
                        f"GLOO_SOCKET_IFNAME is {chosen}; interfaces with an IPv4 address: {', '.join(addresses)}"
                    )
                return chosen, addresses[chosen]
            try:
                probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))  # this sends nothing
            except OSError as error:
                raise InputError(f"no route to MASTER_ADDR {os.environ['MASTER_ADDR']}: {error}") from None
            own = probe.getsockname()[0]
        return next(((name, address) for name, address in addresses.items() if address == own), ("lo", "127.0.0.1"))
