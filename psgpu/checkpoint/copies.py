"""New files made from a checkpoint: Parquet, and a shrunk checkpoint."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow.parquet

from psgpu.checkpoint.contents import rows_of, seeds_of, write_checkpoint
from psgpu.checkpoint.manifest import DESCRIPTOR, STATISTICS, Checkpoint, discard
from psgpu.checkpoint.row_files import to_arrow
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import TableConfig
from psgpu.errors import InputError
from psgpu.system.storage import Location, reading, writing
from psgpu.table import lifecycle
from psgpu.table.layout import Layout, StoredRows


def check_new(output: Location) -> None:
    with reading(output):
        if output.kind == "file" or output.names():
            raise InputError(f"{output} exists already; choose another --output")


@contextlib.contextmanager
def appearing(output: Location) -> Iterator[Location]:
    """Where to write, so that the output appears only when it is whole."""
    check_new(output)
    with writing(output):
        output.parent.make_directory()
        output.staging().remove()
        try:
            yield output.staging()
        except BaseException:
            discard(output.staging())
            raise
        output.reveal()


def export_parquet(checkpoint: Checkpoint, output: Location) -> None:
    """One file for one table; for several, a directory of them."""
    tables = checkpoint.descriptor().tables
    if len(tables) > 1:
        output.make_directory()
    for table in tables:
        layout, path = Layout.of(table), output / f"table-{table.id}.parquet" if len(tables) > 1 else output
        serving = checkpoint.manifest.kind in ("base", "delta")
        schema = to_arrow(layout, StoredRows.empty(layout), serving).schema
        names = [name for name in schema.names if not name.endswith("_state")]
        kept = pyarrow.schema([schema.field(name) for name in names], {"psgpu-table": "1"})
        with path.create() as file, pyarrow.parquet.ParquetWriter(file, kept, use_dictionary=False) as writer:
            for batch in rows_of(checkpoint, table):
                writer.write(to_arrow(layout, batch, serving).select(names))


def shrink_checkpoint(checkpoint: Checkpoint, descriptor: Descriptor, output: Location | None) -> dict[int, int]:
    """Returns the number of keys deleted from each table. Without `output` it only counts them."""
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
        for _ in (batch for batches in rows.values() for batch in batches):
            pass
        return deleted
    check_new(output)
    names = [file.name for file in checkpoint.manifest.files if not file.name.endswith(".arrow")]
    others = {name: checkpoint.read(name) for name in names if name not in (DESCRIPTOR, STATISTICS)}
    write_checkpoint(output, descriptor, seeds_of(checkpoint), rows, others, model=checkpoint.manifest.model)
    return deleted
