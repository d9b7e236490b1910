"""New files made from a checkpoint: Parquet, and a shrunk checkpoint."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow.parquet

from psgpu.checkpoint.contents import discard_unfinished, rows_of, seeds_of, write_checkpoint
from psgpu.checkpoint.manifest import DESCRIPTOR, STATISTICS, Checkpoint, Metadata
from psgpu.checkpoint.rows.row_files import row_schema, to_arrow
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import TableConfig
from psgpu.errors import InputError
from psgpu.system.locks.directory_lock import lock_output
from psgpu.system.storage import Location, reading, writing
from psgpu.table import lifecycle
from psgpu.table.layout import Layout, StoredRows


def check_new(output: Location) -> None:
    """Raise if the output is a file, or a directory that is not empty."""
    with reading(output):
        if output.kind == "file" or output.names():
            raise InputError(f"{output} exists already; choose another --output")


@contextlib.contextmanager
def atomic_output(output: Location) -> Iterator[Location]:
    """Yield a staging location, which becomes the output when the block ends without an error."""
    with lock_output(output), writing(output):
        check_new(output)
        output.staging().remove()
        try:
            yield output.staging()
            output.commit_staging()
        except BaseException:
            discard_unfinished(output.staging())
            raise


def export_parquet(checkpoint: Checkpoint, output: Location) -> None:
    """Write the rows without optimizer state: a file for a single table, or a directory with a file for each."""
    tables = checkpoint.descriptor().tables
    if len(tables) == 1:
        _export_table(checkpoint, tables[0], output)
        return
    output.make_directory()
    for table in tables:
        _export_table(checkpoint, table, output / f"table-{table.id}.parquet")


def _export_table(checkpoint: Checkpoint, table: TableConfig, path: Location) -> None:
    layout = Layout.of(table)
    serving = checkpoint.serving_precision is not None
    columns = [column for column in row_schema(layout, serving) if not column.name.endswith("_state")]
    schema = pyarrow.schema(columns, metadata={"psgpu-table": "1"})
    with (
        path.create() as file,
        pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True) as writer,
    ):
        for batch in rows_of(checkpoint, table):
            writer.write(to_arrow(layout, batch, serving).select(schema.names))


def shrink_checkpoint(checkpoint: Checkpoint, descriptor: Descriptor, output: Location | None) -> dict[int, int]:
    """Write a copy with decayed counts and without the stale keys, and return the number of those by table id.

    Without `output`, only count them.
    """
    deleted = {table.id: 0 for table in descriptor.tables}

    def shrunk(table: TableConfig) -> Iterator[StoredRows]:
        for batch in rows_of(checkpoint, table):
            counts = Layout.of(table).counts(batch.rows)
            counts[:] = lifecycle.decayed(table, counts)
            stale = lifecycle.stale(table, counts, batch.history)
            deleted[table.id] += int(stale.sum())
            yield batch.take(np.flatnonzero(~stale))

    rows = {table.id: shrunk(table) for table in descriptor.tables}
    if output is None:
        for batches in rows.values():
            for _ in batches:  # `shrunk` counts as it is read
                pass
        return deleted
    check_new(output)
    extra_files = {}
    for file in checkpoint.manifest.files:
        if not file.name.endswith(".arrow") and file.name not in (DESCRIPTOR, STATISTICS):
            extra_files[file.name] = checkpoint.read(file.name)
    metadata = Metadata(model=checkpoint.manifest.model)
    write_checkpoint(
        output, descriptor, seeds=seeds_of(checkpoint), rows=rows, extra_files=extra_files, metadata=metadata
    )
    return deleted
