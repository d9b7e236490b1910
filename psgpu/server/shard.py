"""The calls that one server answers, as methods named after them."""

import contextlib
import threading
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from psgpu.checkpoint.records import WriteOrigin
from psgpu.config.paddle.descriptor import check_layouts, parse_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.rpc.array_messages import ArrayMessage
from psgpu.server.shard_state import CLIENT, Operation, ShardState, selection_of
from psgpu.server.writer_lease import WriterLease
from psgpu.table.layout import Keys, Rows, StoredRows
from psgpu.table.sharding import shard_of
from psgpu.table.store.memory_table import Admit, Table
from psgpu.table.store.packed_rows import tail_words

if TYPE_CHECKING:
    from psgpu.server.data_directory import DataDirectory


_LONGEST_SENDER = 64


class Shard:
    """Decodes and checks each request, and raises one of the errors in `wire.STATUS` before anything has changed.

    Any number of reads run beside one write. service.proto describes the calls.
    """

    def __init__(self, state: ShardState, config: ServerConfig, directory: "DataDirectory | None") -> None:
        self.state = state
        self.read_only = config.refuses_writes
        self.pulled = dict.fromkeys(state.tables, 0)  # by table, the number of keys asked for
        self.found = dict.fromkeys(state.tables, 0)  # and of those that were stored
        self._directory = directory
        self._memory_limit = config.memory_limit
        self._number, self._shards = state.position
        self._lease = WriterLease(config.lease_seconds)
        self._lease_fleet_desc = ""  # the descriptor of the job that acquired the lease last
        self._writing = threading.Lock()

    def close(self) -> None:
        with self._writing:
            if self._directory:
                self._directory.close()

    def Describe(self, request: pb.DescribeRequest) -> pb.DescribeReply:
        state = self.state
        tables = [
            pb.TableInfo(
                id=table_id,
                width=table.layout.width,
                row_words=table.layout.words,
                seed=table.seed,
                keys=len(table),
                keys_with_embedx=table.keys_with_embedx,
                bytes=table.nbytes(),
                deleted=len(state.deleted[table_id]),
            )
            for table_id, table in state.tables.items()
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
        table = self._table(request.table)
        keys = self._own_keys(request.keys)
        width = table.layout.width
        if request.counts:
            width += 2  # show and click
        _check_reply_size(keys, width)
        values, found = table.pull(keys, request.counts)
        # NumPy releases the GIL. Inside the `+=` below, that could lose another thread's update.
        found_count = int(np.count_nonzero(found))
        self.pulled[table.config.id] += len(keys)
        self.found[table.config.id] += found_count
        return pb.PullReply(values=values.tobytes(), found=found.tobytes() if request.found else b"")

    def Push(self, request: pb.PushRequest) -> pb.PushReply:
        keys = self._own_keys(request.keys)
        width = self._table(request.table).layout.width
        grads = wire.to_floats("grads", request.grads, (len(keys), width))
        counts = _push_counts(request, len(keys))
        wire.check_push(keys, counts, grads)
        if len(request.sender) > _LONGEST_SENDER:
            raise InputError(f"a sender's name has at most {_LONGEST_SENDER} characters")
        if self._was_applied(request):  # it is acknowledged again, even if a job has taken the lease since
            return pb.PushReply()
        if self._directory and self._directory.snapshot_is_behind(self.state):
            # Waiting here would take a thread from the pulls.
            raise wire.Busy("pushes are ahead of the snapshot; nothing was changed, try again")
        with self._lease.while_unleased(), self._writing:
            if not self._was_applied(request):  # its first attempt may have held the lock until now
                table = self._table(request.table)  # under the lock, as CLEAR replaces the tables
                origin = WriteOrigin(writer=CLIENT, sender=request.sender, sequence=request.sequence)
                table.push(keys, counts, grads, self._admission(request.table, origin))
                self.state.note_write(CLIENT, request.sender, request.sequence)
        return pb.PushReply()

    def AcquireLease(self, request: pb.AcquireLeaseRequest) -> pb.LeaseReply:
        descriptor = parse_descriptor(request.fleet_desc, "the trainer's descriptor")
        check_layouts(descriptor, self.state.descriptor, "the trainer's descriptor", "the server's")
        tables = {table.id: table for table in descriptor.tables}
        self._lease.acquire(request.lease.job, request.lease.generation, request.holder, tables)
        self._lease_fleet_desc = descriptor.text
        return pb.LeaseReply()

    def RenewLease(self, request: pb.Lease) -> pb.LeaseReply:
        with self._lease.held_by(request.job, request.generation):
            return pb.LeaseReply()

    def ReleaseLease(self, request: pb.Lease) -> pb.LeaseReply:
        self._lease.release(request.job, request.generation)
        return pb.LeaseReply()

    def ReadRows(self, request: pb.ReadRowsRequest) -> ArrayMessage:
        table = self._table(request.table)
        keys = self._own_keys(request.keys)
        _check_reply_size(keys, table.layout.words)
        if not (request.omit_absent and table.has_one_initial_row):
            return ArrayMessage(pb.ReadRowsReply(), rows=table.read(keys))
        rows, found = table.read_stored(keys)
        if len(rows) == len(keys):
            return ArrayMessage(pb.ReadRowsReply(), rows=rows)
        return ArrayMessage(pb.ReadRowsReply(), rows=rows, found=found, initial_row=table.initial_row())

    def ReadScores(self, request: pb.ReadScoresRequest) -> ArrayMessage:
        table = self._table(request.table)
        keys = self._own_keys(request.keys)
        _check_reply_size(keys, wire.SCORES_WORDS + 1)  # with room for `found`
        scores, found = table.scores(keys)
        return ArrayMessage(pb.ReadScoresReply(), found=found, scores=scores)

    def WriteRows(self, request: pb.WriteRowsRequest) -> pb.WriteRowsReply:
        keys = self._own_keys(request.keys)
        words = self._table(request.table).layout.words
        rows = wire.to_floats("rows", request.rows, (len(keys), words))
        history_bytes = request.history  # protobuf copies a small message's field each time it is read
        job = request.lease.job
        with self._lease.held_by(job, request.lease.generation) as settings, self._writing:
            table = self._table(request.table)  # under the lock, as CLEAR replaces the tables
            admit = self._admission(request.table, WriteOrigin(writer=job))
            if history_bytes:
                history = wire.to_floats("history", history_bytes, (len(keys), wire.HISTORY_WORDS))
                table.restore(StoredRows(keys, rows, history), admit)
            else:
                table.write(keys, rows, settings.get(request.table, table.config), admit)
            self.state.note_write(job)
        return pb.WriteRowsReply()

    def ScanRows(self, request: pb.ScanRowsRequest) -> ArrayMessage:
        table = self._table(request.table)
        count = wire.keys_per_message(table.layout.words + wire.HISTORY_WORDS)
        settings = self._lease.tables.get(request.table)
        keys, rows, history = table.scan(request.start, count, selection_of(request.selection), settings)
        stop = request.start + count
        reply = pb.ScanRowsReply(next=stop if stop < len(table) else 0)
        return ArrayMessage(reply, keys=keys, rows=rows, history=history)

    def ScanDeleted(self, request: pb.ScanRowsRequest) -> pb.ScanRowsReply:
        table = self._table(request.table)
        keys = self.state.deleted[table.config.id]
        stop = request.start + wire.keys_per_message(words=0)
        return pb.ScanRowsReply(keys=keys[request.start : stop].tobytes(), next=stop if stop < len(keys) else 0)

    def Maintain(self, request: pb.MaintainRequest) -> pb.MaintainReply:
        selection_of(request.selection)  # a wrong one must raise before the request is logged
        if not Operation.NONE < request.operation <= Operation.SAVED:
            raise InputError(f"no operation {request.operation}")
        with self._lease.held_by(request.lease.job, request.lease.generation) as settings, self._writing:
            if request.operation == Operation.CLEAR and len(request.seeds) != len(settings):
                raise InputError(f"CLEAR needs a seed for each of {len(settings)} tables")
            if self._directory and request.operation != Operation.COUNT_STALE:
                self._directory.log_operation(request, self._lease_fleet_desc)
            deleted = self.state.maintain(request, settings)
            if request.operation == Operation.CLEAR:
                self._expect_keys(dict(zip(settings, request.expected_keys, strict=False)))
            return pb.MaintainReply(deleted=deleted)

    def _expect_keys(self, counts: dict[int, int]) -> None:
        """Prepare empty tables for that many keys, by table id. It is a hint, and never fails."""
        if self._memory_limit:  # an index for keys that never come would count against it
            return
        for table_id, count in counts.items():
            with contextlib.suppress(MemoryError):
                self.state.tables[table_id].expect(count)

    def _was_applied(self, request: pb.PushRequest) -> bool:
        last_sequence = self.state.senders.get(request.sender)
        return last_sequence is not None and request.sequence <= last_sequence

    def _admission(self, table_id: int, origin: WriteOrigin) -> Admit | None:
        """What a table must call before this write, or None if there is neither a limit nor a log."""
        if not (self._memory_limit or self._directory):
            return None
        return partial(self._admit, table_id, origin)

    def _admit(self, table_id: int, origin: WriteOrigin, rows: StoredRows, new_keys: int) -> None:
        """Refuse or log a write. A table calls this with the resulting rows, just before it stores them."""
        if new_keys and self._memory_limit:
            needed = self._bytes_after(table_id, rows, new_keys)
            if needed > self._memory_limit:
                raise MemoryError(
                    f"{new_keys:,} new keys would take the tables to {needed:,} bytes, and --max-memory is "
                    f"{self._memory_limit:,}. Nothing was changed; stored keys can still be read and updated."
                )
        if self._directory:
            self._directory.log_rows(self.state, table_id, rows, origin)

    def _bytes_after(self, table_id: int, rows: StoredRows, new_keys: int) -> int:
        """The memory of all tables after a write, if as many as possible of its rows with embedx are new."""
        table = self.state.tables[table_id]
        other_tables = sum(other.nbytes() for other in self.state.tables.values() if other is not table)
        with_embedx = int(np.count_nonzero(rows.rows[:, table.layout.has_embedx]))
        embedx_bytes = wire.WORD_BYTES * tail_words(table.layout) * min(new_keys, with_embedx)
        return other_tables + table.nbytes(new_keys) + embedx_bytes

    def _table(self, table_id: int) -> Table:
        tables = self.state.tables
        if table_id not in tables:
            raise wire.UnknownTable(f"no sparse table {table_id}; the server has {list(tables)}")
        return tables[table_id]

    def _own_keys(self, data: bytes) -> Keys:
        """Decode a request's keys, and raise if one belongs to another shard."""
        keys = wire.to_keys(data)
        if self._shards > 1:
            owners = shard_of(keys, self._shards)
            foreign = np.flatnonzero(owners != self._number)
            if len(foreign):
                first = foreign[0]
                raise InputError(
                    f"key {keys[first]} belongs to shard {owners[first]}, and this is {self._number}/{self._shards}"
                )
        return keys


def _push_counts(request: pb.PushRequest, key_count: int) -> Rows:
    """Decode show, click and slot into [keys, 3]."""
    counts = np.empty((key_count, len(wire.PUSH_DEFAULTS)), np.float32)
    for column, (name, default) in enumerate(wire.PUSH_DEFAULTS.items()):
        data = getattr(request, name)
        counts[:, column] = wire.to_floats(name, data, (key_count,)) if data else default
    return counts


def _check_reply_size(keys: Keys, words: int) -> None:
    most = wire.MAX_MESSAGE_BYTES // (wire.WORD_BYTES * words)
    if len(keys) > most:
        raise wire.TooLarge(
            f"the reply to {len(keys)} keys would pass {wire.MAX_MESSAGE_BYTES >> 20} MiB; ask for at most {most}"
        )
