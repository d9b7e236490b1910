"""The rows of a stored table: each shard's first file, as the later changes have left it."""

import math
from collections.abc import Iterator

import numpy as np

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.records import ChangeRecord, TableRecord
from psgpu.checkpoint.rows.row_files import read_key_file, read_row_file
from psgpu.native.key_index import KeyIndex
from psgpu.table.layout import Layout, StoredRows
from psgpu.table.row_operation import RowOperation
from psgpu.table.sharding import shard_of
from psgpu.table.store.operation_kernel import apply_to_rows


def read_shard(
    checkpoint: Checkpoint, table: TableRecord, layout: Layout, shard: int, shards: int
) -> Iterator[StoredRows]:
    """Read the rows that belong to one of `shards` shards, whatever number of shards wrote them."""
    # A key's shard is its hash modulo the number of shards. Its old and its new shard therefore agree modulo any common
    # divisor of the two numbers, and the other files need not be read.
    divisor = math.gcd(shards, len(table.shards))
    files_hold_other_shards = divisor < shards
    for old_shard in range(shard % divisor, len(table.shards), divisor):
        for batch in read_written_shard(checkpoint, table, layout, old_shard):
            if files_hold_other_shards:
                yield batch.take(np.flatnonzero(shard_of(batch.keys, shards) == shard))
            else:
                yield batch


def read_written_shard(checkpoint: Checkpoint, table: TableRecord, layout: Layout, shard: int) -> Iterator[StoredRows]:
    """Read the rows of one of the shards that wrote the table, each once.

    The newest files come first. Only the keys of the changes are held in memory, to skip their earlier rows.
    """
    later_keys = KeyIndex()
    later_operations: tuple[RowOperation, ...] = ()

    def current_rows(name: str) -> Iterator[StoredRows]:
        for batch in read_row_file(checkpoint.directory, checkpoint.file(name), layout, checkpoint.manifest.precision):
            if len(later_keys):
                batch = batch.take(np.flatnonzero(later_keys.find(batch.keys.copy()) < 0))
            apply_to_rows(layout, later_operations, batch)
            yield batch

    for change in reversed(changes_of(table, shard)):
        for batch in current_rows(change.rows):
            later_keys.insert(batch.keys.copy())
            yield batch
        for keys in read_key_file(checkpoint.directory, checkpoint.file(change.removed)):
            later_keys.insert(keys.copy())
        later_operations = change.operations + later_operations
    yield from current_rows(table.shards[shard])


def changes_of(table: TableRecord, shard: int) -> tuple[ChangeRecord, ...]:
    return table.changes[shard] if table.changes else ()
