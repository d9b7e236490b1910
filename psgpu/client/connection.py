"""Connections to all shards of a service."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Self

import grpc
import numpy as np
from numpy.typing import NDArray

from psgpu.client.credentials import Credentials
from psgpu.config.paddle.descriptor import Descriptor, parse_descriptor
from psgpu.config.server_options import check_address
from psgpu.errors import InputError, LeaseError, ServiceError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import array_messages, wire

Keys = NDArray[np.uint64]
Regions = NDArray[np.uint16]  # as Locate gives them

_ERROR_BY_STATUS = {
    grpc.StatusCode.NOT_FOUND: InputError,
    grpc.StatusCode.INVALID_ARGUMENT: InputError,
    grpc.StatusCode.FAILED_PRECONDITION: LeaseError,
}
_RETRIED_STATUSES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5
_RECONNECT_SECONDS = 0.1  # how long to wait for a connection after each pause
_CONNECT_SECONDS = 10  # how long the first call is retried, so that a wrong address is soon reported
_MOST_THREADS = 32
_OPTIONS = [
    *wire.OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # channels to one address do not share a TCP connection
]


class Connection:
    """One server. Every call has a deadline, and every error names the address."""

    def __init__(self, address: str, timeout: float, credentials: Credentials, retry: bool) -> None:
        """With `retry`, a call that lost its server is repeated until its deadline."""
        check_address(address)
        self.address = address
        self._timeout = timeout
        self._retry = retry
        self._metadata = credentials.metadata
        self._channel = credentials.channel(address, _OPTIONS)
        self._methods = {
            name: self._channel.unary_unary(
                f"/{wire.SERVICE.full_name}/{name}", array_messages.serialize, partial(array_messages.parse, reply)
            )
            for name, (_, reply) in wire.METHODS.items()
        }

    def call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        """Return the reply. A refusal or a failure raises InputError, LeaseError or ServiceError."""
        timeout = timeout or self._timeout
        deadline = time.monotonic() + timeout
        seconds_left = timeout
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                return self._methods[method](request, timeout=seconds_left, metadata=self._metadata)
            except grpc.RpcError as error:
                status = error.code()
                reason = error.details()
            seconds_left = deadline - time.monotonic() - pause - _RECONNECT_SECONDS
            try_again = self._retry and status in _RETRIED_STATUSES and seconds_left > pause
            if not try_again:
                break
            time.sleep(pause * random.uniform(0.5, 1))  # so that clients do not all return at once
            self._wait_for_connection()
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if status == grpc.StatusCode.DEADLINE_EXCEEDED:
            reason = f"no answer to {method} in {timeout:g} s"
        elif status == grpc.StatusCode.UNAVAILABLE:
            _, _, last_error = reason.rpartition("last error: ")
            reason = f"cannot be reached ({last_error})"
        error_class = _ERROR_BY_STATUS.get(status, ServiceError)
        raise error_class(f"server {self.address}: {reason}")

    def _wait_for_connection(self) -> None:
        """Before 1.80, grpcio reconnects late or never unless a call is waiting for the connection.

        Describe is that call, because it is cheap and changes nothing.
        """
        describe = self._methods["Describe"]
        with contextlib.suppress(grpc.RpcError):  # if the server is still away, the caller's next attempt fails too
            describe(pb.DescribeRequest(), timeout=_RECONNECT_SECONDS, metadata=self._metadata, wait_for_ready=True)

    def close(self) -> None:
        self._channel.close()


class Part(NamedTuple):
    """The keys of one message: where it goes, and their places among the caller's keys."""

    connection: Connection
    places: slice | NDArray[np.int64]

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        """Select this message's rows from an array with a row for each of the caller's keys."""
        if isinstance(self.places, slice):
            return array[self.places]
        if not array.flags.c_contiguous:  # `take` would first copy all of it
            return array[self.places]
        return array.take(self.places, axis=0)


