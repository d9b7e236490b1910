"""What has happened to a shard's tables since a checkpoint, and the tables as they were frozen for the next."""

import threading
from collections.abc import Iterable, Mapping

import numpy as np

from psgpu.errors import InputError
from psgpu.table.layout import Keys, StoredRows
from psgpu.table.row_operation import RowOperation
from psgpu.table.sparse_table import Table
from psgpu.table.store.row_store import FrozenRows

_MOST_OPERATIONS = 256  # a reader of a checkpoint applies them to every row
_LEAST_REMOVED_LIMIT = 1 << 16


class RemovedKeys:
    """A list of keys that is cheap to add to. Any thread may use it."""

    def __init__(self) -> None:
        self._parts = [np.empty(0, np.uint64)]
        self._count = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._count

    def add(self, keys: Keys) -> None:
        with self._lock:
            self._parts.append(keys)
            self._count += len(keys)

    def outnumber(self, table: Table) -> bool:
        """Whether they are so many that the whole table is the shorter way to tell what has changed."""
        return self._count > max(len(table), _LEAST_REMOVED_LIMIT)

    def part(self, start: int, limit: int) -> tuple[Keys, int]:
        """Return up to `limit` of them, and where the next begin, or 0."""
        stop = start + limit
        with self._lock:
            if len(self._parts) > 1:
                self._parts = [np.concatenate(self._parts)]
            return self._parts[0][start:stop], stop if stop < self._count else 0


class TableChanges:
    """Apart from the rows that were written, which the table's store knows."""

    def __init__(self) -> None:
        self.removed = RemovedKeys()
        self.operations: list[RowOperation] = []


class FrozenTable:
    """Any thread may read it."""

    def __init__(self, rows: FrozenRows, changes: TableChanges) -> None:
        self.changes = changes
        self._rows = rows
        self._taken = 0
        self._last: tuple[int, StoredRows] | None = None  # with its start, in case that call is repeated
        self._lock = threading.Lock()

    def rows(self, start: int, limit: int) -> tuple[StoredRows, int]:
        """Return up to `limit` rows after the first `start`, and where the next begin, or 0. They come once only."""
        with self._lock:
            if self._last is None or start != self._last[0]:
                if start != self._taken:
                    raise InputError(f"frozen rows come once and in order: the next is {self._taken}, not {start}")
                self._last = (start, self._rows.take(limit))
                self._taken += len(self._last[1].keys)
            return self._last[1], self._taken if len(self._rows) else 0


class Changes:
    """The writer's. It follows the tables from the moment at which they are frozen, or equal a checkpoint."""

    def __init__(self) -> None:
        self.since = ""  # the id of the checkpoint of that moment. It is empty while that is being saved
        self.tables: dict[int, TableChanges] = {}  # by id. There are none while nothing is followed
        self.frozen: dict[int, FrozenTable] = {}

    def follow(self, tables: Mapping[int, Table], checkpoint: str) -> None:
        """Begin anew from the tables as they are."""
        for table in tables.values():
            table.store.track_changes()
        self.tables = {table_id: TableChanges() for table_id in tables}
        self.since = checkpoint

    def give_up(self) -> None:
        """The next checkpoint must have all rows."""
        self.tables = {}
        self.since = ""

    def note(self, table: Table, removed: Keys, operation: RowOperation | None) -> None:
        changes = self.tables.get(table.config.id)
        if changes is None:
            return
        if len(removed):
            changes.removed.add(removed)
        if operation and not (changes.operations and operation.repeats(changes.operations[-1])):
            changes.operations.append(operation)
        if changes.removed.outnumber(table) or len(changes.operations) > _MOST_OPERATIONS:
            self.give_up()

    def freeze(self, tables: Mapping[int, Table], wanted: Iterable[int], changes_since: str) -> None:
        """Freeze what has changed in the `wanted` tables since that checkpoint, or without one all their rows."""
        if changes_since and changes_since != self.since:
            raise InputError(f"the server does not know what has changed since checkpoint {changes_since}")
        self.frozen = {
            table_id: FrozenTable(
                tables[table_id].store.freeze(changed_only=bool(changes_since)),
                self.tables[table_id] if changes_since else TableChanges(),
            )
            for table_id in wanted
        }
        self.follow(tables, checkpoint="")

    def note_saved(self, checkpoint: str) -> None:
        """The frozen tables are now this checkpoint."""
        if self.frozen and self.tables:
            self.since = checkpoint
        self.thaw()

    def thaw(self) -> None:
        self.frozen = {}
