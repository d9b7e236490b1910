"""The calls that one server answers, as methods named after them."""

from typing import Any

import numpy as np

from psgpu.config.descriptor import Descriptor, check_layouts, parse_descriptor
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.service import wire
from psgpu.service.lease import WriterLease
from psgpu.table.layout import Keys
from psgpu.table.sharding import shard_of
from psgpu.table.store import Table


class Shard:
    def __init__(
        self,
        descriptor: Descriptor,
        tables: dict[int, Table],
        position: tuple[int, int],
        lease_seconds: float,
    ) -> None:
        self._descriptor, self._tables = descriptor, tables
        self._number, self._shards = position
        self._lease = WriterLease(lease_seconds)

    def Describe(self, request: pb.DescribeRequest) -> pb.DescribeReply:
        tables = [
            pb.TableInfo(
                id=number,
                width=table.layout.width,
                row_words=table.layout.words,
                seed=table.seed,
                keys=len(table),
                keys_with_embedx=table.keys_with_embedx,
                bytes=table.nbytes,
            )
            for number, table in self._tables.items()
        ]
        return pb.DescribeReply(
            shard=self._number,
            shards=self._shards,
            fleet_desc=self._descriptor.text,
            tables=tables,
            generation=self._lease.generation,
            lease_seconds=self._lease.seconds,
        )

    def Pull(self, request: pb.PullRequest) -> pb.PullReply:
        table, keys = self._table(request), self._keys(request)
        _check_size(keys, table.layout.width + 2 * request.counts)
        return pb.PullReply(values=table.pull(keys, request.counts).tobytes())

    def Push(self, request: pb.PushRequest) -> pb.PushReply:
        table, keys = self._table(request), self._keys(request)
        grads = wire.to_array("grads", request.grads, len(keys), table.layout.width)
        counts = np.empty((len(keys), 3), np.float32)
        for column, (name, default) in enumerate({"show": 1, "click": 0, "slot": -1}.items()):
            data = getattr(request, name)
            counts[:, column] = wire.to_array(name, data, len(keys)) if data else default
        wire.check_push(keys, counts, grads)
        with self._lease.free():
            table.push(keys, counts, grads)
        return pb.PushReply()

    def AcquireLease(self, request: pb.AcquireLeaseRequest) -> pb.LeaseReply:
        descriptor = parse_descriptor(request.fleet_desc, "the trainer's descriptor")
        check_layouts(descriptor, self._descriptor, "the trainer's descriptor", "the server's")
        tables = {table.id: table for table in descriptor.tables}
        self._lease.acquire(request.lease.job, request.lease.generation, request.holder, tables)
        return pb.LeaseReply()

    def RenewLease(self, request: pb.Lease) -> pb.LeaseReply:
        with self._lease.held_by(request.job, request.generation):
            return pb.LeaseReply()

    def ReleaseLease(self, request: pb.Lease) -> pb.LeaseReply:
        self._lease.release(request.job, request.generation)
        return pb.LeaseReply()

    def ReadRows(self, request: pb.ReadRowsRequest) -> pb.ReadRowsReply:
        table, keys = self._table(request), self._keys(request)
        _check_size(keys, table.layout.words)
        return pb.ReadRowsReply(rows=table.read(keys).tobytes())

    def WriteRows(self, request: pb.WriteRowsRequest) -> pb.WriteRowsReply:
        table, keys = self._table(request), self._keys(request)
        rows = wire.to_array("rows", request.rows, len(keys), table.layout.words)
        with self._lease.held_by(request.lease.job, request.lease.generation) as settings:
            table.write(keys, rows, settings.get(request.table, table.config))
        return pb.WriteRowsReply()

    def ScanRows(self, request: pb.ScanRowsRequest) -> pb.ScanRowsReply:
        table = self._table(request)
        keys, rows, history = table.scan(request.start, wire.keys_per_message(table.layout.words + 2))
        return pb.ScanRowsReply(keys=keys.tobytes(), rows=rows.tobytes(), history=history.tobytes())

    def _table(self, request: Any) -> Table:
        if request.table not in self._tables:
            raise wire.UnknownTable(f"no sparse table {request.table}; the server has {list(self._tables)}")
        return self._tables[request.table]

    def _keys(self, request: Any) -> Keys:
        keys = wire.to_keys(request.keys)
        if self._shards > 1:
            owners = shard_of(keys, self._shards)
            for i in np.flatnonzero(owners != self._number)[:1]:
                raise InputError(
                    f"key {keys[i]} belongs to shard {owners[i]}, and this is {self._number}/{self._shards}"
                )
        return keys


def _check_size(keys: Keys, words: int) -> None:
    most = wire.MAX_MESSAGE_BYTES // (4 * words)
    if len(keys) > most:
        raise wire.TooLarge(
            f"the reply to {len(keys)} keys would pass {wire.MAX_MESSAGE_BYTES >> 20} MiB; ask for at most {most}"
        )
