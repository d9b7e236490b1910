"""The calls that one server answers, as methods named after them."""

import contextlib
import hashlib
import uuid
from dataclasses import asdict
from functools import partial

import numpy as np

from psgpu.checkpoint.records import LeaseRecord, MaintenanceEntry
from psgpu.config.paddle.descriptor import check_layouts, parse_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.errors import InputError, JobError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.rpc.array_messages import ArrayMessage
from psgpu.server.shard.maintainer import Maintainer, Operation, selection_of
from psgpu.server.shard.shard_state import CLIENT, ShardState
from psgpu.server.shard.writer_lease import WriterLease
from psgpu.table.layout import PRECISIONS, Keys, Rows, StoredRows
from psgpu.table.sharding import shard_of
from psgpu.table.sparse_table import Table
from psgpu.table.store.row_store import Write

_LONGEST_SENDER = 64

Numbered = pb.PushRequest | pb.WriteRowsRequest | pb.MaintainRequest | pb.FreezeRequest


class Shard:
    """Decodes and checks each request, and raises one of the errors in `wire.STATUS` before anything has changed.

    Any number of reads run beside one write. service.proto describes the calls.
    """

    def __init__(self, state: ShardState, config: ServerConfig) -> None:
        self.state = state
        self.read_only = config.refuses_writes
        self.pulled = dict.fromkeys(state.tables, 0)  # by table, the number of keys asked for
        self.found = dict.fromkeys(state.tables, 0)  # and of those that were stored
        self.maintainer = Maintainer(state)
        self._memory_limit = config.memory_limit
        self._number, self._shards = state.position
        self._lease = WriterLease(config.lease_seconds)
        self._writing = state.writing
        self._freeze_reply = pb.FreezeReply()  # the last, in case its call is repeated
        self.instance = _replica_instance(state) if self.read_only else uuid.uuid4().hex
        self._writes_at_start = state.writes
        if state.lease:
            with contextlib.suppress(InputError):  # the server may have been given another descriptor since
                self._grant(state.lease)

    def Describe(self, request: pb.DescribeRequest) -> pb.DescribeReply:
        state = self.state
        changes = state.changes.tables
        tables = [
            pb.TableInfo(
                id=table_id,
                width=table.layout.width,
                row_words=table.layout.words,
                seed=table.seed,
                keys=len(table),
                keys_with_embedx=table.store.keys_with_embedx,
                bytes=table.store.nbytes(),
                deleted=len(state.deleted[table_id]),
                changed=table.store.changed_rows + len(changes[table_id].removed) if changes else 0,
                reads_disk=table.store.reads_disk,
                serving_precision=PRECISIONS[table.layout.precision] if table.layout.serving else "",
                steps=table.steps,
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
            revision=wire.REVISION,
            changes_since=state.changes.since,
            instance=self.instance,
            tables_id="" if self.read_only else state.tables_id,
            writes=0 if self.read_only else state.writes,
            writes_at_start=0 if self.read_only else self._writes_at_start,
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
        if self._was_applied(request):  # it is acknowledged again, even if a job has taken the lease since
            return pb.PushReply(writes=self.state.writes)
        with self._lease.while_unleased(), self._writing:
            if not self._was_applied(request):  # its first attempt may have held the lock until now
                table = self._table(request.table)  # under the lock, as CLEAR replaces the tables
                self.state.changes.thaw()  # whoever froze the tables has lost the lease
                write = self._write(table, CLIENT, request.sender, request.sequence)
                table.push(keys, counts, grads, write, request.step)
                self.state.note_write(CLIENT, request.sender, request.sequence)
        return pb.PushReply(writes=self.state.writes)

    def AcquireLease(self, request: pb.AcquireLeaseRequest) -> pb.LeaseReply:
        lease = LeaseRecord(
            job=request.lease.job,
            generation=request.lease.generation,
            holder=request.holder,
            fleet_desc=request.fleet_desc,
        )
        self._grant(lease)
        with self._writing:
            if self._lease.is_held_by(lease.job, lease.generation) and self.state.lease != lease:
                self.state.changes.thaw()
                self._keep_lease(lease.job, lease)
        return pb.LeaseReply()

    def RenewLease(self, request: pb.Lease) -> pb.LeaseReply:
        with self._lease.held_by(request.job, request.generation):
            return pb.LeaseReply()

    def ReleaseLease(self, request: pb.Lease) -> pb.LeaseReply:
        self._lease.release(request.job, request.generation)
        with self._writing:
            kept = self.state.lease
            if kept and kept.job == request.job and kept.generation == request.generation:
                self.state.changes.thaw()
                self._keep_lease(request.job, None)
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
            if self._was_applied(request):  # later writes of the same keys must stay
                return pb.WriteRowsReply(writes=self.state.writes)
            write = self._write(table, job, request.sender, request.sequence)
            if history_bytes:
                history = wire.to_floats("history", history_bytes, (len(keys), wire.HISTORY_WORDS))
                table.restore(StoredRows(keys, rows, history), write)
            else:
                table.write(keys, rows, settings.get(request.table, table.config), write)
            self.state.note_write(job, request.sender, request.sequence)
        return pb.WriteRowsReply(writes=self.state.writes)

    def ScanRows(self, request: pb.ScanRowsRequest) -> ArrayMessage:
        table = self._table(request.table)
        settings = self._lease.tables.get(request.table)
        return _rows_reply(
            *table.scan(request.start, _rows_per_reply(table), selection_of(request.selection), settings)
        )

    def ScanDeleted(self, request: pb.ScanRowsRequest) -> ArrayMessage:
        deleted = self.state.deleted[self._table(request.table).config.id]
        return _keys_reply(*deleted.part(request.start, wire.keys_per_message(words=0)))

    def Locate(self, request: pb.LocateRequest) -> ArrayMessage:
        store = self._table(request.table).store
        return ArrayMessage(pb.LocateReply(), regions=store.regions(self._own_keys(request.keys)))

    def Freeze(self, request: pb.FreezeRequest) -> pb.FreezeReply:
        with self._lease.held_by(request.lease.job, request.lease.generation) as settings, self._writing:
            if self._was_applied(request):
                return self._freeze_reply
            self.maintainer.freeze(settings, request.changes_since)
            self.state.note_sequence(request.sender, request.sequence)
            reply = pb.FreezeReply(writes=self.state.writes)
            for table_id, frozen in self.state.changes.frozen.items():
                operations = [pb.RowOperation(**asdict(operation)) for operation in frozen.changes.operations]
                reply.tables.add(keys=len(self.state.tables[table_id]), operations=operations)
            self._freeze_reply = reply
        return reply

    def ScanFrozen(self, request: pb.ScanFrozenRequest) -> ArrayMessage:
        table = self._table(request.table)
        with self._lease.held_by(request.lease.job, request.lease.generation):
            frozen = self.state.changes.frozen.get(request.table)
        if frozen is None:
            raise InputError(f"table {request.table} is not frozen")
        if request.removed:
            return _keys_reply(*frozen.changes.removed.part(request.start, wire.keys_per_message(words=0)))
        return _rows_reply(*frozen.rows(request.start, _rows_per_reply(table)))

    def CountRanks(self, request: pb.CountRanksRequest) -> ArrayMessage:
        bounds = wire.to_keys(request.bounds)
        with self._lease.held_by(request.lease.job, request.lease.generation) as settings, self._writing:
            lowest = self.maintainer.lowest(request.table, settings, request.keys)
        return ArrayMessage(pb.CountRanksReply(), counts=np.searchsorted(lowest.ranks, bounds, side="right"))

    def Maintain(self, request: pb.MaintainRequest) -> pb.MaintainReply:
        with self._lease.held_by(request.lease.job, request.lease.generation) as settings, self._writing:
            if self._was_applied(request):
                return pb.MaintainReply(deleted=self.maintainer.repeat(request, settings), writes=self.state.writes)
            deleted = self.maintainer.run(request, settings)
            self.state.note_sequence(request.sender, request.sequence)  # also for those that record nothing
            if request.operation == Operation.CLEAR:
                self._expect_keys(dict(zip(settings, request.expected_keys, strict=False)))
            return pb.MaintainReply(deleted=deleted, writes=self.state.writes)

    def _grant(self, lease: LeaseRecord) -> None:
        descriptor = parse_descriptor(lease.fleet_desc, "the trainer's descriptor")
        check_layouts(descriptor, self.state.descriptor, "the trainer's descriptor", "the server's")
        tables = {table.id: table for table in descriptor.tables}
        self._lease.acquire(lease.job, lease.generation, lease.holder, tables)

    def _keep_lease(self, job: str, lease: LeaseRecord | None) -> None:
        """Make a change of the lease outlast a restart, if the disk allows. A full one must not prevent a save."""
        self.state.lease = lease
        with contextlib.suppress(JobError):
            self.state.maintain(MaintenanceEntry(kind="LEASE", job=job, lease=lease))

    def _expect_keys(self, counts: dict[int, int]) -> None:
        """Prepare empty tables for that many keys, by table id. It is a hint, and never fails."""
        if self._memory_limit:  # an index for keys that never come would count against it
            return
        for table_id, count in counts.items():
            with contextlib.suppress(MemoryError):
                self.state.tables[table_id].store.expect(count)

    def _was_applied(self, request: Numbered) -> bool:
        if len(request.sender) > _LONGEST_SENDER:
            raise InputError(f"a sender's name has at most {_LONGEST_SENDER} characters")
        last_sequence = self.state.senders.get(request.sender)
        return last_sequence is not None and request.sequence <= last_sequence

    def _write(self, table: Table, writer: str, sender: str, sequence: int) -> Write:
        check = partial(self._check_memory, table) if self._memory_limit else None
        return Write(writer=writer, sender=sender, sequence=sequence, check=check)

    def _check_memory(self, table: Table, rows: StoredRows, new_keys: int) -> None:
        """Raise if the tables would pass the limit, when as many as possible of the rows with embedx are new."""
        assert self._memory_limit
        other_tables = sum(other.store.nbytes() for other in self.state.tables.values() if other is not table)
        with_embedx = int(np.count_nonzero(rows.rows[:, table.layout.has_embedx]))
        needed = other_tables + table.store.nbytes(new_keys, min(new_keys, with_embedx))
        if new_keys and needed > self._memory_limit:
            raise MemoryError(
                f"{new_keys:,} new keys would take the tables to {needed:,} bytes, and --max-memory is "
                f"{self._memory_limit:,}. Nothing was changed; stored keys can still be read and updated."
            )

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


def _replica_instance(state: ShardState) -> str:
    """The same for all servers that can stand in for each other, as those behind a load balancer must."""
    tables = [
        (table_id, table.layout.width, table.layout.words, table.seed) for table_id, table in state.tables.items()
    ]
    return hashlib.sha256(repr((state.position, tables)).encode()).hexdigest()[:32]


def _rows_per_reply(table: Table) -> int:
    return wire.keys_per_message(table.layout.words + wire.HISTORY_WORDS)


def _rows_reply(stored: StoredRows, next_start: int) -> ArrayMessage:
    return ArrayMessage(pb.ScanRowsReply(next=next_start), keys=stored.keys, rows=stored.rows, history=stored.history)


def _keys_reply(keys: Keys, next_start: int) -> ArrayMessage:
    return ArrayMessage(pb.ScanRowsReply(next=next_start), keys=keys)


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
