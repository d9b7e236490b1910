"""The options of psgpu-score."""

import re
from dataclasses import dataclass
from typing import Literal

from psgpu.config.options import Options, flag, option
from psgpu.config.server_options import Access, check_address
from psgpu.errors import InputError

MOST_ROWS = 4096

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"  # it stands in URLs as it is
_OF_SERVERS = ("servers_token_file", "servers_tls_ca", "servers_tls_cert", "servers_tls_key")


@dataclass(frozen=True, kw_only=True)
class _Model(Options):
    section = "model"
    load: str | None = option(
        None, metavar="DIR", help="a checkpoint, a job's output, a publication, or a directory of publications"
    )
    follow: str | None = option(None, metavar="DIR", help="serve the newest of the publications that appear here")
    name: str = option("psgpu", metavar="NAME", help="the model's name in requests")
    model: str | None = option(None, metavar="MODEL", help="where the model's class is now, as FILE.py:Class")
    device: Literal["cpu", "cuda"] = option("cpu", help="where the dense model runs")


@dataclass(frozen=True, kw_only=True)
class _Server(Options):
    section = "server"
    listen: str = option("127.0.0.1:0", metavar="HOST:PORT", help="address for gRPC; port 0 picks a free one")
    http_listen: str | None = option(None, metavar="HOST:PORT", help="address for HTTP")
    metrics_listen: str | None = option(None, metavar="HOST:PORT", help="serve Prometheus metrics here")
    threads: int | None = option(
        None, minimum=1, maximum=256, help="requests scored at once (default: one for each core, up to 8)"
    )
    max_queue: int = option(64, minimum=0, maximum=256, help="requests that may wait for a thread; more are refused")
    max_rows: int = option(MOST_ROWS, minimum=1, maximum=1 << 20, help="most samples in one request")


@dataclass(frozen=True, kw_only=True)
class _Rows(Options):
    section = "rows"
    servers: str | None = option(
        None, metavar="HOST:PORT,...", help="read rows from these servers of psgpu-serve, and hold none here"
    )
    servers_timeout: float = option(
        2.0, metavar="SECONDS", minimum=0.01, maximum=3600, help="how long a request waits for one that is away"
    )
    servers_token_file: str | None = option(None, metavar="FILE", help="file with their token (default: $PSGPU_TOKEN)")
    servers_tls_ca: str | None = option(None, metavar="FILE", help="the authority of their certificates")
    servers_tls_cert: str | None = option(None, metavar="FILE", help="own certificate, for mutual TLS")
    servers_tls_key: str | None = option(None, metavar="FILE", help="its private key")


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(_Model, _Server, _Rows, Access):
    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.load) == bool(self.follow):
            raise InputError("give either --load or --follow")
        if not re.fullmatch(_NAME, self.name):
            raise InputError(f'--name is "{self.name}"; it may have up to 128 ASCII letters, digits, "_", "." and "-"')
        for address in (self.listen, self.http_listen, self.metrics_listen):
            if address is not None:
                check_address(address)
        if self.http_listen and self.http_listen.startswith("unix:"):
            raise InputError("--http-listen takes HOST:PORT, and no Unix socket")
        for name in _OF_SERVERS:
            if getattr(self, name) and not self.servers:
                raise InputError(f"{flag(name)} has no effect without --servers")
