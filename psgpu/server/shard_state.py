"""All that one server holds: its tables, and what it knows of where they come from."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import cast

import numpy as np

from psgpu.checkpoint.manifest import Checkpoint, Metadata
from psgpu.checkpoint.records import ShardRecord
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import TableConfig
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.table.layout import Keys
from psgpu.table.lifecycle import Selection
from psgpu.table.sharding import table_seed
from psgpu.table.store.memory_table import Table

MAX_SENDERS = 100_000
CLIENT = "client"  # the writer's name after a push, where a job would have its id
Operation = pb.MaintainRequest

_LEAST_DELETED_LIMIT = 1 << 16
_NO_KEYS = np.empty(0, np.uint64)


def selection_of(number: int) -> Selection:
    """The name of a request's selection. Raises for a number that the protocol lacks."""
    if number not in pb.Selection.values():
        raise InputError(f"no selection {number}")
    return cast(Selection, pb.Selection.Name(number).lower())


class ShardState:
    """One thread at a time may change it. `tables` is replaced and never changed, so readers need no lock."""

    def __init__(self, descriptor: Descriptor, position: tuple[int, int], seed: int = 0) -> None:
        self.descriptor = descriptor
        self.position = position  # this shard's number, and the number of shards
        self.tables = {table.id: Table(table, table_seed(seed, table.id)) for table in descriptor.tables}
        self.checkpoint = ""  # the id of the one that the tables equal, until they change
        self.writer = ""  # the job that wrote last, or CLIENT
        self.publication = ""  # the id of the one that a delta may follow, or that a replica serves
        self.senders: OrderedDict[str, int] = OrderedDict()  # the last sequence of each, most recent last
        self.deleted = dict.fromkeys(self.tables, _NO_KEYS)  # by table, the keys deleted since the publication

    def load(self, stored: Checkpoint) -> None:
        """Replace the tables by the stored ones. Readers get the old tables until the new ones are whole."""
        from psgpu.checkpoint.contents import load_tables  # pyarrow is slow to import

        manifest = stored.manifest
        shard = manifest.shard or ShardRecord(shard=self.position)
        self.tables = load_tables(stored, self.descriptor, self.position)
        self.checkpoint = manifest.id if manifest.kind == "checkpoint" else shard.checkpoint
        self.publication = manifest.id if manifest.kind == "base" else manifest.parent
        self.writer = shard.writer
        self.senders = OrderedDict(shard.senders)

    def snapshot_metadata(self, sequence: int) -> Metadata:
        """What the manifest of a snapshot that begins now says of this state."""
        shard = ShardRecord(
            shard=self.position, checkpoint=self.checkpoint, writer=self.writer, senders=tuple(self.senders.items())
        )
        # A snapshot lacks the deleted keys, so no delta may follow it while there are any.
        has_deleted = any(len(keys) for keys in self.deleted.values())
        parent = "" if has_deleted else self.publication
        return Metadata(kind="snapshot", sequence=sequence, parent=parent, shard=shard)

    def note_write(self, writer: str, sender: str = "", sequence: int = 0) -> None:
        """Record that rows have changed, and for a push, that its sender has come up to this sequence."""
        self.checkpoint = ""
        self.writer = writer
        if sender:
            self.senders[sender] = sequence
            self.senders.move_to_end(sender)
            if len(self.senders) > MAX_SENDERS:
                self.senders.popitem(last=False)

    def maintain(self, request: pb.MaintainRequest, settings: Mapping[int, TableConfig]) -> list[int]:
        """Run an operation on the tables in `settings`, with the thresholds there, which are the lease holder's.

        SHRINK and COUNT_STALE return each table's number of stale keys, and the others an empty list.
        """
        job = request.lease.job
        match request.operation:
            case Operation.CLEAR:
                self.note_write(job)
                for table_id, seed in zip(settings, request.seeds, strict=True):
                    self.tables = self.tables | {table_id: Table(self.tables[table_id].config, seed)}
                self._set_publication(request.publication)
            case Operation.SHRINK:
                self.note_write(job)
                return [len(self._shrink(table_id, config)) for table_id, config in settings.items()]
            case Operation.COUNT_STALE:
                return [
                    len(self.tables[table_id].shrink(config, dry_run=True)) for table_id, config in settings.items()
                ]
            case Operation.AGE:
                self.note_write(job)
                for table_id in settings:
                    self.tables[table_id].age()
            case Operation.PUBLISHED:
                selection = selection_of(request.selection)
                if selection in ("base", "delta"):  # the others leave delta_score as it is
                    self.note_write(job)
                    for table_id, config in settings.items():
                        self.tables[table_id].mark_published(selection, config)
                self._set_publication(request.publication)
            case Operation.SAVED:
                self.checkpoint = request.checkpoint
                if request.publication:
                    self.publication = request.publication
        return []

    def _shrink(self, table_id: int, config: TableConfig) -> Keys:
        """Shrink one table, and keep its deleted keys for the next delta. Returns them."""
        table = self.tables[table_id]
        keys = table.shrink(config)
        if self.publication:
            self.deleted[table_id] = np.concatenate([self.deleted[table_id], keys])
            if len(self.deleted[table_id]) > max(len(table), _LEAST_DELETED_LIMIT):
                self._set_publication("")  # a new base would be smaller than that delta
        return keys

    def _set_publication(self, publication: str) -> None:
        """Make it the one that the next delta follows. With "", a base must come first."""
        self.publication = publication
        self.deleted = dict.fromkeys(self.tables, _NO_KEYS)
