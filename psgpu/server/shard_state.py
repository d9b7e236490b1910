"""All that one server holds: its tables, and what it knows of where they come from."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.records import ShardRecord
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import TableConfig
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.table.lifecycle import Selection
from psgpu.table.sharding import table_seed
from psgpu.table.store.memory_table import Table

MAX_SENDERS = 100_000
Operation = pb.MaintainRequest
_NO_KEYS = np.empty(0, np.uint64)


def selection_of(number: int) -> Selection:
    if number not in pb.Selection.values():
        raise InputError(f"no selection {number}")
    return cast(Selection, pb.Selection.Name(number).lower())


class ShardState:
    """One thread at a time may change it."""

    def __init__(self, descriptor: Descriptor, position: tuple[int, int], seed: int = 0) -> None:
        self.descriptor, self.position = descriptor, position
        self.tables = {table.id: Table(table, table_seed(seed, table.id)) for table in descriptor.tables}
        self.checkpoint = self.writer = self.publication = ""  # as in DescribeReply
        self.senders: OrderedDict[str, int] = OrderedDict()  # the last sequence of each, most recent last
        self.deleted = dict.fromkeys(self.tables, _NO_KEYS)  # since the publication

    def load(self, stored: Checkpoint) -> None:
        """Readers get the old tables until the new ones are whole."""
        from psgpu.checkpoint.contents import load_tables  # pyarrow is slow to import

        manifest = stored.manifest
        shard = manifest.shard or ShardRecord(shard=self.position)
        self.tables = load_tables(stored, self.descriptor, self.position)
        self.checkpoint = manifest.id if manifest.kind == "checkpoint" else shard.checkpoint
        self.publication = manifest.id if manifest.kind == "base" else manifest.parent
        self.writer, self.senders = shard.writer, OrderedDict(shard.senders)

    def described(self) -> dict[str, Any]:
        """The manifest fields of a snapshot. It lacks the deleted keys, so no delta may follow while there are any."""
        shard = ShardRecord(
            shard=self.position, checkpoint=self.checkpoint, writer=self.writer, senders=tuple(self.senders.items())
        )
        return {
            "kind": "snapshot",
            "parent": "" if any(map(len, self.deleted.values())) else self.publication,
            "shard": shard,
        }

    def note_write(self, writer: str, sender: str = "", sequence: int = 0) -> None:
        self.checkpoint, self.writer = "", writer
        if sender:
            self.senders[sender] = sequence
            self.senders.move_to_end(sender)
            if len(self.senders) > MAX_SENDERS:
                self.senders.popitem(last=False)

    def maintain(self, request: pb.MaintainRequest, settings: Mapping[int, TableConfig]) -> list[int]:
        """On the tables of `settings`, which are the lease holder's."""
        operation, selection, deleted = request.operation, selection_of(request.selection), []
        resets = operation == Operation.PUBLISHED and selection in ("base", "delta")
        if resets or operation in (Operation.CLEAR, Operation.SHRINK, Operation.AGE):
            self.note_write(request.lease.job)
        for i, (number, config) in enumerate(settings.items()):
            table = self.tables[number]
            if operation == Operation.CLEAR:
                self.tables = self.tables | {number: Table(table.config, request.seeds[i])}
            elif operation == Operation.AGE:
                table.age()
            elif resets:
                table.mark_published(selection, config)
            elif operation in (Operation.SHRINK, Operation.COUNT_STALE):
                keys = table.shrink(config, dry_run=operation == Operation.COUNT_STALE)
                deleted.append(len(keys))
                if operation == Operation.SHRINK and self.publication:
                    self.deleted[number] = np.concatenate([self.deleted[number], keys])
                    if len(self.deleted[number]) > max(len(table), 1 << 16):  # a base would be the smaller
                        self._follow("")
        if operation in (Operation.CLEAR, Operation.PUBLISHED):
            self._follow(request.publication)
        elif operation == Operation.SAVED:
            self.checkpoint, self.publication = request.checkpoint, request.publication or self.publication
        return deleted

    def _follow(self, publication: str) -> None:
        self.publication, self.deleted = publication, dict.fromkeys(self.tables, _NO_KEYS)
