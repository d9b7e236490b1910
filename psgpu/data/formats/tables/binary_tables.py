"""Parquet and Arrow files, to blocks of rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from psgpu.data.containers import damaged, open_arrow, open_parquet
from psgpu.data.formats.tables.parquet_dictionaries import read_row_group
from psgpu.data.formats.tables.table_block import TableBlock, places_of
from psgpu.data.paths import DataFile
from psgpu.system.storage import Local, locate

BATCH_ROWS = 8192
_BATCH_ITEMS = 1 << 22  # of its lists together, as far as a row group's average tells


def read_binary(
    file: DataFile, group: int | None, wanted: Sequence[str] | None, as_dictionaries: Sequence[str] = ()
) -> Iterator[TableBlock]:
    """Read a Parquet or Arrow file in blocks of at most BATCH_ROWS rows. A row counts as a line.

    `group` chooses one row group of a Parquet file, and `wanted` the columns. None means all. In a chosen row group,
    those of the wanted columns that are named in `as_dictionaries` may come as dictionaries.
    """
    assert file.container
    location = locate(file.path)
    try:
        # Arrow reads its own kind of file without the GIL.
        with pa.OSFile(location.path) if isinstance(location, Local) else file.open() as stream:
            if file.container == "parquet":
                batches = _parquet_batches(stream, file.path, group, wanted, as_dictionaries)
            else:
                batches = _arrow_batches(stream, file.path, wanted)
            for batch in batches:
                for start in range(0, len(batch), BATCH_ROWS):
                    part = batch.slice(start, BATCH_ROWS)
                    yield TableBlock(
                        part, origin=np.arange(1, len(part) + 1), lines=len(part), bad=[], size=part.nbytes
                    )
    except (pa.ArrowException, OSError) as error:
        raise damaged(file.path, file.container, error) from None


def _parquet_batches(
    stream: Any, path: str, group: int | None, wanted: Sequence[str] | None, as_dictionaries: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    reader = open_parquet(stream, path)
    names = _as_spelled(wanted, reader.schema_arrow.names, path)
    chosen = set(names)
    nested = [field.name for field in reader.schema_arrow if field.name in chosen and field.type.num_fields]
    may_keep_dictionaries = group is not None and isinstance(stream, pa.NativeFile)  # elsewhere, small reads are slow
    candidates = set(_as_spelled(as_dictionaries, names, path)) if may_keep_dictionaries else set()
    for number in range(reader.num_row_groups) if group is None else [group]:
        rows = _batch_rows(reader, number, nested)
        for batch in read_row_group(stream, reader, number, names, rows, candidates):
            batch.validate()
            yield batch if wanted is None else batch.select(names)


def _batch_rows(reader: Any, group: int, nested: Sequence[str]) -> int:
    """Long lists can take few bytes in a file, and many in memory."""
    if not nested:
        return BATCH_ROWS
    # Damaged metadata of a column makes a read raise, but would abort the process in `row_group.column`.
    next(reader.iter_batches(1, [group], nested, use_threads=False), None)
    row_group = reader.metadata.row_group(group)
    prefixes = tuple(f"{name}." for name in nested)
    leaves = [leaf for leaf in range(len(reader.schema)) if reader.schema.column(leaf).path.startswith(prefixes)]
    items = sum(row_group.column(leaf).num_values for leaf in leaves)
    return int(np.clip(_BATCH_ITEMS * row_group.num_rows // max(items, 1), 1, BATCH_ROWS))


def _arrow_batches(stream: Any, path: str, wanted: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    reader = open_arrow(stream)
    batches = reader
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        batches = map(reader.get_batch, range(reader.num_record_batches))
    names = _as_spelled(wanted, reader.schema.names, path)
    for batch in batches:
        batch.validate(full=True)  # the offsets come straight from the file, and the kernels trust them
        yield batch if wanted is None else batch.select(names)


def _as_spelled(wanted: Sequence[str] | None, names: list[str], path: str) -> list[str]:
    """Return the wanted columns' names as the file spells them, or all of its names."""
    if wanted is None:
        return names
    return [names[place] for place in places_of(wanted, names, path)]
