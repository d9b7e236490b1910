"""All that one server holds: its tables, and what it knows of where they come from."""

import contextlib
import json
import threading
import uuid
from collections import OrderedDict
from typing import TYPE_CHECKING

import numpy as np

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.records import LeaseRecord, MaintenanceEntry, ShardRecord, StateEntry
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import RowPrecision, TableConfig
from psgpu.server.shard.changes import Changes, RemovedKeys
from psgpu.system.machine import return_freed_memory
from psgpu.table.layout import Keys, Layout
from psgpu.table.sharding import table_seed
from psgpu.table.sparse_table import Table
from psgpu.table.store.memory_store import MemoryStore

if TYPE_CHECKING:  # a server without a disk does not load it
    from psgpu.tier.disk_tier import DiskTier

MAX_SENDERS = 100_000
CLIENT = "client"  # the writer's name after a push, where a job would have its id

_NO_KEYS = np.empty(0, np.uint64)


class ShardState:
    """Whoever changes it holds `writing`. `tables` is replaced and never changed, so readers need no lock."""

    def __init__(
        self, descriptor: Descriptor, position: tuple[int, int], seed: int = 0, tier: "DiskTier | None" = None
    ) -> None:
        """Without a `tier`, the rows are in memory alone."""
        self.descriptor = descriptor
        self.position = position  # this shard's number, and the number of shards
        self.tier = tier
        self.writing = tier.writing if tier else threading.RLock()
        self.tables = {table.id: self._new_table(table, table_seed(seed, table.id)) for table in descriptor.tables}
        self.tables_id = uuid.uuid4().hex  # by this and the next, a client tells whether a restart has lost rows
        self.writes = 0  # it rises whenever rows change
        self.lease: LeaseRecord | None = None  # the one that holds after a restart
        self.last_deleted: tuple[int, ...] = ()  # what the last SHRINK or EVICT answered, in case it is repeated
        self.checkpoint = ""  # the id of the one that the tables equal, until they change
        self.writer = ""  # the job that wrote last, or CLIENT
        self.publication = ""  # the id of the one that a delta may follow, or that a replica serves
        self.senders: OrderedDict[str, int] = OrderedDict()  # the last sequence of each, most recent last
        self.deleted = {table_id: RemovedKeys() for table_id in self.tables}  # since the publication
        self.changes = Changes()  # since a checkpoint

    def load(self, stored: Checkpoint) -> None:
        """Replace the tables by the stored ones. Readers get the old tables until the new ones are whole.

        Those of a base hold only what it has, in its precision, and cannot be trained.
        """
        from psgpu.checkpoint.contents import rows_of, seeds_of  # pyarrow is slow to import

        seeds = seeds_of(stored)
        _, shards = self.position
        expected_keys = stored.expected_keys(shards)
        tables = self.tables
        try:
            loaded = {}
            for config in self.descriptor.tables:
                with self.writing:
                    loaded[config.id] = self._new_table(
                        config, seeds.get(config.id, config.id), stored.serving_precision
                    )
                with contextlib.suppress(MemoryError):  # it is only a hint, and the rows may fit all the same
                    loaded[config.id].store.expect(expected_keys.get(config.id, 0))
                for rows in rows_of(stored, config, self.position):
                    with self.writing:
                        loaded[config.id].restore(rows)
                if stored.serving_precision:
                    loaded[config.id].warm_up_serving()
            tables = loaded
        finally:
            self._replace_tables(tables)
        return_freed_memory()  # that of the batches

        manifest = stored.manifest
        shard = manifest.shard or ShardRecord(shard=self.position)
        self.checkpoint = manifest.id if manifest.kind == "checkpoint" else shard.checkpoint
        self.writer = shard.writer
        self.senders = OrderedDict(shard.senders)
        self._set_publication(manifest.id if manifest.kind == "base" else manifest.parent)

    def to_record(self) -> tuple[StateEntry, memoryview]:
        """All that must outlive the process beside the rows, as a segment's entry and its data."""
        has_deleted = any(map(len, self.deleted.values()))  # they are not kept, and a delta would need them
        entry = StateEntry(
            seeds=tuple((table_id, table.seed) for table_id, table in self.tables.items()),
            checkpoint=self.checkpoint,
            writer=self.writer,
            publication="" if has_deleted else self.publication,
            tables_id=self.tables_id,
            writes=self.writes,
            lease=self.lease,
            last_deleted=self.last_deleted,
        )
        return entry, memoryview(json.dumps(self.senders).encode())

    def take_record(self, entry: StateEntry, data: memoryview) -> None:
        for table_id, seed in entry.seeds:
            self.tables[table_id].seed = seed
        self.checkpoint = entry.checkpoint
        self.writer = entry.writer
        self.tables_id = entry.tables_id or self.tables_id
        self.writes = entry.writes
        self.lease = entry.lease
        self.last_deleted = entry.last_deleted
        self.senders = OrderedDict(json.loads(bytes(data)))
        self._set_publication(entry.publication)

    def note_write(self, writer: str, sender: str = "", sequence: int = 0) -> None:
        """Record that rows have changed, and that the sender, if there is one, has come up to this sequence."""
        self.writes += 1
        self.checkpoint = ""
        self.writer = writer
        if self.lease and self.lease.job != writer:
            self.lease = None
        self.note_sequence(sender, sequence)

    def note_sequence(self, sender: str, sequence: int) -> None:
        if sender:
            self.senders[sender] = sequence
            self.senders.move_to_end(sender)
            if len(self.senders) > MAX_SENDERS:
                self.senders.popitem(last=False)

    def maintain(self, entry: MaintenanceEntry, removed: Keys = _NO_KEYS) -> None:
        """Record it if the tier is durable, and carry it out. A crash leaves all of it or none."""
        if self.tier and self.tier.segments.is_durable:
            self.tier.record(entry, removed.view(np.uint8).data)
        self.carry_out(entry, removed)

    def carry_out(self, entry: MaintenanceEntry, removed: Keys) -> None:
        """`removed` has the keys of one table after those of the other."""
        if entry.tables:
            self.note_write(entry.job)
        self.note_sequence(entry.sender, entry.sequence)
        for step in entry.tables:
            table = self.tables[step.id]
            if step.new_seed is not None:
                self._replace_tables(self.tables | {step.id: self._new_table(table.config, step.new_seed)})
                self.changes.give_up()
                continue
            own_removed, removed = np.split(removed, [step.removed])
            self._remove(table, own_removed)
            if step.operation:
                table.store.apply(step.operation)
            self.changes.note(table, own_removed, step.operation)

        if entry.kind in ("CLEAR", "PUBLISHED"):
            self._set_publication(entry.publication)
        if entry.kind in ("SHRINK", "EVICT"):
            self.last_deleted = tuple(step.removed for step in entry.tables)
        if entry.kind == "LEASE":
            self.lease = entry.lease
        if entry.kind == "SAVED":
            self.checkpoint = entry.checkpoint
            self.publication = entry.publication or self.publication

    def _remove(self, table: Table, keys: Keys) -> None:
        """Delete the keys, and keep them for the next delta."""
        table.store.remove(keys)
        if self.publication and len(keys):
            self.deleted[table.config.id].add(keys)
            if self.deleted[table.config.id].outnumber(table):
                self._set_publication("")

    def _set_publication(self, publication: str) -> None:
        """Make it the one that the next delta follows. With "", a base must come first."""
        self.publication = publication
        self.deleted = {table_id: RemovedKeys() for table_id in self.tables}

    def _new_table(self, config: TableConfig, seed: int, serving_precision: RowPrecision | None = None) -> Table:
        if self.tier:
            return Table(config, seed, self.tier.new_store(config, serving_precision))
        return Table(config, seed, MemoryStore(Layout.of(config, serving_precision)))

    def _replace_tables(self, tables: dict[int, Table]) -> None:
        with self.writing:
            self.tables = tables
            if self.tier:
                self.tier.keep_only(table.store for table in tables.values())
