"""Whole checkpoints, read into this process or written from it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from psgpu.checkpoint import manifest
from psgpu.checkpoint.checked_files import write_file
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.records import FileRecord, Manifest, TableRecord
from psgpu.checkpoint.row_files import Written, read_shard, write_rows
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import TableConfig
from psgpu.system.storage import Location
from psgpu.table.layout import Layout, StoredRows
from psgpu.table.store.memory_table import Table


def rows_of(checkpoint: Checkpoint, table: TableConfig, position: tuple[int, int] = (0, 1)) -> Iterator[StoredRows]:
    """Those of shard I of N."""
    for stored in checkpoint.manifest.tables:
        if stored.id == table.id:
            yield from read_shard(checkpoint, stored, Layout.of(table), *position)


def seeds_of(checkpoint: Checkpoint) -> dict[int, int]:
    return {table.id: table.seed for table in checkpoint.manifest.tables}


def load_tables(checkpoint: Checkpoint, descriptor: Descriptor, position: tuple[int, int] = (0, 1)) -> dict[int, Table]:
    tables = {table.id: Table(table, seeds_of(checkpoint).get(table.id, table.id)) for table in descriptor.tables}
    for table in tables.values():
        for rows in rows_of(checkpoint, table.config, position):
            table.restore(rows)
    return tables


def rows_name(table: int, shard: int) -> str:
    return f"table-{table}-shard-{shard}.arrow"


def finish(
    directory: Location,
    descriptor: Descriptor,
    tables: Iterable[tuple[int, int, list[Written], list[Written]]],
    others: Mapping[str, bytes],
    **fields: Any,
) -> Checkpoint:
    """Add the small files, and commit. Each table is its id, its seed, its row files and its files of deleted keys."""
    files: list[FileRecord] = []
    stored = []
    for number, seed, rows, deleted in tables:
        files += [part.file for part in (*rows, *deleted)]
        stored.append(
            TableRecord(
                id=number,
                seed=seed,
                keys=sum(part.keys for part in rows),
                shards=tuple(part.file.name for part in rows),
                deleted=tuple(part.file.name for part in deleted),
            )
        )
    for name, data in {**others, manifest.DESCRIPTOR: descriptor.text.encode()}.items():
        files.append(write_file(directory.staging() / name, data))
    return manifest.commit(directory, Manifest(tables=tuple(stored), files=tuple(files), **fields))


def write_checkpoint(
    directory: Location,
    descriptor: Descriptor,
    seeds: Mapping[int, int],
    rows: Mapping[int, Iterable[StoredRows]],
    others: Mapping[str, bytes],
    **fields: Any,
) -> Checkpoint:
    """With one file for each table."""
    staging = manifest.begin(directory)
    try:
        tables = []
        for table in descriptor.tables:
            written = write_rows(staging / rows_name(table.id, 0), Layout.of(table), rows[table.id])
            tables.append((table.id, seeds[table.id], [written], list[Written]()))
        return finish(directory, descriptor, tables, others, **fields)
    except BaseException:
        manifest.discard(staging)
        raise
