"""Whole checkpoints, read into this process or written from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from psgpu.checkpoint import manifest
from psgpu.checkpoint.files.checked_files import write_file
from psgpu.checkpoint.manifest import Checkpoint, Metadata
from psgpu.checkpoint.records import ChangeRecord, FileRecord, Manifest, TableRecord
from psgpu.checkpoint.rows.row_files import write_row_file
from psgpu.checkpoint.rows.stored_rows import read_shard
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import TableConfig
from psgpu.errors import JobError, warn
from psgpu.system.locks.directory_lock import lock_output
from psgpu.system.storage import Location
from psgpu.table.layout import Layout, StoredRows
from psgpu.table.sparse_table import Table
from psgpu.table.store.memory_store import MemoryStore


@dataclass(frozen=True, kw_only=True)
class ShardFiles:
    """The files that hold one shard of one table."""

    keys: int
    rows: FileRecord
    deleted: FileRecord | None = None  # of a publication
    changes: tuple[ChangeRecord, ...] = ()  # of a checkpoint, to those rows
    change_files: tuple[FileRecord, ...] = ()

    def all(self) -> list[FileRecord]:
        return [file for file in (self.rows, self.deleted, *self.change_files) if file]


@dataclass(frozen=True, kw_only=True)
class TableFiles:
    id: int
    seed: int
    shards: Sequence[ShardFiles]

    def record(self) -> TableRecord:
        return TableRecord(
            id=self.id,
            seed=self.seed,
            keys=sum(shard.keys for shard in self.shards),
            shards=tuple(shard.rows.name for shard in self.shards),
            deleted=tuple(shard.deleted.name for shard in self.shards if shard.deleted),
            changes=tuple(shard.changes for shard in self.shards if shard.changes),
        )


def rows_of(checkpoint: Checkpoint, table: TableConfig, position: tuple[int, int] = (0, 1)) -> Iterator[StoredRows]:
    """Read a table's rows in batches, as float32 whatever their precision.

    With a position (I, N), read only those that belong to shard I of N.
    """
    shard, shards = position
    for record in checkpoint.manifest.tables:
        if record.id == table.id:
            yield from read_shard(checkpoint, record, Layout.of(table), shard, shards)


def seeds_of(checkpoint: Checkpoint) -> dict[int, int]:
    """The seed of each table's initial values, by table id."""
    return {table.id: table.seed for table in checkpoint.manifest.tables}


def load_tables(checkpoint: Checkpoint, descriptor: Descriptor) -> dict[int, Table]:
    """Build the descriptor's tables in memory, by id, from `rows_of`. One that the checkpoint lacks is empty.

    Those of a publication hold only what it has, in its precision.
    """
    seeds = seeds_of(checkpoint)
    tables = {}
    for config in descriptor.tables:
        store = MemoryStore(Layout.of(config, checkpoint.serving_precision))
        table = Table(config, seeds.get(config.id, config.id), store)
        for rows in rows_of(checkpoint, config):
            table.restore(rows)
        if table.layout.serving:
            table.warm_up_serving()
        tables[config.id] = table
    return tables


def rows_name(table: int, shard: int) -> str:
    return f"table-{table}-shard-{shard}.arrow"


def deleted_name(table: int, shard: int) -> str:
    return f"table-{table}-shard-{shard}-deleted.arrow"


def change_names(table: int, shard: int, number: int) -> tuple[str, str]:
    """Those of the rows and of the removed keys."""
    return f"table-{table}-shard-{shard}-change-{number}.arrow", f"table-{table}-shard-{shard}-removed-{number}.arrow"


def finish(
    directory: Location,
    descriptor: Descriptor,
    *,
    tables: Sequence[TableFiles],
    extra_files: Mapping[str, bytes],
    metadata: Metadata,
) -> Checkpoint:
    """Add the descriptor and `extra_files`, by file name, to the tables' files in the staging directory, and commit."""
    files = [file for table in tables for shard in table.shards for file in shard.all()]
    small_files = {**extra_files, manifest.DESCRIPTOR: descriptor.text.encode()}
    for name, data in small_files.items():
        files.append(write_file(directory.staging() / name, data))
    record = Manifest(
        tables=tuple(table.record() for table in tables),
        files=tuple(files),
        kind=metadata.kind,
        sequence=metadata.sequence,
        parent=metadata.parent,
        precision=metadata.precision,
        model=metadata.model,
        progress=metadata.progress,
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
    with lock_output(directory):
        staging = manifest.begin(directory)
        try:
            tables = []
            for table in descriptor.tables:
                written = write_row_file(staging / rows_name(table.id, shard=0), Layout.of(table), rows[table.id])
                shard = ShardFiles(keys=written.keys, rows=written.file)
                tables.append(TableFiles(id=table.id, seed=seeds[table.id], shards=[shard]))
            return finish(
                directory, descriptor, tables=tables, extra_files=extra_files or {}, metadata=metadata or Metadata()
            )
        except BaseException:
            discard_unfinished(staging)
            raise


def discard_unfinished(staging: Location) -> None:
    """Remove what a failed write has left. Failing at that must not hide why the write failed."""
    try:
        manifest.discard(staging)
    except JobError as error:
        warn(f"{staging} is unfinished, and could not be removed: {error}")
