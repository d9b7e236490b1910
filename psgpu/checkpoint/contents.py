"""Whole checkpoints, read into this process or written from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from psgpu.checkpoint import manifest
from psgpu.checkpoint.checked_files import write_file
from psgpu.checkpoint.manifest import Checkpoint, Metadata
from psgpu.checkpoint.records import FileRecord, Manifest, TableRecord
from psgpu.checkpoint.row_files import Written, read_shard, write_row_file
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import TableConfig
from psgpu.system.storage import Location
from psgpu.table.layout import Layout, StoredRows
from psgpu.table.store.memory_table import Table


@dataclass(frozen=True, kw_only=True)
class TableFiles:
    """The files that were written for one table. In both sequences, file i holds the keys of shard i."""

    id: int
    seed: int
    rows: Sequence[Written]
    deleted: Sequence[Written] = ()

    def record(self) -> TableRecord:
        return TableRecord(
            id=self.id,
            seed=self.seed,
            keys=sum(written.keys for written in self.rows),
            shards=tuple(written.file.name for written in self.rows),
            deleted=tuple(written.file.name for written in self.deleted),
        )


def rows_of(checkpoint: Checkpoint, table: TableConfig, position: tuple[int, int] = (0, 1)) -> Iterator[StoredRows]:
    """Read a table's rows in batches. With a position (I, N), read only those that belong to shard I of N."""
    shard, shards = position
    for record in checkpoint.manifest.tables:
        if record.id == table.id:
            yield from read_shard(checkpoint, record, Layout.of(table), shard, shards)


def seeds_of(checkpoint: Checkpoint) -> dict[int, int]:
    """The seed of each table's initial values, by table id."""
    return {table.id: table.seed for table in checkpoint.manifest.tables}


def load_tables(checkpoint: Checkpoint, descriptor: Descriptor, position: tuple[int, int] = (0, 1)) -> dict[int, Table]:
    """Build the descriptor's tables in memory, by id, from `rows_of`. One that the checkpoint lacks is empty."""
    seeds = seeds_of(checkpoint)
    tables = {}
    for config in descriptor.tables:
        table = Table(config, seeds.get(config.id, config.id))
        for rows in rows_of(checkpoint, config, position):
            table.restore(rows)
        tables[config.id] = table
    return tables


def rows_name(table: int, shard: int) -> str:
    return f"table-{table}-shard-{shard}.arrow"


def deleted_name(table: int, shard: int) -> str:
    return f"table-{table}-shard-{shard}-deleted.arrow"


def finish(
    directory: Location,
    descriptor: Descriptor,
    *,
    tables: Sequence[TableFiles],
    extra_files: Mapping[str, bytes],
    metadata: Metadata,
) -> Checkpoint:
    """Add the descriptor and `extra_files`, by file name, to the tables' files in the staging directory, and commit."""
    files: list[FileRecord] = []
    for table in tables:
        files += [written.file for written in (*table.rows, *table.deleted)]
    small_files = {**extra_files, manifest.DESCRIPTOR: descriptor.text.encode()}
    for name, data in small_files.items():
        files.append(write_file(directory.staging() / name, data))
    record = Manifest(
        tables=tuple(table.record() for table in tables),
        files=tuple(files),
        kind=metadata.kind,
        sequence=metadata.sequence,
        parent=metadata.parent,
        model=metadata.model,
        progress=metadata.progress,
        shard=metadata.shard,
    )
    return manifest.commit(directory, record)


def write_checkpoint(
    directory: Location,
    descriptor: Descriptor,
    seeds: Mapping[int, int],
    rows: Mapping[int, Iterable[StoredRows]],
    extra_files: Mapping[str, bytes] | None = None,
    metadata: Metadata | None = None,
) -> Checkpoint:
    """Write a whole directory with one row file for each table, or nothing. `seeds` and `rows` are by table id."""
    staging = manifest.begin(directory)
    try:
        tables = []
        for table in descriptor.tables:
            written = write_row_file(staging / rows_name(table.id, shard=0), Layout.of(table), rows[table.id])
            tables.append(TableFiles(id=table.id, seed=seeds[table.id], rows=[written]))
        return finish(
            directory, descriptor, tables=tables, extra_files=extra_files or {}, metadata=metadata or Metadata()
        )
    except BaseException:
        manifest.discard(staging)
        raise