class Shards:
    """A connection to each server. Checks that they are all the shards of one service, in order.

    Safe from any thread. `descriptions` holds each server's last reply to Describe.
    """

    def __init__(
        self, servers: str | Sequence[str], timeout: float, credentials: Credentials | None = None, retry: bool = False
    ) -> None:
        if isinstance(servers, str):
            servers = servers.split(",")
        addresses = [address.strip() for address in servers]
        if not addresses:
            raise InputError("no server address was given")
        credentials = credentials or Credentials()
        self.connections = [Connection(address, timeout, credentials, retry) for address in addresses]
        threads = min(_MOST_THREADS, 1 + 2 * len(addresses))  # about two messages in flight for each server
        self._pool = ThreadPoolExecutor(threads, "transfer")
        first_timeout = min(timeout, _CONNECT_SECONDS) if retry else timeout
        try:
            self.descriptions = self.call_all("Describe", pb.DescribeRequest(), first_timeout)
            self._check_one_service()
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
        """Ask the servers anew, and update `descriptions`."""
        self.descriptions = self.call_all("Describe", pb.DescribeRequest())
        return self.descriptions

    def call_all(self, method: str, request: Any, timeout: float | None = None) -> list[Any]:
        """Send one request to all servers at once, and return their replies in shard order."""
        return list(self._pool.map(lambda connection: connection.call(method, request, timeout), self.connections))

    def table(self, number: int) -> pb.TableInfo:
        """The first shard's description of a table. Its widths and its seed hold for all shards."""
        for table in self.descriptions[0].tables:
            if table.id == number:
                return table
        known = [table.id for table in self.descriptions[0].tables]
        raise InputError(f"no sparse table {number!r}; the servers have {known}")

    def descriptor(self) -> Descriptor:
        return parse_descriptor(self.descriptions[0].fleet_desc, f"server {self.connections[0].address}")

    def sizes(self) -> dict[int, dict[str, int]]:
        """Ask for each table's "keys", "keys_with_embedx" and "bytes", summed over the shards, by table id."""
        sizes: dict[int, dict[str, int]] = {}
        for reply in self.describe():
            for table in reply.tables:
                total = sizes.setdefault(table.id, {"keys": 0, "keys_with_embedx": 0, "bytes": 0})
                total["keys"] += table.keys
                total["keys_with_embedx"] += table.keys_with_embedx
                total["bytes"] += table.bytes
        return sizes

    def for_each_part(
        self, keys: Keys, words: int, send: Callable[[Part], None], regions: Regions | None = None
    ) -> None:
        """Split keys, with `words` floats each, into bounded messages by shard, and call `send` on a few at a time.

        With `regions`, each shard's keys go in the order of those.
        """
        parts = list(self._split(keys, wire.keys_per_message(words), regions))
        if len(parts) == 1:  # a small call saves the hand-over to another thread
            send(parts[0])
        else:
            list(self._pool.map(send, parts))

    def _split(self, keys: Keys, most_keys: int, regions: Regions | None) -> Iterator[Part]:
        """Yield the shards' parts in turns, so that all servers work at once."""
        shards = len(self.connections)
        if shards == 1 and regions is None:
            for start in range(0, len(keys), most_keys):
                yield Part(self.connections[0], slice(start, start + most_keys))
            return
        from psgpu.table.sharding import group_by, shard_of  # a client of one server never loads numba

        if regions is None:
            order, sizes = group_by(shard_of(keys, shards), shards)
        else:
            region_count = int(regions.max()) + 1
            order, sizes = group_by(shard_of(keys, shards) * region_count + regions, shards * region_count)
            sizes = sizes.reshape(shards, region_count).sum(axis=1)
        places_by_shard = np.split(order, np.cumsum(sizes)[:-1])
        for start in range(0, sizes.max(), most_keys):
            for connection, places in zip(self.connections, places_by_shard, strict=True):
                if start < len(places):
                    yield Part(connection, places[start : start + most_keys])

    def _check_one_service(self) -> None:
        shards = len(self.connections)
        first = self.descriptions[0]
        for shard, (connection, reply) in enumerate(zip(self.connections, self.descriptions, strict=True)):
            if reply.shard != shard or reply.shards != shards:
                raise InputError(
                    f"server {connection.address} is shard {reply.shard}/{reply.shards}, but is listed as "
                    f"{shard}/{shards}. List every shard once, in order."
                )
            same_seeds = [table.seed for table in reply.tables] == [table.seed for table in first.tables]
            if reply.fleet_desc != first.fleet_desc or not same_seeds:
                raise InputError(
                    f"servers {self.connections[0].address} and {connection.address} differ in descriptor or --seed, "
                    "or in an option that sets a threshold"
                )
