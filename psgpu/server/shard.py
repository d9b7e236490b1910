"""The calls that one server answers, as methods named after them."""

import threading
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from psgpu.checkpoint.records import WriteOrigin
from psgpu.config.paddle.descriptor import check_layouts, parse_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.server.shard_state import Operation, ShardState, selection_of
from psgpu.server.writer_lease import WriterLease
from psgpu.table.layout import Keys, StoredRows
from psgpu.table.sharding import shard_of
from psgpu.table.store.memory_table import Table
from psgpu.table.store.packed_rows import tail_words

if TYPE_CHECKING:
    from psgpu.server.data_directory import DataDirectory


class Shard:
    def __init__(self, state: ShardState, config: ServerConfig, directory: "DataDirectory | None") -> None:
        self.state, self._directory, self._memory_limit = state, directory, config.memory_limit
        self.read_only = config.read_only or bool(config.follow)
        self.pulled, self.found = dict.fromkeys(state.tables, 0), dict.fromkeys(state.tables, 0)
        self._number, self._shards = state.position
        self._lease, self._holders_descriptor = WriterLease(config.lease_seconds), ""
        self._writing = threading.Lock()

    def close(self) -> None:
        with self._writing:
            if self._directory:
                self._directory.close()

    def Describe(self, request: pb.DescribeRequest) -> pb.DescribeReply:
        state = self.state
        tables = [
            pb.TableInfo(
                id=number,
                width=table.layout.width,
                row_words=table.layout.words,
                seed=table.seed,
                keys=len(table),
                keys_with_embedx=table.keys_with_embedx,
                bytes=table.nbytes(),
                deleted=len(state.deleted[number]),
            )
            for number, table in state.tables.items()
        ]
        return pb.DescribeReply(
            shard=self._number,
            shards=self._shards,
            fleet_desc=state.descriptor.text,
            tables=tables,
            generation=self._lease.generation,
            lease_seconds=self._lease.seconds,
            checkpoint=state.checkpoint,
            writer=state.writer,
            publication=state.publication,
            read_only=self.read_only,
        )

    def Pull(self, request: pb.PullRequest) -> pb.PullReply:
        table, keys = self._table(request), self._keys(request)
        _check_size(keys, table.layout.width + 2 * request.counts)
        values, found = table.pull(keys, request.counts)
        hits = int(np.count_nonzero(found))
        self.pulled[table.config.id] += len(keys)
        self.found[table.config.id] += hits
        return pb.PullReply(values=values.tobytes(), found=found.tobytes() if request.found else b"")

    def Push(self, request: pb.PushRequest) -> pb.PushReply:
        keys = self._keys(request)
        grads = wire.to_array("grads", request.grads, len(keys), self._table(request).layout.width)
        counts = np.empty((len(keys), 3), np.float32)
        for column, (name, default) in enumerate({"show": 1, "click": 0, "slot": -1}.items()):
            data = getattr(request, name)
            counts[:, column] = wire.to_array(name, data, len(keys)) if data else default
        wire.check_push(keys, counts, grads)
        if len(request.sender) > 64:
            raise InputError("a sender's name has at most 64 characters")
        if self._applied(request):  # even if a job has taken the lease since
            return pb.PushReply()
        if self._directory and self._directory.behind(self.state):  # waiting here would take a thread from the pulls
            raise wire.Busy("pushes are ahead of the snapshot; nothing was changed, try again")
        with self._lease.free(), self._writing:
            if not self._applied(request):
                origin = WriteOrigin(writer="client", sender=request.sender, sequence=request.sequence)
                self._table(request).push(keys, counts, grads, partial(self._admit, request.table, origin))
                self.state.note_write("client", request.sender, request.sequence)
        return pb.PushReply()

    def AcquireLease(self, request: pb.AcquireLeaseRequest) -> pb.LeaseReply:
        descriptor = parse_descriptor(request.fleet_desc, "the trainer's descriptor")
        check_layouts(descriptor, self.state.descriptor, "the trainer's descriptor", "the server's")
        tables = {table.id: table for table in descriptor.tables}
        self._lease.acquire(request.lease.job, request.lease.generation, request.holder, tables)
        self._holders_descriptor = descriptor.text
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
        keys, job, history = self._keys(request), request.lease.job, request.history
        rows = wire.to_array("rows", request.rows, len(keys), self._table(request).layout.words)
        with self._lease.held_by(job, request.lease.generation) as settings, self._writing:
            table, admit = self._table(request), partial(self._admit, request.table, WriteOrigin(writer=job))
            if history:
                table.restore(StoredRows(keys, rows, wire.to_array("history", history, len(keys), 2)), admit)
            else:
                table.write(keys, rows, settings.get(request.table, table.config), admit)
            self.state.note_write(job)
        return pb.WriteRowsReply()

    def ScanRows(self, request: pb.ScanRowsRequest) -> pb.ScanRowsReply:
        table = self._table(request)
        size, settings = wire.keys_per_message(table.layout.words + 2), self._lease.tables.get(request.table)
        keys, rows, history = table.scan(request.start, size, selection_of(request.selection), settings)
        stop = request.start + size
        return pb.ScanRowsReply(
            keys=keys.tobytes(), rows=rows.tobytes(), history=history.tobytes(), next=stop if stop < len(table) else 0
        )

    def ScanDeleted(self, request: pb.ScanRowsRequest) -> pb.ScanRowsReply:
        keys, stop = self.state.deleted[self._table(request).config.id], request.start + wire.keys_per_message(0)
        return pb.ScanRowsReply(keys=keys[request.start : stop].tobytes(), next=stop if stop < len(keys) else 0)

    def Maintain(self, request: pb.MaintainRequest) -> pb.MaintainReply:
        selection_of(request.selection)
        if not Operation.NONE < request.operation <= Operation.SAVED:
            raise InputError(f"no operation {request.operation}")
        with self._lease.held_by(request.lease.job, request.lease.generation) as settings, self._writing:
            if request.operation == Operation.CLEAR and len(request.seeds) != len(settings):
                raise InputError(f"CLEAR needs a seed for each of {len(settings)} tables")
            if self._directory and request.operation != Operation.COUNT_STALE:
                self._directory.log_operation(request, self._holders_descriptor)
            return pb.MaintainReply(deleted=self.state.maintain(request, settings))

    def _applied(self, request: pb.PushRequest) -> bool:
        return request.sequence <= self.state.senders.get(request.sender, -1)

    def _admit(self, table: int, origin: WriteOrigin, rows: StoredRows, new_keys: int) -> None:
        if new_keys and self._memory_limit:
            needed = sum(held.nbytes(new_keys * (number == table)) for number, held in self.state.tables.items())
            layout = self.state.tables[table].layout
            needed += 4 * tail_words(layout) * min(new_keys, int(np.count_nonzero(rows.rows[:, layout.has_embedx])))
            if needed > self._memory_limit:
                raise MemoryError(
                    f"{new_keys:,} new keys would take the tables to {needed:,} bytes, and --max-memory is "
                    f"{self._memory_limit:,}. Nothing was changed; stored keys can still be read and updated."
                )
        if self._directory:
            self._directory.log_rows(self.state, table, rows, origin)

    def _table(self, request: Any) -> Table:
        tables = self.state.tables
        if request.table not in tables:
            raise wire.UnknownTable(f"no sparse table {request.table}; the server has {list(tables)}")
        return tables[request.table]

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
