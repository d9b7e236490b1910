"""Connections to all shards of a service."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import grpc
import numpy as np
from numpy.typing import NDArray

from psgpu.config.paddle.descriptor import Descriptor, parse_descriptor
from psgpu.config.server_options import check_address
from psgpu.errors import InputError, LeaseError, ServiceError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.rpc.access import Credentials

Keys = NDArray[np.uint64]
_Code = grpc.StatusCode
_ERRORS = {_Code.NOT_FOUND: InputError, _Code.INVALID_ARGUMENT: InputError, _Code.FAILED_PRECONDITION: LeaseError}
_CONNECT_SECONDS = 10
_OPTIONS = [
    *wire.OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


class Connection:
    """One server. Every call has a deadline, and every error names the address."""

    def __init__(self, address: str, timeout: float, credentials: Credentials, retry: bool) -> None:
        """With `retry`, a call that lost its server is repeated until its deadline."""
        check_address(address)
        self.address, self._timeout, self._retry = address, timeout, retry
        self._metadata, self._channel = credentials.metadata, credentials.channel(address, _OPTIONS)
        self._methods = {
            name: self._channel.unary_unary(
                f"/{wire.SERVICE.full_name}/{name}", request.SerializeToString, reply.FromString
            )
            for name, (request, reply) in wire.METHODS.items()
        }

    def call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        left = timeout = timeout or self._timeout
        deadline, pause = time.monotonic() + timeout, 0.02
        while True:
            try:
                return self._methods[method](request, timeout=left, metadata=self._metadata)
            except grpc.RpcError as error:
                code, reason = error.code(), error.details()
            left = deadline - time.monotonic() - pause
            if not (self._retry and code in (_Code.UNAVAILABLE, _Code.CANCELLED) and left > pause):
                break
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 0.5)
        if code == _Code.DEADLINE_EXCEEDED:
            reason = f"no answer to {method} in {timeout:g} s"
        elif code == _Code.UNAVAILABLE:
            reason = f"cannot be reached ({reason.rpartition('last error: ')[2]})"
        raise _ERRORS.get(code, ServiceError)(f"server {self.address}: {reason}")

    def close(self) -> None:
        self._channel.close()


class Part(NamedTuple):
    """The keys of one message, and their places among the caller's."""

    connection: Connection
    places: slice | NDArray[np.int64]

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        return array[self.places] if isinstance(self.places, slice) else array.take(self.places, axis=0)


class Shards:
    """Checks that the servers are all the shards of one service, in order. Safe from any thread."""

    def __init__(
        self, servers: str | Sequence[str], timeout: float, credentials: Credentials | None = None, retry: bool = False
    ) -> None:
        addresses = [address.strip() for address in (servers.split(",") if isinstance(servers, str) else servers)]
        if not addresses:
            raise InputError("no server address was given")
        self.connections = [Connection(address, timeout, credentials or Credentials(), retry) for address in addresses]
        self._pool = ThreadPoolExecutor(min(32, 1 + 2 * len(addresses)), "transfer")
        try:
            self.descriptions = self.call_all(
                "Describe", pb.DescribeRequest(), min(timeout, _CONNECT_SECONDS) if retry else None
            )
            self._check()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for connection in self.connections:
            connection.close()

    def describe(self) -> list[pb.DescribeReply]:
        self.descriptions = self.call_all("Describe", pb.DescribeRequest())
        return self.descriptions

    def call_all(self, method: str, request: Any, timeout: float | None = None) -> list[Any]:
        return list(self._pool.map(lambda connection: connection.call(method, request, timeout), self.connections))

    def table(self, number: int) -> pb.TableInfo:
        for table in self.descriptions[0].tables:
            if table.id == number:
                return table
        known = [table.id for table in self.descriptions[0].tables]
        raise InputError(f"no sparse table {number!r}; the servers have {known}")

    def descriptor(self) -> Descriptor:
        return parse_descriptor(self.descriptions[0].fleet_desc, f"server {self.connections[0].address}")

    def sizes(self) -> dict[int, dict[str, int]]:
        """Of each table, over all shards, as they are now."""
        parts = [table for reply in self.describe() for table in reply.tables]
        return {
            table.id: {
                name: sum(getattr(part, name) for part in parts if part.id == table.id)
                for name in ("keys", "keys_with_embedx", "bytes")
            }
            for table in parts
        }

    def for_each_part(self, keys: Keys, words: int, send: Callable[[Part], None]) -> None:
        """Split keys, with `words` floats each, into bounded messages by shard, and keep a few in flight."""
        parts = list(self._split(keys, wire.keys_per_message(words)))
        if len(parts) == 1:
            send(parts[0])
        else:
            list(self._pool.map(send, parts))

    def _split(self, keys: Keys, most: int) -> Iterator[Part]:
        if len(self.connections) == 1:
            yield from (Part(self.connections[0], slice(start, start + most)) for start in range(0, len(keys), most))
            return
        from psgpu.table.sharding import group_by, shard_of  # a client of one server never loads numba

        order, sizes = group_by(shard_of(keys, len(self.connections)), len(self.connections))
        groups = np.split(order, np.cumsum(sizes)[:-1])
        for start in range(0, sizes.max(), most):
            for connection, places in zip(self.connections, groups, strict=True):
                if start < len(places):
                    yield Part(connection, places[start : start + most])

    def _check(self) -> None:
        def identity(reply: pb.DescribeReply) -> object:
            return reply.fleet_desc, [table.seed for table in reply.tables]

        for number, (connection, reply) in enumerate(zip(self.connections, self.descriptions, strict=True)):
            if (reply.shard, reply.shards) != (number, len(self.connections)):
                raise InputError(
                    f"server {connection.address} is shard {reply.shard}/{reply.shards}, but is listed as "
                    f"{number}/{len(self.connections)}. List every shard once, in order."
                )
            if identity(reply) != identity(self.descriptions[0]):
                raise InputError(
                    f"servers {self.connections[0].address} and {connection.address} differ in descriptor or --seed"
                )
