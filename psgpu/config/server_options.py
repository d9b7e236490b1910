"""The options of a server."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Literal

from psgpu.config.life_cycle import LifeCycle
from psgpu.config.options import Options, flag, option, size_bytes
from psgpu.config.sections import MAX_SEED
from psgpu.errors import InputError

_LARGEST_PORT = 65535


def check_address(address: str) -> None:
    """Raise unless it is HOST:PORT, [IPV6]:PORT or unix:PATH."""
    if re.fullmatch(r"unix:.+", address):
        return
    match = re.fullmatch(r"(\[[^\]]+\]|[^\s:/,]+):(?P<port>\d{1,5})", address)
    if not match or int(match["port"]) > _LARGEST_PORT:
        raise InputError(f'"{address}" is not an address; write HOST:PORT or unix:PATH')


def is_loopback(address: str) -> bool:
    """Whether only this machine can reach the address."""
    host = address.rpartition(":")[0].strip("[]")
    if address.startswith("unix:") or host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # a host name
        return False


@dataclass(frozen=True, kw_only=True)
class Access(Options):
    """Any server has these."""

    section = "access"
    tls_cert: str | None = option(None, metavar="FILE", help="serve TLS with this certificate chain")
    tls_key: str | None = option(None, metavar="FILE", help="its private key")
    tls_client_ca: str | None = option(None, metavar="FILE", help="require client certificates from this authority")
    read_token_file: str | None = option(None, metavar="FILE", help="token for reading (default: $PSGPU_READ_TOKEN)")
    write_token_file: str | None = option(
        None, metavar="FILE", help="token for all calls (default: $PSGPU_WRITE_TOKEN)"
    )
    insecure: bool = option(False, help="allow listening beyond loopback without TLS and authentication")

    def __post_init__(self) -> None:
        super().__post_init__()
        uses_tls = self.tls_cert or self.tls_key or self.tls_client_ca
        if uses_tls and not (self.tls_cert and self.tls_key):
            raise InputError("TLS needs both --tls-cert and --tls-key")


@dataclass(frozen=True, kw_only=True)
class _Server(Options):
    section = "server"
    fleet_desc: str | None = option(
        None,
        metavar="FILE",
        help="fleet descriptor: Paddle's file of table settings (default: that of --load, --follow or --data-dir)",
    )
    listen: str = option("127.0.0.1:0", metavar="HOST:PORT", help="address to listen on; port 0 picks a free one")
    shard: str = option(
        "0/1", metavar="I/N", help="this is server I of N that divide the keys among them, counted from 0"
    )
    seed: int | None = option(
        None, minimum=0, maximum=MAX_SEED, help="seed of initial values, the same on every shard (default: 0)"
    )
    load: str | None = option(
        None, metavar="DIR", help="serve the rows of this checkpoint, job's output or published base"
    )
    read_only: bool = option(False, help="refuse every write")
    follow: str | None = option(
        None, metavar="DIR", help="serve the newest of the publications that appear here, read-only"
    )
    data_dir: str | None = option(None, metavar="DIR", help="keep the tables here, so that they outlive the process")
    cache_memory: str | None = option(
        None, metavar="SIZE", help="of the rows in --data-dir, hold only this much in memory too, such as 8G"
    )
    fsync: Literal["always", "second", "never"] = option(
        "second",
        help="what a power cut loses: no acknowledged write, the last second's, or any that the system still held",
    )
    max_memory: str | None = option(
        None, metavar="SIZE", help="refuse new keys past this much memory, such as 512M or 40G"
    )
    metrics_listen: str | None = option(None, metavar="HOST:PORT", help="serve Prometheus metrics here")
    threads: int | None = option(
        None, minimum=2, maximum=1024, help="reads served at once, and likewise writes (default: 8 to 32)"
    )
    lease_seconds: float = option(
        30.0,
        metavar="SECONDS",
        minimum=1,
        maximum=10**6,
        help="how long a silent training job keeps its sole right to write",
    )


@dataclass(frozen=True, kw_only=True)
class ServerConfig(_Server, LifeCycle, Access):
    def __post_init__(self) -> None:
        super().__post_init__()
        check_address(self.listen)
        if self.metrics_listen:
            check_address(self.metrics_listen)
        if self.cache_bytes is not None and not self.data_dir:
            raise InputError("--cache-memory needs --data-dir, for the other rows")
        if self.data_dir and self.refuses_writes and self.cache_bytes is None:
            raise InputError(
                "--data-dir keeps writes, and with --read-only or --follow there are none. "
                "With --cache-memory, it takes the rows that do not fit there."
            )
        if self.refuses_writes and self.thresholds():
            raise InputError(f"{flag(min(self.thresholds()))} has no effect with --read-only or --follow")
        if self.fsync != "second" and self.refuses_writes:
            raise InputError("--fsync has no effect with --read-only or --follow")
        if self.fsync != "second" and not self.data_dir:
            raise InputError("--fsync has no effect without --data-dir")
        if self.memory_limit and self.refuses_writes:
            raise InputError("--max-memory refuses writes, and with --read-only or --follow there are none")
        if self.load and self.seed is not None:
            raise InputError("--seed has no effect with --load: a checkpoint keeps its tables' seeds")
        match = re.fullmatch(r"(?P<shard>\d{1,6})/(?P<shards>\d{1,6})", self.shard)
        if not match or int(match["shard"]) >= int(match["shards"]):
            raise InputError(f'--shard is "{self.shard}"; write I/N with I from 0 to N-1, such as 0/2')

    @property
    def refuses_writes(self) -> bool:
        return self.read_only or bool(self.follow)

    @property
    def memory_limit(self) -> int | None:
        """`max_memory` in bytes."""
        return size_bytes("max_memory", self.max_memory, allow_zero=False)

    @property
    def cache_bytes(self) -> int | None:
        return size_bytes("cache_memory", self.cache_memory)

    @property
    def position(self) -> tuple[int, int]:
        """This shard's number, and the number of shards."""
        shard, shards = self.shard.split("/")
        return int(shard), int(shards)
