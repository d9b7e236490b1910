"""Connections to all shards of a service."""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from psgpu.client.credentials import Credentials
from psgpu.client.fork_guard import without_forks
from psgpu.client.transport.connection import Connection
from psgpu.config.paddle.descriptor import Descriptor, parse_descriptor
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire

Keys = NDArray[np.uint64]
Regions = NDArray[np.uint16]  # as Locate gives them
Item = TypeVar("Item")
Result = TypeVar("Result")

_CONNECT_SECONDS = 10  # for the first call, so that a wrong address is soon reported
_MOST_THREADS = 32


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
        self,
        servers: str | Sequence[str],
        timeout: float,
        credentials: Credentials | None = None,
        *,
        tolerates_loss: bool = False,
        were_reached: bool = False,
    ) -> None:
        """If they `were_reached` before, the addresses are right, and the first call has all of `timeout` too.

        If it `tolerates_loss`, a server that comes back without its rows brings a warning and no error.
        """
        if isinstance(servers, str):
            servers = servers.split(",")
        addresses = [address.strip() for address in servers]
        if not addresses:
            raise InputError("no server address was given")
        self.credentials = credentials or Credentials()
        self.connections = [Connection(address, timeout, self.credentials, tolerates_loss) for address in addresses]
        threads = min(_MOST_THREADS, 1 + 2 * len(addresses))  # about two messages in flight for each server
        self._pool = ThreadPoolExecutor(threads, "transfer")
        first_timeout = timeout if were_reached else min(timeout, _CONNECT_SECONDS)
        try:
            self.descriptions = self._map(lambda connection: connection.describe(first_timeout), self.connections)
            self._check_one_service()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """In a forked child it does nothing, as the connections are the parent's."""
        if self.connections[0].is_inherited:
            return
        self._pool.shutdown(wait=False, cancel_futures=True)
        for connection in self.connections:
            connection.close()

    def pinned_to(self, instances: Sequence[str]) -> Self:
        """A view whose calls raise ServerRestarted once a server is no longer that instance."""
        view = copy.copy(self)
        view.connections = [own.pinned_to(instance) for own, instance in zip(self.connections, instances, strict=True)]
        return view

    def describe(self) -> list[pb.DescribeReply]:
        """Ask the servers anew, and update `descriptions`."""
        self.descriptions = self._map(Connection.describe, self.connections)
        return self.descriptions

    def call_all(self, method: str, request: Any) -> list[Any]:
        """Send one request to all servers at once, and return their replies in shard order.

        ServerRestarted is raised only once all calls have ended, so that none overtakes the caller's next attempt.
        """

        def call(connection: Connection) -> Any:
            try:
                return connection.call(method, copy.copy(request))
            except wire.ServerRestarted as restart:
                return restart

        replies = self._map(call, self.connections)
        for reply in replies:
            if isinstance(reply, wire.ServerRestarted):
                raise reply
        return replies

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
            self._map(send, parts)

    def _map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        self.connections[0].check_process()  # a forked child lacks the pool's threads, and would wait for ever
        return list(self._pool.map(function, items))

    def _split(self, keys: Keys, most_keys: int, regions: Regions | None) -> Iterator[Part]:
        """Yield the shards' parts in turns, so that all servers work at once."""
        shards = len(self.connections)
        if shards == 1 and regions is None:
            for start in range(0, len(keys), most_keys):
                yield Part(self.connections[0], slice(start, start + most_keys))
            return
        with without_forks():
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
