"""The options of a server."""

import re
from dataclasses import dataclass

from psgpu.config.job import MAX_SEED
from psgpu.config.options import Options, option
from psgpu.errors import InputError


def check_address(address: str) -> None:
    match = re.fullmatch(r"unix:.+|(?:\[[^\]]+\]|[^\s:/,]+):(\d{1,5})", address)
    if not match or int(match[1] or 0) > 65535:
        raise InputError(f'"{address}" is not an address; write HOST:PORT or unix:PATH')


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Options):
    section = "server"
    fleet_desc: str | None = option(
        None, metavar="FILE", help="Paddle fleet descriptor (default: that of the checkpoint)"
    )
    listen: str = option("127.0.0.1:0", metavar="HOST:PORT", help="address; port 0 picks a free one")
    shard: str = option("0/1", metavar="I/N", help="this server is shard I of N, counted from 0")
    seed: int | None = option(
        None, minimum=0, maximum=MAX_SEED, help="seed of initial values, the same on every shard (default: 0)"
    )
    load: str | None = option(None, metavar="DIR", help="checkpoint whose rows to serve")
    lease_seconds: float = option(
        30.0,
        metavar="SECONDS",
        minimum=1,
        maximum=10**6,
        help="how long a silent trainer keeps the right to write",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_address(self.listen)
        if not (self.fleet_desc or self.load):
            raise InputError("--fleet-desc or --load is required")
        if self.load and self.seed is not None:
            raise InputError("--seed has no effect with --load: a checkpoint keeps its tables' seeds")
        if not re.fullmatch(r"\d{1,6}/\d{1,6}", self.shard) or self.position[0] >= self.position[1]:
            raise InputError(f'--shard is "{self.shard}"; write I/N with I from 0 to N-1, such as 0/2')

    @property
    def position(self) -> tuple[int, int]:
        """This shard's number, and the number of shards."""
        shard, shards = self.shard.split("/")
        return int(shard), int(shards)
